"""What will really train: each backbone stage's parameters, learning rates and norm layers."""

from collections import Counter
from dataclasses import dataclass

from torch import nn
from torch.optim import Optimizer

from calitune.core.pool import Pool
from calitune.core.workspace import Workspace
from calitune.finetune.loop import starting_model
from calitune.finetune.recipe import describe
from calitune.finetune.trainer import Trainer
from calitune.network.classifier import Classifier, Part
from calitune.network.norms import BatchNorm
from calitune.pipeline.params import Params
from calitune.planning.preview import preview
from calitune.reporting.terminal import draw_table


@dataclass(frozen=True)
class StageReport:
    name: str
    trainable: int
    frozen: int
    rates: list[float]  # its learning rates, in rising order
    norms: dict[str, str]  # each norm layer's name, and its mode


@dataclass(frozen=True)
class Inspection:
    stages: list[StageReport]
    optimizer_matches: bool  # it holds exactly the trainable parameters, each once
    missing: list[str]  # trainable, but not in the optimizer
    extra: list[str]  # in the optimizer, but frozen, repeated or not of this model

    def __str__(self) -> str:
        rows = [
            [
                stage.name,
                f"{stage.trainable:,}",
                f"{stage.frozen:,}",
                _span(stage.rates),
                "; ".join(f"{n} × {mode}" for mode, n in Counter(stage.norms.values()).items()),
            ]
            for stage in self.stages
        ]
        headers = ["stage", "trainable", "frozen", "learning rate", "norm layers"]
        lines = [draw_table(headers, rows, ["trainable", "frozen"], width=200)]
        if self.optimizer_matches:
            lines.append("The optimizer holds exactly the trainable parameters.")
        if self.missing:
            lines.append("Trainable, but not in the optimizer: " + ", ".join(self.missing))
        if self.extra:
            lines.append("In the optimizer, but should not be: " + ", ".join(self.extra))
        return "\n".join(lines)


def inspect_training(model: nn.Module, optimizer: Optimizer) -> Inspection:
    """Inspect any model and optimizer as they are now, so call it after `model.train()`.

    The stages of a model from outside calitune are its top-level children. Nothing is changed.
    """
    held = [(p, float(group["lr"])) for group in optimizer.param_groups for p in group["params"]]
    rates = {id(p): rate for p, rate in held}
    times_held = Counter(id(p) for p, _ in held)
    named = dict(model.named_parameters())
    missing = [name for name, p in named.items() if p.requires_grad and id(p) not in rates]
    times_wanted = {id(p): 1 if p.requires_grad else 0 for p in named.values()}
    extra = [name for name, p in named.items() if times_held[id(p)] > times_wanted[id(p)]]
    if foreign := len(rates.keys() - times_wanted.keys()):
        extra.append(f"{foreign} tensors of another model")

    parts = model.stages() if isinstance(model, Classifier) else _children(model)
    norms = {name: mode for name, layer in model.named_modules() if (mode := _mode(layer))}
    stages = []
    for part in parts:
        owners = {name.rpartition(".")[0] for name in part.parameters}
        parameters = part.parameters.values()
        stages.append(
            StageReport(
                part.name,
                trainable=sum(p.numel() for p in parameters if p.requires_grad),
                frozen=sum(p.numel() for p in parameters if not p.requires_grad),
                rates=sorted({rates[id(p)] for p in parameters if id(p) in rates}),
                norms={
                    name: mode
                    for name, mode in norms.items()
                    if name in owners or name.partition(".")[0] == part.name
                },
            )
        )
    return Inspection(stages, not missing and not extra, missing, extra)


def _span(rates: list[float]) -> str:
    ends = sorted({min(rates), max(rates)}) if rates else []
    return " to ".join(f"{rate:.3g}" for rate in ends)


def _children(model: nn.Module) -> list[Part]:
    parts: dict[str, Part] = {}
    for name, parameter in model.named_parameters():
        child = name.partition(".")[0]
        parts.setdefault(child, Part(child, {})).parameters[name] = parameter
    return list(parts.values())


def _mode(layer: nn.Module) -> str | None:
    if isinstance(layer, BatchNorm):
        kind = "BatchNorm, statistics " + ("updated" if layer.training else "frozen")
    elif isinstance(layer, nn.GroupNorm):
        kind = "GroupNorm"
    elif isinstance(layer, nn.LayerNorm):
        kind = "LayerNorm"
    else:
        return None
    trained = any(p.requires_grad for p in layer.parameters(recurse=False))
    return f"{kind}, scale and shift {'trained' if trained else 'frozen'}"


def first_step(params: Params, workspace: Workspace) -> tuple[Trainer, str]:
    """The trainer as it is before the first step, and a note of what each `auto` became."""
    settings = params.finetune.model_copy(update={"flips": "none"})  # they cost passes to choose
    start = preview(params.model_copy(update={"finetune": settings}), workspace)
    model, recipe, images = start.probe, start.recipe, len(workspace.pool().training)
    few = Pool.of(workspace.split("train").sample(16), workspace.split("val"))
    # The head's values do not change what trains, so it is not solved again.
    unsolved = recipe.model_copy(update={"head_init": "random"})
    trainer = Trainer(starting_model(model, unsolved, few), recipe)
    trainer.open_stages(recipe.stages_at(0, images, len(trainer.stages)))
    read = "every backbone stage" if model.card.features == "all" else "the last backbone stage"
    notes = f"The head reads {model.width:,} features, of {read}."
    return trainer, f"{notes}\n{describe(settings, recipe, model)}"
