"""Figures as tables of text, the same in the terminal and in the report."""

from collections.abc import Sequence
from dataclasses import dataclass

from calitune.core.callers import caller
from calitune.core.task import TaskName
from calitune.decisions.rules import RULES
from calitune.evaluation.metrics import Metric, metrics_of
from calitune.evaluation.stored import (
    Assessment,
    DecisionScores,
    DecisionSummary,
    Evaluation,
    LabelFigures,
    Proportion,
    Scores,
    Shipped,
    TwoClasses,
)
from calitune.reporting.answer import status
from calitune.reporting.words import MISSING, Style, number, percent, span

STYLES = {"percent": percent, "number": number}
TARGETS = {
    "accuracy": "Accuracy where not referred",
    "max_missed": "Not missed",
    "coverage": "Coverage of prediction sets",
    "sensitivity": "Sensitivity",
}
CHOICES = ["Target", "Decided", "Most missed", "Command"]
RESULTS = {"likely": "not yet shown", "doubtful": "in doubt", "no rows": "no images"}

Cell = tuple[str, str]  # a value, and its 95% interval or nothing


@dataclass(frozen=True)
class Row:
    name: str
    cells: list[Cell]


def proportion_cell(proportion: Proportion) -> Cell:
    return percent(proportion.value), span(proportion.interval)


def score_rows(task: TaskName, splits: Sequence[Scores], brief: bool = False) -> list[Row]:
    """A row per metric. Each split has two cells if calibration can change it, else one."""
    return [
        Row(metric.title_for(task), [cell for split in splits for cell in _cells(metric, split)])
        for metric in metrics_of(task).values()
        if metric.brief or not brief
    ]


def brief_rows(evaluation: Evaluation) -> list[Row]:
    """The models side by side, on held-out images."""
    models = list(evaluation.models.values())
    rows = score_rows(evaluation.task_name, [each.test for each in models if each.test], brief=True)
    rule = RULES[evaluation.regimes[evaluation.bundled].targets.rule]
    ruled = [each.test.after.rules.get(rule.details_key) for each in models if each.test]
    if not rule.picks_most_probable and all(ruled):  # the figures of what would ship
        metrics = metrics_of(evaluation.task_name)
        under_rule = {
            metrics[key].title_for(evaluation.task_name): [
                (percent(getattr(each, key)), "") for each in ruled
            ]
            for key in ("accuracy", "balanced_accuracy")
        }
        rows = [Row(row.name, under_rule.get(row.name, row.cells)) for row in rows]
    return [*rows, Row("Temperature", [(number(each.temperature), "") for each in models])]


def choice_rows(evaluation: Evaluation) -> list[Row]:
    """A row per target. Cells: the proportion decided, the most missed, and the command."""
    is_limited = any(choice.max_referred is not None for choice in evaluation.choices)
    rows = []
    for choice in evaluation.choices:
        changes = {"decision.target_accuracy": choice.target} | (
            {"decision.max_referred": None} if is_limited else {}
        )
        name = f"{100 * choice.target:g}%"
        name += "" if choice.max_referred is None else f", referring {100 * choice.max_referred:g}%"
        missed = (
            f"{percent(choice.missed)} of {evaluation.classes[choice.label]}"
            if choice.missed
            else "none"
        )
        command = "in use" if choice.is_in_use else caller().trying(changes)
        rows.append(Row(name, [(percent(choice.decided), ""), (missed, ""), (command, "")]))
    return rows


def score_cell(task: TaskName, split: Scores, name: str) -> Cell:
    """One metric's value and interval, after calibration."""
    return _cells(metrics_of(task)[name], split)[-1]


def _cells(metric: Metric, split: Scores) -> list[Cell]:
    style = STYLES[metric.style]
    return [
        (style(getattr(split, key)), span(split.intervals.get(key), style)) for key in metric.keys
    ]


def decision_figures(task: TaskName, summary: DecisionSummary) -> dict[str, str]:
    return {
        metrics_of(task)["accuracy"].title_for(task).lower(): percent(summary.accuracy.value),
        "NLL": number(summary.nll),
        "ECE": number(summary.ece),
        "referred as unsure": percent(summary.referred.value),
        "most missed of a class": percent(summary.missed),
        "right among the rest": percent(summary.decided_accuracy.value),
    }


def withheld(splits: Sequence[Scores]) -> str:
    """Why some scores have no interval, if any has none."""
    reasons = dict.fromkeys(reason for split in splits for reason in split.withheld.values())
    return f"Some scores have no interval: {'; '.join(reasons)}." if reasons else ""


def temperature_row(assessments: Sequence[Assessment]) -> Row:
    cells = []
    for each in assessments:
        reason = f"no interval: {each.temperature_withheld}" if each.temperature_withheld else ""
        cells.append((number(each.temperature), span(each.temperature_interval, number) or reason))
    return Row("Temperature", cells)


