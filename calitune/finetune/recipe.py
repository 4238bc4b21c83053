"""The fine-tune's settings, with every `auto` decided."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal

from torch import nn

from calitune.core.errors import CalituneError
from calitune.core.work import MANY_IMAGES, usual_epochs
from calitune.finetune import batchnorm
from calitune.finetune.augment import FLIPS
from calitune.finetune.families import family_of
from calitune.finetune.params import FinetuneParams
from calitune.network.classifier import Classifier
from calitune.network.device import choose_device, has_bfloat16
from calitune.network.norms import batch_norms
from calitune.network.params import NEEDS_BATCHNORM

ENOUGH_FOR_BFLOAT16 = 2**17  # pixels per batch; with fewer, converting weights eats a CPU's gain
# Adam's first steps move every weight by the whole rate, which harms a good probe. A run of fewer
# steps than this cannot repair that, and gets a lower rate in proportion.
STEPS_TO_RECOVER = 30


class Recipe(FinetuneParams):
    epochs: int
    base_lr: float
    decay: float
    lr_scheme: Literal["stage", "layer", "table"]
    bn_policy: Literal["train", "frozen_stats", "frozen", "groupnorm"]
    weight_decay: float
    batch_size: int
    label_smoothing: float
    shift: float
    precision: Literal["float32", "bfloat16"]
    flips: list[str]  # type: ignore[assignment]
    self_training: bool = False  # only a record: whether pseudo-labels were trained on

    @property
    def policy(self) -> batchnorm.Policy:
        return batchnorm.POLICIES[self.bn_policy]

    def steps_per_epoch(self, images: int) -> int:
        """The number of near-equal batches, such that no image is dropped or alone in a batch."""
        most = images if self.batch_size == 1 else images // 2
        return max(1, min(math.ceil(images / self.batch_size), most))

    def stages_at(self, step: int, images: int, stages: int) -> range:
        """The indices of the stages that are unfrozen at `step`. The head is the last stage."""
        lowest, head = self.freeze_stages, stages - 1
        if self.unfreeze == "progressive" and lowest < head:
            # One more stage per epoch, or sooner if the run would end before the last.
            steps_per_epoch = self.steps_per_epoch(images)
            steps, stages_to_open = max(1, self.epochs) * steps_per_epoch, head - lowest
            opened_by_epochs = step // steps_per_epoch
            opened_evenly = ((step + 1) * stages_to_open - 1) // steps
            top_stage = head - 1
            lowest = max(lowest, top_stage - max(opened_by_epochs, opened_evenly))
        return range(lowest, stages)


def resolve(
    params: FinetuneParams,
    model: Classifier,
    images: int,
    safe_flips: Sequence[str],
    cross_validated: bool = False,
    little_to_gain: bool = False,
) -> Recipe:
    """Replace each `auto` in `params`, and keep all else. docs/method.md gives the reasons.

    `little_to_gain` says that the probe is nearly always right, on every class.
    """
    values = params.model_dump()

    def choose(key: str, value: object) -> None:
        if values[key] == "auto":
            values[key] = value

    pretrained, few_images = model.card.pretrained, images < MANY_IMAGES
    choose("bn_policy", batchnorm.automatic_policy(pretrained, images))
    choose("batch_size", 32 if few_images else 64)
    epochs = _epochs(model, images, values["batch_size"], cross_validated)
    # Only from many labels does a long fine-tune improve on such a probe. Smoothed labels first
    # pull the model away from its right answers, and a short run does not recover from that.
    starts_well = little_to_gain and pretrained and params.head_init == "probe"
    is_short = starts_well and cross_validated and params.label_smoothing in ("auto", 0)
    choose("epochs", max(1, epochs // 4) if is_short else epochs)
    choose("label_smoothing", 0.0 if is_short and values["epochs"] < epochs else 0.1)
    choose("lr_scheme", family_of(model).lr_scheme)
    choose("decay", _decay(model, values["lr_scheme"]))
    steps = values["epochs"] * images / values["batch_size"]
    choose("base_lr", _base_lr(model, params, values["bn_policy"], steps))
    choose("weight_decay", {"adamw": 0.01 if pretrained else 0.05, "sgd": 1e-4}[params.optimizer])
    choose("shift", 0.0 if pretrained and few_images else 0.1)
    choose("precision", _precision(model, values["batch_size"] * model.size.area))
    flips = {"auto": safe_flips, "none": [], "mirror": ["mirror"], "all": FLIPS}
    values["flips"] = list(flips[params.flips])
    if not pretrained:
        values["head_init"] = "random"  # a probe of random features is nothing to build on
    recipe = Recipe(**values)
    if recipe.freeze_stages >= (stages := len(model.stages())):
        raise CalituneError(f"finetune.freeze_stages accepts 0 to {stages - 1} for this backbone.")
    return recipe


def describe(params: FinetuneParams, recipe: Recipe, model: Classifier) -> str:
    """What each `auto` became, for the terminal."""
    values = recipe.model_dump() | {"flips": "+".join(recipe.flips) or "none"}
    resolved = [f"{key}={values[key]}" for key, value in params if value == "auto"]
    lines = ["auto: " + ", ".join(resolved)] if resolved else []
    if not batch_norms(model) and params.bn_policy not in ("auto", "frozen"):
        lines.insert(0, f"bn_policy {recipe.bn_policy} changes nothing here. {NEEDS_BATCHNORM}")
    if recipe.head_init != params.head_init:
        lines.append("The backbone starts at random, so the head does too.")
    if recipe.lr_scheme == "table" and params.decay != "auto":
        lines.append("lr_scheme table has fixed ratios, so decay is not used.")
    return "\n".join(lines)


def _epochs(model: Classifier, images: int, batch_size: int, cross_validated: bool) -> int:
    pretrained = model.card.pretrained
    length = family_of(model).length if pretrained else 2
    # A head on every stage starts much nearer to the end.
    fewest = 4 if pretrained and model.card.features == "all" else 8
    return usual_epochs(images, batch_size, model.size.side, cross_validated, length, fewest)


def _precision(model: Classifier, pixels: int) -> str:
    device = choose_device()
    pays_on_cpu = pixels >= ENOUGH_FOR_BFLOAT16 and family_of(model).cpu_gains_from_bfloat16
    pays = device.type != "cpu" or pays_on_cpu
    return "bfloat16" if pays and has_bfloat16(device) else "float32"


def _decay(model: Classifier, scheme: str) -> float:
    if not model.card.pretrained:
        return 1.0
    return 0.85 if scheme == "layer" else family_of(model).stage_decay


def _base_lr(model: Classifier, params: FinetuneParams, bn_policy: str, steps: float) -> float:
    normalised, optimizer = bool(batch_norms(model)), params.optimizer
    if not model.card.pretrained:
        return {"adamw": 2e-3 if normalised else 3e-4, "sgd": 0.05}[optimizer]
    if optimizer == "sgd":
        return 0.02 if normalised else 1e-3
    learning_rate = float(f"{family_of(model).relative_lr * _typical_weight(model):.1g}")
    # Larger images are more like those of pretraining, so the features need less change.
    learning_rate *= max(0.5, min(1, 64 / model.size.side))
    learning_rate *= batchnorm.learning_rate_factor(model, batchnorm.POLICIES[bn_policy], steps)
    learning_rate = float(f"{learning_rate:.2g}")
    if params.head_init == "probe" and steps < STEPS_TO_RECOVER:
        learning_rate *= round(max(1, steps) / STEPS_TO_RECOVER, 2)
    return float(f"{learning_rate:.4g}")


def _typical_weight(model: Classifier) -> float:
    layers = [m for m in model.backbone.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    return statistics.median(layer.weight.detach().std().item() for layer in layers)
