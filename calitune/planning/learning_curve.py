"""Validation accuracy and cost of probe, fine-tune and scratch against training-set size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure

from calitune.core.card import Cost
from calitune.core.errors import CalituneError
from calitune.core.outputs import Outputs
from calitune.core.pool import Pool
from calitune.core.workspace import Workspace
from calitune.evaluation.metrics import balanced_accuracy, main_score
from calitune.finetune import loop
from calitune.finetune.flips import safe_flips
from calitune.finetune.params import FinetuneParams
from calitune.finetune.recipe import resolve
from calitune.network.classifier import Classifier
from calitune.pipeline.params import Params
from calitune.probe.probe import train_probe


@dataclass(frozen=True)
class Point:
    images: int
    regime: str
    accuracy: float  # for a multi-label task, the mean average precision
    balanced_accuracy: float | None  # None for a multi-label task
    cost: Cost


def default_sizes(images: int, classes: int) -> list[int]:
    return [size for size in (images // 16, images // 4) if size >= 2 * classes] + [images]


def trace(params: Params, workspace: Workspace, sizes: Sequence[int] | None) -> Iterator[Point]:
    """Train each regime on nested subsets of these sizes, yielding points as they are measured."""
    info, train, val = workspace.dataset(), workspace.split("train"), workspace.split("val")
    sizes = sizes or default_sizes(len(train), len(info.classes))
    if params.model.weights == "random":
        raise CalituneError("a learning curve compares with pretrained weights: set model.weights.")
    if outside := [size for size in sizes if not len(info.classes) <= size <= len(train)]:
        raise CalituneError(
            f"--size accepts {len(info.classes)} (one image per class) to {len(train)}, "
            f"not {outside[0]}."
        )
    pretrained = Classifier.create(params.model, info, params.seed).place()
    random = params.model.model_copy(update={"weights": "random"})
    untrained = Classifier.create(random, info, params.seed).place()
    # Learning rates and freezing that suit pretrained weights would be unfair to scratch.
    shared = params.finetune.model_dump(
        include={"epochs", "batch_size", "flips", "shift", "augment"}
    )

    for size in sorted(set(sizes)):
        pool = Pool.of(train.sample(size), val)
        probe = train_probe(pretrained, pool, params.model.features, pooling=params.model.pooling)
        yield _point(size, "probe", probe.val, probe.cost)
        flips = safe_flips(probe, pool)
        starts = {
            "finetune": (probe.model, params.finetune),
            "scratch": (untrained, FinetuneParams(**shared)),
        }
        for regime, (start, settings) in starts.items():
            recipe = resolve(settings, start, size, flips)
            run = loop.train(start, recipe, pool, params.seed, label=f"{regime} on {size}, ")
            assert run.val_logits is not None
            outputs = pool.outputs([run.val_logits], start.card.task)
            yield _point(size, regime, outputs, run.done.cost)


def _point(size: int, regime: str, val: Outputs, cost: Cost) -> Point:
    balanced = balanced_accuracy(val) if val.task.name == "single" else None
    return Point(size, regime, main_score(val), balanced, cost)


def catch_up_size(points: Sequence[Point]) -> int | None:
    """The smallest size from which scratch stays level with the better pretrained regime."""
    found = None
    for size in sorted({point.images for point in points}, reverse=True):
        accuracy = {point.regime: point.accuracy for point in points if point.images == size}
        if accuracy["scratch"] < max(accuracy.values()):
            break
        found = size
    return found


def draw_learning_curve(points: Sequence[Point], score: str) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    accuracy, cost = figure.subplots(1, 2)
    for regime in dict.fromkeys(point.regime for point in points):
        own = [point for point in points if point.regime == regime]
        sizes = [point.images for point in own]
        accuracy.semilogx(sizes, [point.accuracy for point in own], "o-", label=regime)
        cost.loglog(sizes, [point.cost.seconds for point in own], "o-")
    accuracy.set(xlabel="training images", ylabel=f"validation {score}")
    cost.set(xlabel="training images", ylabel="seconds of training")
    for axes in (accuracy, cost):
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axes.set_xticks([], minor=True)
    accuracy.legend()
    return figure