def target_rows(evaluation: Evaluation) -> list[Row]:
    """Cells: the target, what held-out images show, and whether it holds."""
    shipped, rows = evaluation.shipped, []
    assert shipped is not None
    for name, check in shipped.targets.items():
        title = TARGETS[name]
        if name == "sensitivity" and not RULES[shipped.rule].targets_sensitivity:
            title += ", had that rule been chosen"
        if name == "accuracy" and shipped.labels:
            title = "Right answers, yes or no, where not referred"
        if check.label is not None:
            title += f", of the weakest ({evaluation.classes[check.label]})"
        measured = (
            (MISSING, "") if check.verdict == "no threshold" else proportion_cell(check.measured)
        )
        target, found = f"{100 * check.target:g}%", status(shipped, name)
        rows.append(Row(title, [(target, ""), measured, (RESULTS.get(found, found), "")]))
    return rows


def two_class_rows(figures: TwoClasses) -> list[Row]:
    """Cells: the proportion with its interval, and the counts behind it."""
    proportions = {
        "Sensitivity": figures.sensitivity,
        "Specificity": figures.specificity,
        "Positive predictive value (PPV)": figures.ppv,
        "Negative predictive value (NPV)": figures.npv,
    }
    return [
        Row(
            name,
            [proportion_cell(proportion), (f"{proportion.count:,} of {proportion.rows:,}", "")],
        )
        for name, proportion in proportions.items()
    ]


def label_score_rows(evaluation: Evaluation) -> list[Row]:
    """Cells: images with the label, average precision, AUROC, NLL, ECE, a perfect model's ECE."""
    assert evaluation.shipped is not None
    rows = []
    for name, label in zip(evaluation.classes, evaluation.shipped.labels, strict=True):
        known = label.sensitivity.rows + label.specificity.rows
        cells = [(f"{label.sensitivity.rows:,}", f"of {known:,}")]
        cells += [_label_cell(label, "average_precision", percent)]
        cells += [_label_cell(label, score) for score in ("auroc", "nll", "ece", "ece_floor")]
        rows.append(Row(name, cells))
    return rows


def label_decision_rows(evaluation: Evaluation) -> list[Row]:
    """Cells: the threshold, sensitivity, specificity, PPV, F1; unreferred, accuracy and misses."""
    shipped, rows = evaluation.shipped, []
    assert shipped is not None
    columns = evaluation.classes, shipped.labels, shipped.outcomes.escaped
    for name, label, escaped in zip(*columns, strict=True):
        proportions = map(proportion_cell, (label.sensitivity, label.specificity, label.ppv))
        cells = [(f"{label.threshold:.3g}", ""), *proportions, _label_cell(label, "f1")]
        rows.append(
            Row(name, [*cells, proportion_cell(label.decided_accuracy), (f"{escaped:,}", "")])
        )
    return rows


def _label_cell(label: LabelFigures, score: str, style: Style = number) -> Cell:
    found = label.scores.get(score)
    return (style(found.value), span(found.interval, style)) if found else (MISSING, "")


def labels_with_errors(shipped: Shipped) -> list[int]:
    """The labels that have any error, those with the lowest F1 first."""
    f1 = {label: value for label, value in enumerate(shipped.per_class.f1) if value is not None}
    return sorted((label for label in f1 if f1[label] < 1), key=f1.__getitem__)


def decision_rows(assessments: Sequence[Assessment]) -> dict[str, list[Row]]:
    """Tables by title, on held-out data, with two cells per model: before and after."""
    held_out = [each.test for each in assessments if each.test]
    sides = [side for test in held_out for side in (test.before, test.after)]
    referrals, sets = [side.referral for side in sides], [side.sets for side in sides if side.sets]
    targets = assessments[0].targets
    tables = {
        f"Referral by confidence, for {100 * targets.target_accuracy:g}% accuracy": [
            _row("Least confidence kept", number, [each.threshold for each in referrals]),
            _row("Proportion kept", percent, [each.kept for each in referrals]),
            Row("Their accuracy", [(percent(r.accuracy), span(r.interval)) for r in referrals]),
        ],
        f"Prediction sets, for about {100 * targets.coverage:g}% coverage": [
            _row("Coverage", percent, [each.coverage for each in sets]),
            _row("Classes in a set", number, [each.size for each in sets]),
            _row("Empty sets", percent, [each.empty for each in sets]),
        ],
    }
    figures = ["accuracy", "balanced_accuracy"]
    if targets.positive_class is not None:
        figures += ["sensitivity", "specificity"]
    for rule in RULES.values():
        if rule.details_key not in sides[-1].rules:
            continue
        title = f"Rule: {rule.title}"
        rows = [_rule_row(rule.details_key, figure, sides) for figure in figures]
        if rule.targets_sensitivity:
            title += f" of {100 * targets.target_sensitivity:g}%"
            thresholds = [side.sensitivity_threshold for side in sides]
            rows.insert(0, _row("Least probability", number, thresholds))
        in_use = rule.name == targets.rule
        tables[title + (" (in use)" if in_use else "")] = rows
    return tables


def _row(name: str, style: Style, values: Sequence[float | None]) -> Row:
    return Row(name, [(style(value), "") for value in values])


def _rule_row(rule: str, figure: str, sides: Sequence[DecisionScores]) -> Row:
    scores = [side.rules[rule] for side in sides]
    cells = [(percent(getattr(each, figure)), span(each.intervals.get(figure))) for each in scores]
    return Row(figure.replace("_", " ").capitalize(), cells)
