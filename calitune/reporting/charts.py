"""The report's charts, as SVG. Users' text never reaches a chart, so none is read as mathtext."""

import io
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from calitune.core.card import Epoch
from calitune.evaluation.stored import Assessment, HeldOut, Reliability, TwoClasses
from calitune.reporting import words

BLUE, ORANGE, GREY = "#0b62a4", "#c75b00", "#8a9099"
LINES = (BLUE, "-"), (ORANGE, "--")  # they differ on paper too
# Text stays text, and ids are salted, so the file is small and the same on every run.
SVG_SETTINGS: Any = {"svg.fonttype": "none", "svg.hashsalt": "calitune"}


def reliability(test: HeldOut, is_multi_label: bool) -> bytes:
    of_labels = "Probability of a label", "Proportion that has it"
    axes = _square(*(of_labels if is_multi_label else ("Confidence", "Accuracy")))
    axes.plot([0, 1], [0, 1], color=GREY, linestyle=":", label="perfect")
    _bins(axes, test.before.reliability, ORANGE, "--", "before")
    _bins(axes, test.after.reliability, BLUE, "-", "after")
    return _svg(axes)


def positive_calibration(figures: TwoClasses) -> bytes:
    axes = _square("Probability of the positive class", "Proportion that is positive")
    axes.plot([0, 1], [0, 1], color=GREY, linestyle=":", label="perfect")
    _bins(axes, figures.calibration, BLUE, "-", "calibrated")
    return _svg(axes)


def _bins(axes: Axes, curve: Reliability, colour: str, line: str, label: str) -> None:
    points = curve.confidence, curve.accuracy
    axes.plot(*points, color=colour, linestyle=line, linewidth=1.2, label=label)
    area = 6 + 200 * np.array(curve.rows) / sum(curve.rows)
    axes.scatter(*points, s=area, color=colour, linewidths=0, clip_on=False, zorder=3)


def roc(figures: TwoClasses) -> bytes:
    assert figures.roc is not None and figures.specificity.value is not None
    axes = _square("1 − specificity", "Sensitivity")
    axes.plot([0, 1], [0, 1], color=GREY, linestyle=":", label="chance")
    axes.plot(figures.roc.x, figures.roc.y, color=BLUE, clip_on=False)
    _shipped_point(axes, 1 - figures.specificity.value, figures.sensitivity.value)
    return _svg(axes)


def precision_recall(figures: TwoClasses) -> bytes:
    curve = figures.precision_recall
    assert curve is not None
    axes = _square("Sensitivity (recall)", "PPV (precision)")
    # At the last threshold every row is called positive, which is what chance gives.
    axes.axhline(curve.y[-1], color=GREY, linestyle=":", label="chance")
    axes.step([0, *curve.x], [curve.y[0], *curve.y], where="pre", color=BLUE, clip_on=False)
    _shipped_point(axes, figures.sensitivity.value, figures.ppv.value)
    return _svg(axes)


def _shipped_point(axes: Axes, x: float | None, y: float | None) -> None:
    if x is not None and y is not None:
        axes.plot(x, y, "o", color=ORANGE, clip_on=False, zorder=4, label="threshold in use")


def training(history: Sequence[Epoch], measure: str) -> bytes:
    axes = _axes("Epoch", measure.capitalize())
    epochs = [epoch.epoch for epoch in history]
    splits = {"val": "validation", "train": "training"}
    for (split, name), (colour, line) in zip(splits.items(), LINES, strict=True):
        values = [getattr(epoch, f"{split}_{measure}") for epoch in history]
        if None not in values:
            axes.plot(epochs, values, color=colour, linestyle=line, marker=".", label=name)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return _svg(axes)


def risk_coverage(models: Mapping[str, Assessment]) -> bytes:
    axes = _axes("Proportion of images kept", "Error rate among them")
    for (regime, model), (colour, line) in zip(reversed(list(models.items())), cycle(LINES)):
        assert model.test is not None
        curve, referral = model.test.after.risk_coverage, model.test.after.referral
        axes.plot(curve.coverage, curve.risk, line, color=colour, label=words.name(regime))
        if referral.accuracy is not None:
            axes.plot(referral.kept, 1 - referral.accuracy, "o", color=colour, clip_on=False)
    axes.axhline(1 - model.targets.target_accuracy, color=GREY, linestyle=":", label="target")
    axes.set(xlim=(0, 1), ylim=(0, None))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda proportion, _: f"{100 * proportion:g}%")
    return _svg(axes)


def confusion(proportions: np.ndarray) -> bytes:
    """A (K, K) matrix with too many classes for a table, by the classes' numbers."""
    axes = _axes("Predicted class", "True class")
    # The square root makes rare confusions visible beside the diagonal.
    axes.imshow(np.sqrt(proportions), cmap="Blues", vmin=0, vmax=1, interpolation="none")
    axes.grid(False)
    return _svg(axes)


def _square(across: str, up: str) -> Axes:
    axes = _axes(across, up)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    return axes


def _axes(across: str, up: str) -> Axes:
    # Fixed margins: an automatic layout would draw every chart twice.
    axes = Figure(figsize=(4, 3.4)).add_axes((0.17, 0.14, 0.77, 0.83))
    axes.set(xlabel=across, ylabel=up)
    axes.locator_params(nbins=5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8eaed")
    return axes


def _svg(axes: Axes) -> bytes:
    if axes.lines:
        axes.legend(frameon=False)
    file = io.BytesIO()
    figure = axes.get_figure(root=True)
    assert figure is not None
    with rc_context(SVG_SETTINGS):
        figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()
