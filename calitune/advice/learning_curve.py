"""Validation accuracy and cost of probe, fine-tune and scratch against training-set size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from calitune.calibration.scores import ClassCounts
from calitune.core.errors import CalituneError
from calitune.dataset.store import DatasetInfo, Store
from calitune.network.classifier import Classifier
from calitune.network.device import place
from calitune.params.finetune import FinetuneParams
from calitune.params.schema import Params
from calitune.training.cost import Cost
from calitune.training.loop import finetune
from calitune.training.probe import fit_probe, try_flips
from calitune.training.recipe import resolve


@dataclass(frozen=True)
class Point:
    images: int
    regime: str
    accuracy: float
    balanced_accuracy: float
    cost: Cost


def default_sizes(images: int, classes: int) -> list[int]:
    return [size for size in (images // 16, images // 4) if size >= 2 * classes] + [images]


def trace(
    params: Params, info: DatasetInfo, train: Store, val: Store, sizes: Sequence[int]
) -> Iterator[Point]:
    """Each size's images include the smaller sizes'. Points come as they are measured."""
    if params.model.weights == "random":
        raise CalituneError("a learning curve compares with pretrained weights: set model.weights.")
    if outside := [size for size in sizes if not len(info.classes) <= size <= len(train)]:
        raise CalituneError(
            f"--size accepts {len(info.classes)} (one image a class) to {len(train)}, "
            f"not {outside[0]}."
        )
    probe = place(Classifier.create(params.model, info, params.seed))
    random = params.model.model_copy(update={"weights": "random"})
    blank = place(Classifier.create(random, info, params.seed))
    # Rates and frozen stages that suit pretrained weights would be unfair to scratch.
    shared = params.finetune.model_dump(include={"epochs", "batch_size", "flips", "shift"})
    regimes = {"finetune": (probe, params.finetune), "scratch": (blank, FinetuneParams(**shared))}

    def point(size: int, regime: str, logits: np.ndarray, cost: Cost) -> Point:
        predicted = logits.argmax(1)
        counts = ClassCounts.of(val.labels, predicted, len(info.classes), np.ones(len(val)))
        accuracy = float((predicted == val.labels).mean())
        return Point(size, regime, accuracy, counts.balanced_accuracy(), cost)

    for size in sorted(set(sizes)):
        subset = train.sample(size)
        yield point(size, "probe", *fit_probe(probe, subset, val))
        flips = try_flips(probe, val).safe
        for regime, (start, settings) in regimes.items():
            recipe = resolve(settings, start, size, flips)
            run = finetune(start, recipe, subset, val, params.seed, label=f"{regime} on {size}")
            yield point(size, regime, run.val_logits, run.cost)


def catch_up_size(points: Sequence[Point]) -> int | None:
    """The smallest size from which scratch stays level with the better pretrained regime."""
    found = None
    for size in sorted({point.images for point in points}, reverse=True):
        accuracy = {point.regime: point.accuracy for point in points if point.images == size}
        if accuracy["scratch"] < max(accuracy.values()):
            break
        found = size
    return found
