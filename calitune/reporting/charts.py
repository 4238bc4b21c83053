"""The report's charts, as SVG. Users' text never reaches a chart, so none is read as mathtext."""

import io
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from calitune.calibration.assessment import Assessment
from calitune.reporting.words import NAMES

BLUE, ORANGE, GREY = "#0b62a4", "#c75b00", "#8a9099"
# Text stays text, and ids are salted, so the file is small and the same on every run.
SVG_SETTINGS: Any = {"svg.fonttype": "none", "svg.hashsalt": "calitune"}


def reliability(assessment: Assessment) -> bytes:
    axes = _axes("Confidence", "Accuracy")
    axes.plot([0, 1], [0, 1], color=GREY, linestyle=":", label="perfect")
    for side, colour, line in (("before", ORANGE, "--"), ("after", BLUE, "-")):
        curve = assessment["test"][side]["reliability"]
        points = curve["confidence"], curve["accuracy"]
        axes.plot(*points, color=colour, linestyle=line, linewidth=1.2, label=side)
        area = 6 + 200 * np.array(curve["rows"]) / assessment["test"]["rows"]
        axes.scatter(*points, s=area, color=colour, linewidths=0, clip_on=False, zorder=3)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    return _svg(axes)


def training(history: list[dict[str, float]], measure: str) -> bytes:
    axes = _axes("Epoch", measure.capitalize())
    epochs = [epoch["epoch"] for epoch in history]
    for split, name, colour, line in (
        ("train", "training", ORANGE, "--"),
        ("val", "validation", BLUE, "-"),
    ):
        values = [epoch[f"{split}_{measure}"] for epoch in history]
        axes.plot(epochs, values, color=colour, linestyle=line, marker=".", label=name)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return _svg(axes)


def risk_coverage(regimes: dict[str, Assessment]) -> bytes:
    axes = _axes("Share of images kept", "Error rate among them")
    for regime, colour, line in (("probe", ORANGE, "--"), ("finetune", BLUE, "-")):
        test = regimes[regime]["test"]["after"]
        curve, chosen = test["risk_coverage"], test["referral"]
        axes.plot(curve["coverage"], curve["risk"], line, color=colour, label=NAMES[regime])
        if chosen["accuracy"] is not None:
            axes.plot(chosen["kept"], 1 - chosen["accuracy"], "o", color=colour, clip_on=False)
    target = regimes["finetune"]["targets"]["target_accuracy"]
    axes.axhline(1 - target, color=GREY, linestyle=":", label="target")
    axes.set(xlim=(0, 1), ylim=(0, None))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return _svg(axes)


def confusion(shares: np.ndarray) -> bytes:
    """A (K, K) matrix with too many classes for a table, by the classes' numbers."""
    axes = _axes("Predicted class", "True class")
    # The square root makes rare confusions visible beside the diagonal.
    axes.imshow(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1, interpolation="none")
    axes.grid(False)
    return _svg(axes)


def _axes(across: str, up: str) -> Axes:
    # Fixed margins: an automatic layout would draw every chart twice.
    axes = Figure(figsize=(4, 3.4)).add_axes((0.17, 0.14, 0.79, 0.83))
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
