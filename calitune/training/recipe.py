"""The fine-tune's settings, with every `auto` decided."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, Literal

from torch import nn

from calitune.core.errors import CalituneError
from calitune.network.classifier import Classifier
from calitune.network.device import choose_device, has_bfloat16
from calitune.network.norms import batch_norms
from calitune.params.finetune import FinetuneParams
from calitune.training.augment import FLIPS

MANY_IMAGES = 5000  # for training: from here on larger batches, fewer epochs and shifts pay
ENOUGH_FOR_STATISTICS = 10_000  # and from here on, BatchNorm's own statistics
ENOUGH_FOR_BFLOAT16 = 2**18  # pixels a batch; with fewer, converting weights eats a CPU's gain


class Recipe(FinetuneParams):
    epochs: int
    base_lr: float
    decay: float
    lr_scheme: Literal["stage", "layer", "table"]
    bn_policy: Literal["train", "frozen_stats", "frozen", "groupnorm"]
    weight_decay: float
    batch_size: int
    shift: float
    precision: Literal["float32", "bfloat16"]
    flips: list[str]  # type: ignore[assignment]

    def steps_per_epoch(self, images: int) -> int:
        """Batches are of even size, so no image is dropped and none is left alone in a batch."""
        most = images if self.batch_size == 1 else images // 2
        return max(1, min(math.ceil(images / self.batch_size), most))

    def stages_at(self, step: int, images: int, stages: int) -> range:
        """Which of the `stages`, the head being the last, train at `step`."""
        lowest, head = self.freeze_stages, stages - 1
        if self.unfreeze == "progressive" and lowest < head:
            # One more stage an epoch, or sooner if the run would end before the last.
            epoch = self.steps_per_epoch(images)
            waves, steps = head - lowest, max(1, self.epochs) * epoch
            opened = max(step // epoch, ((step + 1) * waves - 1) // steps)
            lowest = max(lowest, head - 1 - opened)
        return range(lowest, stages)


def resolve(
    params: FinetuneParams, model: Classifier, images: int, safe_flips: Sequence[str]
) -> Recipe:
    """Numbers stay exactly as given. docs/training.md gives the reason for each `auto`."""
    values: dict[str, Any] = params.model_dump()

    def choose(key: str, value: Any) -> None:
        if values[key] == "auto":
            values[key] = value

    pretrained = model.card.pretrained
    few, too_few_for_statistics = images < MANY_IMAGES, images < ENOUGH_FOR_STATISTICS
    choose("bn_policy", "frozen_stats" if pretrained and too_few_for_statistics else "train")
    choose("batch_size", 32 if few else 64)
    epochs = min(20, max(8 if few else 6, round(200 * values["batch_size"] / images)))
    choose("epochs", epochs if pretrained else 2 * epochs)
    choose("lr_scheme", "layer" if _is_transformer(model) else "stage")
    choose("decay", _decay(model, values["lr_scheme"]))
    steps = values["epochs"] * images / values["batch_size"]
    choose("base_lr", _base_lr(model, params.optimizer, values["bn_policy"], steps))
    choose("weight_decay", {"adamw": 0.01 if pretrained else 0.05, "sgd": 1e-4}[params.optimizer])
    choose("shift", 0.0 if pretrained and few else 0.1)
    choose("precision", _precision(values["batch_size"] * model.card.backbone.size**2))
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
    chosen = [f"{key}={values[key]}" for key, value in params if value == "auto"]
    lines = ["auto: " + ", ".join(chosen)] if chosen else []
    if not batch_norms(model):
        lines.append(f"bn_policy {recipe.bn_policy} has nothing to act on: there is no BatchNorm.")
    if recipe.head_init != params.head_init:
        lines.append("The backbone starts at random, so the head does too.")
    if recipe.lr_scheme == "table" and params.decay != "auto":
        lines.append("lr_scheme table has fixed ratios, so decay is not used.")
    return "\n".join(lines)


def _is_transformer(model: Classifier) -> bool:
    return not batch_norms(model) and any(
        "attention" in type(module).__name__.lower() for module in model.modules()
    )


def _precision(pixels: int) -> str:
    device = choose_device()
    pays = device.type != "cpu" or pixels >= ENOUGH_FOR_BFLOAT16
    return "bfloat16" if pays and has_bfloat16(device) else "float32"


def _decay(model: Classifier, scheme: str) -> float:
    if not model.card.pretrained:
        return 1.0
    return 0.85 if scheme == "layer" else 0.5


def _base_lr(model: Classifier, optimizer: str, bn_policy: str, steps: float) -> float:
    normalised = bool(batch_norms(model))
    if not model.card.pretrained:
        return {"adamw": 2e-3 if normalised else 3e-4, "sgd": 0.05}[optimizer]
    if optimizer == "sgd":
        return 0.02 if normalised else 1e-3
    # Adam moves each weight by about the rate, whatever its size, and sizes differ several
    # times between pretraining recipes. So the rate is a share of the typical weight.
    share = 0.016 if normalised else 0.002
    rate = float(f"{share * _typical_weight(model):.1g}")
    if normalised:
        # Nearer the size that they were learnt at, the features have less to gain and more to lose.
        rate *= max(0.5, min(1, 64 / model.card.backbone.size))
    if normalised and bn_policy == "train":
        # Batch statistics cost the features more than a short run wins back at that rate. But
        # weights wander with the root of the steps, so a long run must not keep the boost.
        rate *= min(4, max(1, math.sqrt(5000 / max(1, steps))))
    return float(f"{rate:.2g}")


def _typical_weight(model: Classifier) -> float:
    layers = [m for m in model.backbone.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    return statistics.median(layer.weight.detach().std().item() for layer in layers)
