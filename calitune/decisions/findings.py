"""Checks of a fitted calibration: which of its targets its rows are too few to support."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from calitune import proportions
from calitune.calibration.platt import FEWEST_OF_EACH, can_be_fitted
from calitune.core.facts import Facts
from calitune.core.outputs import Outputs
from calitune.core.task import UNKNOWN
from calitune.decisions import facts, single
from calitune.decisions.decide import decide
from calitune.decisions.facts import SMALL, Sample
from calitune.decisions.policy import sensitivities
from calitune.decisions.stored import Calibration
from calitune.decisions.thresholds import rows_for
from calitune.proportions import among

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
    else:
        yield from _rare_labels(val)
        beats_chance = _labels_beat_chance(probabilities, val.targets)
        yield from _about_fit(calibration, beats_chance, val, regime)
        yield from _about_referral(calibration, val, regime)
    yield from _about_sensitivity(calibration, val)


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
    thresholds, decision, sample = calibration.thresholds, calibration.decision, sample_of(val)
    if thresholds.referral is None:
        yield facts.ReferralUnsupported(
            regime=regime, sample=sample, target=decision.target_accuracy
        )
    elif not thresholds.is_loosened and (
        thresholds.is_accuracy_estimated or thresholds.estimated_classes
    ):
        units = _units_by_class(val, thresholds.estimated_classes)
        needs = [
            rows_for(1 - decision.miss_bounds(val.classes)[k]) for k in thresholds.estimated_classes
        ]
        yield facts.TargetsEstimated(
            regime=regime,
            sample=sample,
            target=decision.target_accuracy,
            more=_more_to_show(sample, decision.target_accuracy) * thresholds.is_accuracy_estimated,
            # Groups of unequal sizes can count for less than their number.
            more_by_class={
                n: max(need - has, 1) for (n, has), need in zip(units.items(), needs, strict=True)
            },
        )


def _more_to_show(sample: Sample, target: float) -> int:
    """The further groups or rows with which half the allowed mistakes would show the target."""
    # Wilson's interval ends at the target where the rows number z² t (1 - t) / (p - t)².
    return max(4 * proportions.rows_without_a_mistake(target) - sample.units, sample.units // 2)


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
    """The classes with too few rows to show the target sensitivity, where a rule may aim at it."""
    aimed_at = np.arange(len(val.classes)) == calibration.positive
    if not val.task.exclusive:
        aimed_at = can_be_fitted(val.targets) & calibration.rule.targets_sensitivity
    thresholds, is_estimated = sensitivities(calibration, val) if aimed_at.any() else (0, False)
    if (lacking := aimed_at & (is_estimated | np.isnan(thresholds))).any():
        target = calibration.decision.target_sensitivity
        yield facts.SensitivityUnsupported(
            sample=sample_of(val),
            target=target,
            needed=rows_for(target),
            classes=_units_by_class(val, np.flatnonzero(lacking).tolist()),
        )


def _units_by_class(val: Outputs, labels: Sequence[int]) -> dict[str, int]:
    """The groups, or else the rows, that have each of these classes."""
    members, groups = val.task.one_hot(val.targets) == 1, val.groups
    return {
        val.classes[k]: proportions.independent_units(
            among(groups, members[:, k]), members[:, k].sum()
        )
        for k in labels
    }
