"""Charts of the rate test and the learning curve, as image files."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from calitune.advice.learning_curve import Point
from calitune.advice.lr_range import StageRange
from calitune.core.files import atomic


def draw_ranges(ranges: Sequence[StageRange], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for stage in ranges:
        [line] = axes.loglog(stage.rates, stage.losses, label=stage.name)
        if stage.diverges_at:
            axes.axvline(stage.diverges_at, color=line.get_color(), linestyle=":")
    axes.set(xlabel="learning rate of the one stage that trains", ylabel="validation loss")
    axes.set_title("Dotted: where the stage starts to diverge")
    axes.legend()
    _save(figure, path)


def draw_learning_curve(points: Sequence[Point], score: str, path: Path) -> None:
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
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with atomic(path) as scratch:
        figure.savefig(scratch, dpi=120)
