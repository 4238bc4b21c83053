"""Findings about what the data can and cannot support."""

import math
from collections.abc import Iterator

import numpy as np

from calitune.calibration.decisions import Thresholds
from calitune.calibration.intervals import Z, accuracy_interval, independent_units
from calitune.calibration.scores import Predictions
from calitune.calibration.temperature import TemperatureFit
from calitune.core.logits import Logits
from calitune.params.decision import DecisionParams
from calitune.records.findings import Finding

SMALL = 200  # independent rows; below this, an accuracy near 85% is uncertain by over 5 points
CHANCE_Z = 3.0
NAMES_SHOWN = 10


def size_in_words(split: Logits) -> str:
    rows = len(split.labels)
    groups = independent_units(rows, split.groups)
    return f"{rows:,} rows" + ("" if split.groups is None else f" in {groups:,} groups")


def about_data(val: Logits) -> Iterator[Finding]:
    if independent_units(len(val.labels), val.groups) < SMALL:
        yield Finding(
            "small_validation",
            None,
            f"Validation has only {size_in_words(val)}, so the temperature and the thresholds "
            f"are rough. {SMALL} independent rows or more would steady them.",
        )
    absent = np.delete(val.classes, np.unique(val.labels)).tolist()
    if absent:
        more = f" and {len(absent) - NAMES_SHOWN} more" if len(absent) > NAMES_SHOWN else ""
        yield Finding(
            "class_absent",
            None,
            f"Validation has no example of {', '.join(map(repr, absent[:NAMES_SHOWN]))}{more}, "
            "so the temperature and the thresholds were chosen without seeing any.",
        )


def about_held_out(test: Logits) -> Iterator[Finding]:
    if independent_units(len(test.labels), test.groups) < SMALL:
        yield Finding(
            "small_held_out",
            None,
            f"The held-out set has only {size_in_words(test)}, so only large differences can "
            "show, and the intervals themselves are rough.",
        )


def about_fit(fit: TemperatureFit, val: Predictions, regime: str | None) -> Iterator[Finding]:
    rows = len(val.labels)
    if fit.outcome == "no_mistakes":
        yield Finding(
            "temperature_unidentified",
            regime,
            f"The model makes no mistake on the {rows:,} validation rows, so they cannot say how "
            f"sure it should be. The temperature was set for a mean confidence of {rows + 1}/"
            f"{rows + 2}, the most that they support. Add harder or more validation data.",
        )
    if fit.outcome == "no_signal" or not _beats_chance(val):
        yield Finding(
            "no_better_than_chance",
            regime,
            f"As far as {rows:,} validation rows can tell, the model is no better than chance. "
            "No temperature mends that. Check that labels and classes line up.",
        )


def _beats_chance(val: Predictions) -> bool:
    """Whether the true classes get clearly more probability than shuffled labels would."""
    rows, classes = val.probabilities.shape
    frequencies = np.bincount(val.labels, minlength=classes) / rows
    # Centred both ways, so that leaning towards the common class earns nothing.
    centred = val.probabilities - val.probabilities.mean(axis=0)
    centred -= (centred @ frequencies)[:, None]
    deviation = math.sqrt((centred**2 @ frequencies).sum())
    return bool(centred[np.arange(rows), val.labels].sum() > CHANCE_Z * deviation + 1e-12)


def about_thresholds(
    chosen: Thresholds,
    val: Logits,
    targets: DecisionParams,
    positive: int | None,
    regime: str | None,
) -> Iterator[Finding]:
    if chosen.referral is None:
        yield _referral_unsupported(val, targets.target_accuracy, regime)
    if chosen.conformal is None:
        yield Finding(
            "coverage_unsupported",
            None,
            f"Validation is too small for {100 * targets.coverage:g}% coverage, which takes "
            f"{_rows_for(targets.coverage):,} rows, so every prediction set holds every class.",
        )
    if positive is not None and chosen.sensitivity is None:
        yield Finding(
            "sensitivity_unsupported",
            None,
            f"Validation is too small for {100 * targets.target_sensitivity:g}% sensitivity: it "
            f"has {(val.labels == positive).sum():,} rows of {str(val.classes[positive])!r}, and "
            f"that takes {_rows_for(targets.target_sensitivity):,}. No threshold was set.",
        )


def _referral_unsupported(val: Logits, target: float, regime: str | None) -> Finding:
    best_possible, _ = accuracy_interval(np.ones(len(val.labels), bool), val.groups)
    if best_possible < target:
        regime = None
        cause = (
            f"Validation is too small to support {100 * target:g}% accuracy: it has "
            f"{size_in_words(val)}, and that takes {math.ceil(Z**2 * target / (1 - target)):,} "
            "independent rows without a mistake."
        )
    else:
        cause = (
            f"No confidence threshold is shown to give {100 * target:g}% accuracy: validation "
            "is too small for that, or the confident predictions are wrong too often."
        )
    advice = "So everything is referred. Lower the target accuracy, or add validation data."
    return Finding("referral_unsupported", regime, f"{cause} {advice}")


def _rows_for(share: float) -> int:
    return math.ceil(share / (1 - share) - 1e-9)
