"""The learning-rate range test: the rate at which each backbone stage, trained alone, diverges."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from calitune.core import progress
from calitune.core.pool import Pool
from calitune.core.split import Split
from calitune.core.workspace import Workspace
from calitune.finetune.learning_rates import peak_learning_rates
from calitune.finetune.loop import batches, starting_model
from calitune.finetune.recipe import Recipe
from calitune.finetune.trainer import Trainer
from calitune.network.classifier import Classifier
from calitune.network.device import seeded, with_gradients
from calitune.network.inference import logits_of
from calitune.pipeline.params import Params
from calitune.planning.preview import preview

LEARNING_RATES = np.logspace(-6, 1, 29)  # one step at each, four per factor of ten
VALIDATION_IMAGES = 64


@dataclass(frozen=True)
class StageRange:
    name: str
    planned: float  # its peak learning rate under the current parameters
    diverges_at: float | None  # None if no learning rate that was tried did
    rates: list[float]
    losses: list[float]


def project_ranges(params: Params, workspace: Workspace) -> list[StageRange]:
    start = preview(params, workspace)
    return find_ranges(start.probe, start.recipe, start.pool.cut_down(), params.seed)


@with_gradients()
def find_ranges(probe: Classifier, recipe: Recipe, pool: Pool, seed: int) -> list[StageRange]:
    """Test each stage. The loss is on fixed validation images, as a batch's is too noisy."""
    training = pool.split.take(pool.training)
    val = pool.split.take(pool.validation).sample(VALIDATION_IMAGES)
    flat = recipe.model_copy(update={"base_lr": 1.0, "decay": 1.0, "lr_scheme": "stage"})
    ranges = []
    with seeded(seed):
        start = starting_model(probe, recipe, pool)
        planned = peak_learning_rates(start, recipe.lr_scheme, recipe.base_lr, recipe.decay)
        stages = start.stages()
        for index, stage in enumerate(progress.track(stages, "backbone stages", len(stages))):
            trainer = Trainer(copy.deepcopy(start), flat)
            trainer.open_stages(range(index, index + 1))
            losses, diverges_at = _raise_learning_rate(trainer, training, val, seed)
            peak = max(planned[name] for name in stage.parameters)
            rates = LEARNING_RATES[: len(losses)].tolist()
            ranges.append(StageRange(stage.name, peak, diverges_at, rates, losses))
    return ranges


def _raise_learning_rate(
    trainer: Trainer, training: Split, val: Split, seed: int
) -> tuple[list[float], float | None]:
    """The loss after a step at each learning rate, and the one at which it shot up."""
    model = trainer.model
    steps = batches(len(training), trainer.recipe.steps_per_epoch(len(training)), seed, epoch=0)
    losses: list[float] = []
    for step, learning_rate in enumerate(LEARNING_RATES.tolist()):
        trainer.step(training, *steps[step % len(steps)], learning_rate)
        logits = logits_of(model, val.images)
        if not np.isfinite(logits).all():
            return losses, learning_rate
        losses.append(float(model.card.task.nll(logits, val.targets).mean()))
        if losses[-1] > 1.5 * min(losses) + 0.2:
            return losses, learning_rate
    return losses, None


def draw_ranges(ranges: Sequence[StageRange]) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for stage in ranges:
        [line] = axes.loglog(stage.rates, stage.losses, label=stage.name)
        if stage.diverges_at:
            axes.axvline(stage.diverges_at, color=line.get_color(), linestyle=":")
    axes.set(xlabel="learning rate of the one backbone stage that trains", ylabel="validation loss")
    axes.set_title("Dotted: where the stage starts to diverge")
    axes.legend()
    return figure
