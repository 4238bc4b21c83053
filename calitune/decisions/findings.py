"""Checks of a fitted calibration: which of its targets its rows are too few to support."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from calitune import proportions
from calitune.calibration.platt import FEWEST_OF_EACH, can_be_fitted
from calitune.core.facts import Facts
from calitune.core.outputs import Outputs
from calitune.core.task import UNKNOWN
from calitune.decisions import facts, multi, single
from calitune.decisions.decide import decide
from calitune.decisions.facts import SMALL, Sample
from calitune.decisions.stored import Calibration
from calitune.decisions.thresholds import FEWEST_POSITIVE_GROUPS, rows_for

CHANCE_Z = 3.0  # standard deviations by which a model must beat shuffled labels
AT_SITE = "recalibrates"  # a column that marks a new site's rows, as "fold" marks folds


def sample_of(split: Outputs, held_out: bool = False) -> Sample:
    source = "cross-validation" if "fold" in split.rows else "validation"
    return Sample.model_validate(
        {
            "source": "held out" if held_out else "site" if AT_SITE in split.rows else source,
            "rows": len(split),
            "groups": None if split.groups is None else len(np.unique(split.groups)),
        }
    )


def find_problems(calibration: Calibration, val: Outputs, regime: str | None) -> Iterator[Facts]:
    """The findings about a calibration. `regime` is None for a model from outside a pipeline."""
    sample = sample_of(val)
    probabilities = decide(calibration, val.task, val.logits).probabilities
    if sample.units < SMALL:
        yield facts.SmallValidation(sample=sample, in_pipeline=regime is not None)
    if val.task.exclusive:
        yield from _absent_classes(val)
        yield from _about_fit(calibration, _beats_chance(probabilities, val.targets), val, regime)
        if calibration.rule.is_supported(calibration.fitted):  # else another finding has the cause
            yield from _about_referral(calibration, val, regime)
        yield from _about_sets(calibration, probabilities, val)
        yield from _about_sensitivity(calibration, val)
    else:
        yield from _rare_labels(val)
        beats_chance = _labels_beat_chance(probabilities, val.targets)
        yield from _about_fit(calibration, beats_chance, val, regime)
        yield from _about_referral(calibration, val, regime)
        yield from _about_label_sensitivities(calibration, val)


def _absent_classes(val: Outputs) -> Iterator[Facts]:
    if absent := np.delete(val.classes, np.unique(val.targets)).tolist():
        yield facts.ClassAbsent(sample=sample_of(val), classes=absent)


def _rare_labels(val: Outputs) -> Iterator[Facts]:
    positives, known = (val.targets == 1).sum(axis=0), (val.targets != UNKNOWN).sum(axis=0)
    rare = np.flatnonzero(~can_be_fitted(val.targets))
    if counts := {val.classes[label]: (positives[label], known[label]) for label in rare}:
        yield facts.LabelTooRare(sample=sample_of(val), counts=counts, needed=FEWEST_OF_EACH)


def _about_fit(
    calibration: Calibration, beats_chance: bool, val: Outputs, regime: str | None
) -> Iterator[Facts]:
    if calibration.outcome == "no_mistakes":
        answers = int((val.targets != UNKNOWN).sum())
        yield facts.TemperatureUnidentified(regime=regime, sample=sample_of(val), answers=answers)
    if calibration.outcome == "no_signal" or not beats_chance:
        yield facts.NoBetterThanChance(regime=regime, sample=sample_of(val))


def _beats_chance(probabilities: np.ndarray, labels: np.ndarray) -> bool:
    """A z-test that the true classes get more probability than shuffled labels would."""
    rows, classes = probabilities.shape
    frequencies = np.bincount(labels, minlength=classes) / rows
    # Centred both ways, so that leaning towards the common class earns nothing.
    centred = probabilities - probabilities.mean(axis=0)
    centred -= (centred @ frequencies)[:, None]
    deviation = math.sqrt((centred**2 @ frequencies).sum())
    return bool(centred[np.arange(rows), labels].sum() > CHANCE_Z * deviation + 1e-12)


def _labels_beat_chance(probabilities: np.ndarray, targets: np.ndarray) -> bool:
    """A z-test that multi-label probabilities covary with the labels."""
    known = targets != UNKNOWN
    rows = np.maximum(known.sum(axis=0), 1)
    sides = (probabilities, targets == 1)
    predicted, actual = (known * (side - side.sum(axis=0, where=known) / rows) for side in sides)
    agreement = (predicted * actual).sum(axis=1)  # by row: a row's labels are correlated
    return bool(agreement.sum() > CHANCE_Z * np.linalg.norm(agreement) + 1e-12)


def _about_referral(calibration: Calibration, val: Outputs, regime: str | None) -> Iterator[Facts]:
    if calibration.thresholds.referral is not None:
        return
    target = calibration.decision.target_accuracy
    best_possible, _ = proportions.proportion_interval(np.ones(len(val), bool), val.groups)
    is_too_small = best_possible < target  # for any model
    yield facts.ReferralUnsupported(
        regime=None if is_too_small else regime,
        sample=sample_of(val),
        target=target,
        needed=proportions.rows_without_a_mistake(target) if is_too_small else None,
    )


def _about_sets(
    calibration: Calibration, probabilities: np.ndarray, val: Outputs
) -> Iterator[Facts]:
    coverage, by_class = calibration.decision.coverage, calibration.thresholds.conformal_by_class
    true_probability = probabilities[np.arange(len(val)), val.targets]
    own = single.class_set_thresholds(true_probability, val, coverage) if by_class else []
    rare = [label for label, threshold in enumerate(own) if threshold is None]
    if rare or by_class is None:
        yield facts.CoverageUnsupported(
            sample=sample_of(val),
            target=coverage,
            needed=rows_for(coverage),
            classes=[val.classes[label] for label in rare],
            always_in_set=by_class is None or not any(by_class[label] for label in rare),
        )


def _about_sensitivity(calibration: Calibration, val: Outputs) -> Iterator[Facts]:
    if calibration.positive is None:
        return
    target = calibration.decision.target_sensitivity
    positives = sample_of(val.take(np.flatnonzero(val.targets == calibration.positive)))
    shared: Any = {"sample": sample_of(val), "target": target, "needed": rows_for(target)}
    shared |= {"classes": [val.classes[calibration.positive]], "positives": positives}
    if single.positive_threshold(calibration, val) is None:
        fallback: Any = "all positive" if calibration.rule.targets_sensitivity else "no threshold"
        if calibration.thresholds.sensitivity is not None:
            fallback = "old threshold"
        groups = None if val.groups is None else FEWEST_POSITIVE_GROUPS
        yield facts.SensitivityUnsupported(**shared, groups_needed=groups, fallback=fallback)
    elif positives.units < rows_for(target):
        yield facts.SensitivityAssumed(**shared)


def _about_label_sensitivities(calibration: Calibration, val: Outputs) -> Iterator[Facts]:
    if not calibration.rule.targets_sensitivity:
        return
    target, classes = calibration.decision.target_sensitivity, np.array(val.classes)
    shared: Any = {"sample": sample_of(val), "target": target, "needed": rows_for(target)}
    lacking = np.isnan(multi.label_sensitivities(calibration, val))
    if names := classes[lacking & can_be_fitted(val.targets)].tolist():
        fallback: Any = "old threshold" if AT_SITE in val.rows else "balanced rule"
        yield facts.SensitivityUnsupported(
            **shared, classes=names, positives=None, groups_needed=None, fallback=fallback
        )
    units = [
        proportions.independent_units(proportions.among(val.groups, rows), rows.sum())
        for rows in val.targets.T == 1
    ]
    if names := classes[~lacking & (np.array(units) < rows_for(target))].tolist():
        yield facts.SensitivityAssumed(**shared, classes=names, positives=None)
