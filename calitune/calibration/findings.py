"""What validation cannot support, for either task. `single.py` and `multi.py` add their own."""

from collections.abc import Iterator

import numpy as np

from calitune.calibration import proportions
from calitune.calibration.stored import Calibration, Outcome
from calitune.calibration.thresholds import rows_for
from calitune.core.outputs import Outputs
from calitune.core.records import Finding
from calitune.core.task import UNKNOWN

SMALL = 200  # independent rows; below this, an accuracy near 85% is uncertain by over 5 points
CHANCE_Z = 3.0  # standard deviations by which a model must beat shuffled labels
AT_SITE = "recalibrates"  # a column that marks a new site's rows, as "fold" marks folds


def is_small(split: Outputs) -> bool:
    return proportions.independent_units(split.groups, len(split)) < SMALL


def size_in_words(split: Outputs) -> str:
    groups = proportions.independent_units(split.groups, len(split))
    return f"{len(split):,} rows" + ("" if split.groups is None else f" in {groups:,} groups")


def split_name(val: Outputs) -> str:
    if AT_SITE in val.rows:
        return "The site's sample"
    return "Cross-validation" if "fold" in val.rows else "Validation"


def how_to_get_more(val: Outputs) -> str:
    return "label more images" if {"fold", AT_SITE} & set(val.rows) else "add validation data"


def about_size(val: Outputs, in_pipeline: bool) -> Iterator[Finding]:
    if is_small(val):
        advice = ""
        if "fold" in val.rows:
            advice = " Every image that is not held out is in use already: label more."
        elif in_pipeline:
            # The bundle stores this, so it is worded alike for a project and for `fit`.
            advice = " To choose them from the training images too, set `data.folds` to 5."
        yield Finding(
            "small_validation",
            None,
            f"{split_name(val)} has only {size_in_words(val)}, so the temperature and the "
            f"thresholds are rough. {SMALL} independent rows or more would steady them.{advice}",
        )


def about_fit(
    outcome: Outcome, beats_chance: bool, val: Outputs, regime: str | None
) -> Iterator[Finding]:
    answers = np.count_nonzero(val.targets != UNKNOWN)
    rows = f"{len(val):,} {'labelled' if AT_SITE in val.rows else split_name(val).lower()} rows"
    if outcome == "no_mistakes":
        yield Finding(
            "temperature_unidentified",
            regime,
            f"The model makes no mistake on the {rows}, so they cannot say how sure it should be. "
            f"The temperature was set for a mean confidence of {answers + 1}/{answers + 2}, the "
            f"most that they support. To learn more, {how_to_get_more(val)}, with hard cases "
            "among them.",
        )
    if outcome == "no_signal" or not beats_chance:
        yield Finding(
            "no_better_than_chance",
            regime,
            f"As far as {rows} can tell, the model is no better than chance. "
            "No temperature mends that. Check that labels and classes line up.",
        )


def about_referral(calibration: Calibration, val: Outputs, regime: str | None) -> Iterator[Finding]:
    if calibration.thresholds.referral is not None:
        return
    target = calibration.decision.target_accuracy
    best_possible, _ = proportions.proportion_interval(np.ones(len(val), bool), val.groups)
    if best_possible < target:
        regime = None
        cause = (
            f"{split_name(val)} is too small to support {100 * target:g}% accuracy: it has "
            f"{size_in_words(val)}, and that takes {proportions.rows_without_a_mistake(target):,} "
            "independent rows without a mistake."
        )
    else:
        cause = (
            f"No confidence threshold is shown to give {100 * target:g}% accuracy: "
            f"{split_name(val).lower()} is too small for that, or the confident predictions are "
            "wrong too often."
        )
    advice = f"So everything is referred. Lower the target accuracy, or {how_to_get_more(val)}."
    yield Finding("referral_unsupported", regime, f"{cause} {advice}")


def sensitivity_assumed(what_there_is: str, target: float) -> Finding:
    return Finding(
        "sensitivity_assumed",
        None,
        f"{what_there_is}, and {100 * target:g}% sensitivity takes {rows_for(target):,} groups to "
        "show. The threshold assumes that their log odds are normally distributed. Check the "
        "sensitivity on held-out images.",
    )
