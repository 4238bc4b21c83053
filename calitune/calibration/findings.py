"""Findings about what validation can and cannot support."""

import math
from collections.abc import Iterator

import numpy as np

from calitune.calibration import proportions
from calitune.calibration.by_label import FEWEST_OF_EACH, can_be_fitted
from calitune.calibration.decisions import decide
from calitune.calibration.stored import Calibration, Outcome
from calitune.calibration.thresholds import (
    FEWEST_POSITIVE_GROUPS,
    label_sensitivities,
    own_set_thresholds,
    rows_for,
)
from calitune.core.errors import abridge
from calitune.core.outputs import Outputs
from calitune.core.records import Finding
from calitune.core.task import UNKNOWN, MultiLabel

SMALL = 200  # independent rows; below this, an accuracy near 85% is uncertain by over 5 points
CHANCE_Z = 3.0


def cautions(calibration: Calibration, val: Outputs, regime: str | None) -> list[Finding]:
    """`regime` is None for a model from outside the pipeline."""
    probabilities = decide(calibration, val.task, val.logits).probabilities
    size = _about_size(val, in_pipeline=regime is not None)
    if isinstance(val.task, MultiLabel):
        informed = _labels_beat_chance(probabilities, val.targets)
        return [
            *size,
            *_about_rare_labels(val),
            *_about_fit(calibration.outcome, informed, val, regime),
            *_about_referral(calibration, val, regime),
            *_about_label_sensitivities(calibration, val),
        ]
    return [
        *size,
        *_about_absent_classes(val),
        *_about_fit(calibration.outcome, _beats_chance(probabilities, val.targets), val, regime),
        *_about_referral(calibration, val, regime),
        *_about_sets(calibration, probabilities, val),
        *_about_sensitivity(calibration, val),
    ]


def is_small(split: Outputs) -> bool:
    return proportions.independent_units(split.groups, len(split)) < SMALL


def size_in_words(split: Outputs) -> str:
    groups = proportions.independent_units(split.groups, len(split))
    return f"{len(split):,} rows" + ("" if split.groups is None else f" in {groups:,} groups")


def _name(val: Outputs) -> str:
    return "Cross-validation" if "fold" in val.rows else "Validation"


def _more(val: Outputs) -> str:
    return "label more images" if "fold" in val.rows else "add validation data"


def _about_size(val: Outputs, in_pipeline: bool) -> Iterator[Finding]:
    if is_small(val):
        advice = ""
        if "fold" in val.rows:
            advice = " Every image that is not held out is in use already: label more."
        elif in_pipeline:
            advice = " To choose them from the training images too, run with `-S data.folds=5`."
        yield Finding(
            "small_validation",
            None,
            f"{_name(val)} has only {size_in_words(val)}, so the temperature and the thresholds "
            f"are rough. {SMALL} independent rows or more would steady them.{advice}",
        )


def _about_absent_classes(val: Outputs) -> Iterator[Finding]:
    absent = np.delete(val.classes, np.unique(val.targets)).tolist()
    if absent:
        yield Finding(
            "class_absent",
            None,
            f"{_name(val)} has no example of {abridge(map(repr, absent))}, so the temperature and "
            "the thresholds were chosen without seeing any.",
        )


def _about_rare_labels(val: Outputs) -> Iterator[Finding]:
    positives, known = (val.targets == 1).sum(axis=0), (val.targets != UNKNOWN).sum(axis=0)
    rare = [
        f"{val.classes[label]!r} (on {positives[label]:,} of {known[label]:,})"
        for label in np.flatnonzero(~can_be_fitted(val.targets))
    ]
    if rare:
        yield Finding(
            "label_too_rare",
            None,
            f"{_name(val)} has too few images to fit {abridge(rare)}: that takes {FEWEST_OF_EACH} "
            f"with a label and {FEWEST_OF_EACH} without. Such a label keeps the shared temperature "
            "and is given from a probability of 0.5, whatever the rule.",
        )


def _about_fit(
    outcome: Outcome, beats_chance: bool, val: Outputs, regime: str | None
) -> Iterator[Finding]:
    answers = np.count_nonzero(val.targets != UNKNOWN)
    rows = f"{len(val):,} {_name(val).lower()} rows"
    if outcome == "no_mistakes":
        yield Finding(
            "temperature_unidentified",
            regime,
            f"The model makes no mistake on the {rows}, so they cannot say how sure it should be. "
            f"The temperature was set for a mean confidence of {answers + 1}/{answers + 2}, the "
            f"most that they support. To learn more, {_more(val)}, with hard cases among them.",
        )
    if outcome == "no_signal" or not beats_chance:
        yield Finding(
            "no_better_than_chance",
            regime,
            f"As far as {rows} can tell, the model is no better than chance. "
            "No temperature mends that. Check that labels and classes line up.",
        )


