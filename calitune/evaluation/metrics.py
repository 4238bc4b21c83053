"""The table of metrics. A split's scores, their intervals and the report's rows follow from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from calitune.core.outputs import Outputs
from calitune.core.task import TaskName
from calitune.decisions.stored import Calibration
from calitune.evaluation import scores
from calitune.evaluation.intervals import Bootstrap, Figure, proportion
from calitune.evaluation.multi import MultiLabelResults
from calitune.evaluation.params import CalibrationParams
from calitune.evaluation.single import SingleLabelResults
from calitune.evaluation.stored import Scores

Results = SingleLabelResults | MultiLabelResults

SIDES = ("before", "after")  # calibration
DEFAULT_SETTINGS = CalibrationParams()


@dataclass(frozen=True)
class Metric:
    name: str  # its key in details.json
    title: str
    style: Literal["percent", "number"]
    function: Callable[[Results], Figure | None]  # None where the split lacks the rows for it
    tasks: tuple[TaskName, ...] = ("single", "multi")
    paired: bool = False  # measured before calibration too, as NAME_before and NAME_after
    brief: bool = True  # in the short table that ends a run, as well as in the full ones
    multi_label_title: str | None = None

    @property
    def keys(self) -> list[str]:
        return [f"{self.name}_{side}" for side in SIDES] if self.paired else [self.name]

    def title_for(self, task: TaskName) -> str:
        return (task == "multi" and self.multi_label_title) or self.title


METRICS = (
    Metric(
        "mean_average_precision",
        "Mean average precision",
        "percent",
        lambda results: results.average(scores.average_precision),
        tasks=("multi",),
    ),
    Metric(
        "accuracy",
        "Accuracy",
        "percent",
        lambda results: proportion(results.correct, results.outputs.groups),
        multi_label_title="Every label right",
    ),
    Metric(
        "balanced_accuracy",
        "Balanced accuracy",
        "percent",
        lambda results: results.average(scores.balanced_accuracy),
    ),
    Metric("macro_f1", "Macro F1", "number", lambda results: results.macro_f1(), brief=False),
    Metric("nll", "NLL", "number", lambda results: results.nll, paired=True),
    Metric(
        "brier",
        "Brier score",
        "number",
        lambda results: results.average(scores.brier, pooled=True),
        paired=True,
        brief=False,
    ),
    Metric("ece", "ECE", "number", lambda results: results.forecasts.ece_estimate(), paired=True),
    Metric(
        "ece_floor",
        "ECE of a perfect model",
        "number",
        lambda results: results.forecasts.ece_floor(),
        paired=True,
    ),
    Metric(
        "ece_equal_mass",
        "ECE, equal-mass bins",
        "number",
        lambda results: results.forecasts.ece_equal_mass(),
        paired=True,
        brief=False,
    ),
    Metric("auroc", "AUROC", "number", lambda results: results.average(scores.auroc), paired=True),
)


def metrics_of(task: TaskName) -> dict[str, Metric]:
    return {metric.name: metric for metric in METRICS if task in metric.tasks}


def results_of(
    outputs: Outputs,
    calibration: Calibration | None = None,
    settings: CalibrationParams = DEFAULT_SETTINGS,
) -> Results:
    """The split's single-label or multi-label results, which every metric is computed from."""
    kind = MultiLabelResults if outputs.task.name == "multi" else SingleLabelResults
    return kind(outputs, calibration, settings)


def score_split(before: Results, after: Results) -> Scores:
    """Every metric of one split with its interval, before calibration and after it."""
    split = after.outputs
    metrics = metrics_of(split.task.name).values()
    figures = {each.name: each.function(after) for each in metrics if not each.paired}
    for side, results in zip(SIDES, (before, after), strict=True):
        figures |= {f"{m.name}_{side}": m.function(results) for m in metrics if m.paired}

    bootstrap = Bootstrap(split.groups, len(split), after.settings.resamples, after.correct)
    intervals = bootstrap.intervals_of(figures)
    values = {key: figure.value if figure else None for key, figure in figures.items()}
    details = {
        "rows": len(split),
        "intervals": intervals,
        "withheld": {key: bootstrap.too_few for key in intervals if intervals[key] is None},
        "per_class": scores.per_class(split.task, split.targets, after.predicted),
        "confusion": after.confusion(),
    }
    return Scores.model_validate(values | details)


def main_score(outputs: Outputs) -> float:
    """The score that models are compared by; `MAIN_SCORE` names it."""
    return float(results_of(outputs).main_score_by_row().mean())


def balanced_accuracy(outputs: Outputs) -> float:
    """The balanced accuracy of the most probable labels, whatever the rule."""
    results = results_of(outputs)
    return results.balanced_accuracy(results.predicted).value
