"""Figures as plain words and tables of text, the same in the terminal and in the report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from calitune.calibration.assessment import Assessment
from calitune.reporting.results import Details

NAMES = {"probe": "probe", "finetune": "fine-tune"}
MISSING = "–"
SIDES = ("before", "after")
RULES = {
    "most_probable": "Most probable (the default)",
    "balanced": "Balanced",
    "target_sensitivity": "Target sensitivity",
}

Style = Callable[[float | None], str]


def percent(share: float | None) -> str:
    return MISSING if share is None else f"{100 * share:.1f}%"


def number(value: float | None) -> str:
    return MISSING if value is None else f"{value:.3f}"


def span(interval: Sequence[float | None] | None, style: Style) -> str:
    if interval is None:
        return ""
    low, high = interval
    return f"{style(low)} or more" if high is None else f"{style(low)} to {style(high)}"


@dataclass(frozen=True)
class Verdict:
    verdict: str
    answer: str
    evidence: str


def finetune_verdict(details: Details) -> Verdict:
    comparison = details["finetune_verdict"]
    probe, finetune = details["regimes"]["probe"], details["regimes"]["finetune"]
    answer = {
        "better": "Fine-tuning beat the probe.",
        "worse": "The fine-tune is below the probe.",
        "cannot tell": "Cannot tell whether fine-tuning beat the probe.",
    }[comparison["verdict"]]
    low, high = (100 * end for end in comparison["interval"])
    evidence = (
        f"Held-out accuracy went from {percent(probe['test']['accuracy'])} to "
        f"{percent(finetune['test']['accuracy'])}: {100 * comparison['difference']:+.1f} points "
        f"(95% interval {low:+.1f} to {high:+.1f})."
    )
    if comparison["difference"] < 0 and comparison["verdict"] != "worse":
        evidence += " The fine-tune is below the probe there, but within noise."
    if finetune["val"]["accuracy"] < probe["val"]["accuracy"]:
        evidence += (
            f" On validation the fine-tune is below the probe: "
            f"{percent(finetune['val']['accuracy'])} against {percent(probe['val']['accuracy'])}."
        )
    return Verdict(comparison["verdict"], answer, evidence)


def calibration_verdict(assessment: Assessment, model: str) -> Verdict:
    test = assessment["test"]
    comparison = test["calibration_verdict"]
    answer = {
        "better": f"Calibration helped the {model}.",
        "worse": f"Calibration hurt the {model}.",
        "cannot tell": f"Cannot tell whether calibration helped the {model}.",
    }[comparison["verdict"]]
    low, high = comparison["interval"]
    evidence = (
        f"Held-out NLL went from {test['nll_before']:.4f} to {test['nll_after']:.4f}: "
        f"{comparison['difference']:+.4f} (95% interval {low:+.4f} to {high:+.4f})."
    )
    return Verdict(comparison["verdict"], answer, evidence)


def verdicts(details: Details) -> list[Verdict]:
    regimes = details["regimes"]
    return [
        finetune_verdict(details),
        *(calibration_verdict(regimes[regime], NAMES[regime]) for regime in ("finetune", "probe")),
    ]


@dataclass(frozen=True)
class Row:
    """A table's row: a (value, 95% interval) a column, where the interval may be empty."""

    name: str
    cells: list[tuple[str, str]]


SCORES: dict[str, tuple[str, Style]] = {
    "accuracy": ("Accuracy", percent),
    "balanced_accuracy": ("Balanced accuracy", percent),
    "macro_f1": ("Macro F1", number),
    "nll": ("NLL", number),
    "brier": ("Brier score", number),
    "ece": ("ECE", number),
    "ece_floor": ("ECE of a perfect model", number),
    "ece_equal_mass": ("ECE, equal-mass bins", number),
    "auroc": ("AUROC", number),
}


def score_rows(splits: Sequence[dict[str, Any]], names: Sequence[str] = tuple(SCORES)) -> list[Row]:
    """Two columns a split, before and after calibration; one where calibration changes nothing."""
    rows = []
    for name in names:
        title, style = SCORES[name]
        keys = [name] if name in splits[0] else [f"{name}_{side}" for side in SIDES]
        cells = [
            (style(split[key]), span(split["intervals"].get(key), style))
            for split in splits
            for key in keys
        ]
        rows.append(Row(title, cells))
    return rows


def temperature_row(assessments: Sequence[Assessment]) -> Row:
    cells = [
        (number(a["temperature"]), span(a["temperature_interval"], number)) for a in assessments
    ]
    return Row("Temperature", cells)


def decision_rows(assessments: Sequence[Assessment]) -> dict[str, list[Row]]:
    """Tables by title, on held-out data, with two columns a model: before and after."""
    sides = [assessment["test"][side] for assessment in assessments for side in SIDES]
    targets = assessments[0]["targets"]

    def row(name: str, style: Style, *path: str) -> Row:
        return Row(name, [(style(_follow(side, path)), "") for side in sides])

    referral = [side["referral"] for side in sides]
    kept_accuracy = [(percent(r["accuracy"]), span(r["interval"], percent)) for r in referral]
    tables = {
        f"Referral, for {100 * targets['target_accuracy']:g}% accuracy": [
            row("Least confidence kept", number, "referral", "threshold"),
            row("Share kept", percent, "referral", "kept"),
            Row("Their accuracy", kept_accuracy),
        ],
        f"Prediction sets, for about {100 * targets['coverage']:g}% coverage": [
            row("Coverage", percent, "sets", "coverage"),
            row("Classes in a set", number, "sets", "size"),
            row("Empty sets", percent, "sets", "empty"),
        ],
    }
    for rule, figures in sides[-1]["rules"].items():
        title = f"Rule: {RULES[rule].lower()}"
        rows = [row(n.replace("_", " ").capitalize(), percent, "rules", rule, n) for n in figures]
        if rule == "target_sensitivity":
            title += f" of {100 * targets[rule]:g}%"
            rows.insert(0, row("Least probability", number, "sensitivity_threshold"))
        tables[title] = rows
    return tables


def _follow(values: Any, path: Sequence[str]) -> Any:
    for key in path:
        values = values[key]
    return values


def finding_title(finding: dict[str, Any]) -> str:
    regime = finding["regime"]
    return finding["code"] + (f" ({NAMES[regime]})" if regime else "")