def _beats_chance(probabilities: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the true classes get clearly more probability than shuffled labels would."""
    rows, classes = probabilities.shape
    frequencies = np.bincount(labels, minlength=classes) / rows
    # Centred both ways, so that leaning towards the common class earns nothing.
    centred = probabilities - probabilities.mean(axis=0)
    centred -= (centred @ frequencies)[:, None]
    deviation = math.sqrt((centred**2 @ frequencies).sum())
    return bool(centred[np.arange(rows), labels].sum() > CHANCE_Z * deviation + 1e-12)


def _labels_beat_chance(probabilities: np.ndarray, targets: np.ndarray) -> bool:
    """Whether images with a label get clearly more of its probability than shuffled ones would."""
    known = targets != UNKNOWN
    rows = np.maximum(known.sum(axis=0), 1)
    sides = (probabilities, targets == 1)
    predicted, actual = (known * (side - side.sum(axis=0, where=known) / rows) for side in sides)
    agreement = (predicted * actual).sum(axis=1)  # by row, since a row's labels go together
    return bool(agreement.sum() > CHANCE_Z * np.linalg.norm(agreement) + 1e-12)


def _about_referral(
    calibration: Calibration, val: Outputs, regime: str | None
) -> Iterator[Finding]:
    if calibration.thresholds.referral is not None:
        return
    if calibration.positive is not None and not calibration.rule.is_supported(
        calibration.thresholds
    ):
        return  # that finding has the cause
    target = calibration.decision.target_accuracy
    best_possible, _ = proportions.share_interval(np.ones(len(val), bool), val.groups)
    if best_possible < target:
        regime = None
        cause = (
            f"{_name(val)} is too small to support {100 * target:g}% accuracy: it has "
            f"{size_in_words(val)}, and that takes {proportions.rows_without_a_mistake(target):,} "
            "independent rows without a mistake."
        )
    else:
        cause = (
            f"No confidence threshold is shown to give {100 * target:g}% accuracy: "
            f"{_name(val).lower()} is too small for that, or the confident predictions are wrong "
            "too often."
        )
    advice = f"So everything is referred. Lower the target accuracy, or {_more(val)}."
    yield Finding("referral_unsupported", regime, f"{cause} {advice}")


def _about_sets(
    calibration: Calibration, probabilities: np.ndarray, val: Outputs
) -> Iterator[Finding]:
    coverage = calibration.decision.coverage
    too_small = f"{_name(val)} is too small for {100 * coverage:g}% coverage"
    by_class = calibration.thresholds.conformal_by_class
    if by_class is None:
        message = (
            f"{too_small}, which takes {rows_for(coverage):,} rows that are independent, so "
            "every prediction set holds every class."
        )
        yield Finding("coverage_unsupported", None, message)
        return
    own = own_set_thresholds(probabilities[np.arange(len(val)), val.targets], val, coverage)
    rare = [label for label, threshold in enumerate(own) if threshold is None]
    if rare:
        result = "The coverage holds for those classes together, not for each."
        if by_class[rare[0]] == 0:
            result = "Every prediction set holds what is named here."
        message = (
            f"{too_small} of {abridge(repr(val.classes[label]) for label in rare)}: that takes "
            f"{rows_for(coverage):,} independent rows of a class. {result}"
        )
        yield Finding("coverage_unsupported", None, message)


def _about_label_sensitivities(calibration: Calibration, val: Outputs) -> Iterator[Finding]:
    if not calibration.rule.targets_sensitivity:
        return
    target = calibration.decision.target_sensitivity
    lacking = np.isnan(label_sensitivities(calibration, val))
    named = np.flatnonzero(lacking & can_be_fitted(val.targets))
    if names := abridge(repr(val.classes[label]) for label in named):
        yield Finding(
            "sensitivity_unsupported",
            None,
            f"{_name(val)} is too small for {100 * target:g}% sensitivity to {names}: that takes "
            f"{rows_for(target):,} images with the label. Such a label follows the balanced rule. "
            f"Lower the target sensitivity, or {_more(val)}.",
        )
    units = [
        proportions.independent_units(proportions.among(val.groups, rows), rows.sum())
        for rows in val.targets.T == 1
    ]
    named = np.flatnonzero(~lacking & (np.array(units) < rows_for(target)))
    if names := abridge(repr(val.classes[label]) for label in named):
        yield _assumed(f"{_name(val)} has few groups with {names}", target)


def _assumed(what_there_is: str, target: float) -> Finding:
    return Finding(
        "sensitivity_assumed",
        None,
        f"{what_there_is}, and {100 * target:g}% sensitivity takes {rows_for(target):,} groups to "
        "show. The threshold assumes that their log odds are normally distributed. Check the "
        "sensitivity on held-out images.",
    )


def _about_sensitivity(calibration: Calibration, val: Outputs) -> Iterator[Finding]:
    if calibration.positive is None:
        return
    name = val.classes[calibration.positive]
    positives = val.take(np.flatnonzero(val.targets == calibration.positive))
    target = calibration.decision.target_sensitivity
    needed = rows_for(target)
    if calibration.thresholds.sensitivity is None:
        in_groups = "" if val.groups is None else f" in {FEWEST_POSITIVE_GROUPS} groups or more"
        message = (
            f"{_name(val)} is too small for {100 * target:g}% sensitivity: it has "
            f"{size_in_words(positives)} of {name!r}, and that takes {needed:,}{in_groups}. "
            "No threshold was set."
        )
        if calibration.rule.targets_sensitivity:
            message += (
                f" So the rule labels every image {name!r}, and every image is referred. Lower "
                f"the target sensitivity, choose another rule, or {_more(val)}."
            )
        yield Finding("sensitivity_unsupported", None, message)
    elif proportions.independent_units(positives.groups, len(positives)) < needed:
        yield _assumed(f"{_name(val)} has {size_in_words(positives)} of {name!r}", target)
