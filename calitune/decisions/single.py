"""Single-label calibration: softmax(logits / temperature + offsets)."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from scipy.special import logit, logsumexp

from calitune.calibration import prior_shift
from calitune.calibration.offsets import fit_offsets, fit_temperature_given
from calitune.calibration.temperature import TemperatureFit, fit_temperature
from calitune.core.errors import CalituneError, abridge
from calitune.core.outputs import Outputs
from calitune.decisions.facts import ThresholdsUnchecked
from calitune.decisions.params import DecisionParams
from calitune.decisions.policy import moved_policy, sensitivities, with_referral
from calitune.decisions.stored import NO_THRESHOLDS, Calibration, Thresholds
from calitune.decisions.thresholds import conformal_threshold
from calitune.proportions import among

ROUNDING = 0.01  # stated prevalences may miss a sum of 1 by this much, as 0.33 three times does


def fit_probabilities(val: Outputs, decision: DecisionParams) -> Calibration:
    fit = fit_temperature(val.logits, val.targets)
    counts = np.bincount(val.targets, minlength=len(val.classes))
    expected = counts.astype(float)
    if not counts.all():
        # Estimate an absent class's count as the probability that it gets on the others' rows,
        # divided by their error rate. This assumes that it is confused as often as they are.
        probabilities = val.task.probabilities(val.logits, fit.temperature)
        error_rate = 1 - probabilities[np.arange(len(val)), val.targets].mean()
        rows = probabilities.sum(axis=0) / max(error_rate, 1e-9)
        expected = np.where(counts > 0, counts, rows.clip(1, counts.max()))
    return _draft(val, decision, fit, np.zeros(len(counts)), expected / expected.sum())


def refit_probabilities(
    old: Calibration, site: Outputs, decision: DecisionParams
) -> list[Calibration]:
    """Two drafts: a new temperature alone, and a new temperature with new class offsets."""
    kept, before = np.array(old.offsets or np.zeros(len(site.classes))), np.array(old.frequencies)
    without_offsets = _draft(
        site, decision, fit_temperature_given(kept, site, old.temperature), kept, before
    )

    counts = np.bincount(site.targets, minlength=len(site.classes))
    prevalences = np.maximum(counts, 0.5) / len(site)
    by_bayes = kept + np.log(prevalences / before)
    fit, offsets = fit_offsets(site, by_bayes)
    # An absent class has no count, so its prevalence is read from its fitted offset.
    beyond = offsets - by_bayes
    prevalences *= np.where(counts > 0, 1, np.exp(beyond - np.average(beyond, weights=counts)))
    with_offsets = _draft(site, decision, fit, offsets, prevalences / prevalences.sum())
    return [_with_old_thresholds(old, draft) for draft in (without_offsets, with_offsets)]


def _draft(
    val: Outputs,
    decision: DecisionParams,
    fit: TemperatureFit,
    offsets: np.ndarray,
    expected: np.ndarray,
) -> Calibration:
    decision.check_classes(val.classes)
    counts = np.bincount(val.targets, minlength=len(val.classes))
    calibrated = val.logits.astype(np.float64) / fit.temperature + offsets
    return Calibration(
        temperature=fit.temperature,
        offsets=offsets.tolist() if offsets.any() else None,
        outcome=fit.outcome,
        val_nll=0.0,
        decision=decision,
        thresholds=NO_THRESHOLDS,
        uncalibrated_thresholds=NO_THRESHOLDS,
        frequencies=prior_shift.implied_prevalences(calibrated, val, expected).tolist(),
        positive=_positive_class(val.classes, counts, decision.positive_class),
        findings=[],
    )


def _with_old_thresholds(old: Calibration, new: Calibration) -> Calibration:
    """`new` with the per-class thresholds of `old`, shifted as each class's log odds were."""
    was, is_now = (np.broadcast_to(c.offsets or 0.0, len(old.frequencies)) for c in (old, new))
    by_class = sensitivity = None
    of_each = is_now - was - logsumexp(is_now - was, b=_prevalences_of(old))
    if least := old.thresholds.conformal_by_class or old.thresholds.conformal:
        by_class = prior_shift.moved_thresholds(least, of_each).tolist()
    if old.thresholds.sensitivity is not None and new.positive == old.positive is not None:
        scale = old.temperature / new.temperature
        steps = is_now - scale * was
        step = steps[old.positive] - steps[1 - old.positive]
        sensitivity = float(prior_shift.moved_thresholds(old.thresholds.sensitivity, step, scale))
    ruled_out = moved_policy(old.thresholds, of_each).ruled_out
    carried = NO_THRESHOLDS.replace(
        conformal_by_class=by_class, sensitivity=sensitivity, ruled_out=ruled_out
    )
    return new.replace(thresholds=carried)


def _positive_class(
    classes: Sequence[str], counts: np.ndarray, name: str | None
) -> Literal[0, 1] | None:
    if len(classes) != 2:
        return None
    if name is None:  # the rarer one
        return 1 if counts[1] <= counts[0] else 0
    return 1 if name == classes[1] else 0


def choose_thresholds(calibration: Calibration, val: Outputs) -> Thresholds:
    """Thresholds for the calibration's temperature, offsets, rule and targets."""
    probabilities = val.task.probabilities(calibration.applied(val.logits))
    of_truth = probabilities[np.arange(len(val)), val.targets]
    overall = conformal_threshold(of_truth, val.groups, calibration.decision.coverage)
    sensitivity = calibration.thresholds.sensitivity
    if (positive := calibration.positive) is not None:
        found, is_estimated = sensitivities(calibration, val)
        # What few rows suggest does not replace what many have shown.
        if not np.isnan(found[positive]) and not (is_estimated[positive] and sensitivity):
            sensitivity = float(found[positive])
    thresholds = NO_THRESHOLDS.replace(
        conformal=overall,
        conformal_by_class=None if overall is None else _by_class(of_truth, val, calibration),
        sensitivity=sensitivity,
    )
    is_supported = calibration.rule.is_supported(calibration.replace(thresholds=thresholds).fitted)
    return with_referral(calibration, val, thresholds) if is_supported else thresholds


def class_set_thresholds(of_truth: np.ndarray, val: Outputs, coverage: float) -> list[float | None]:
    """Class-conditional conformal thresholds, from each row's probability of its true class."""
    groups = val.groups
    members = (val.targets == label for label in range(len(val.classes)))
    return [conformal_threshold(of_truth[rows], among(groups, rows), coverage) for rows in members]


def _by_class(of_truth: np.ndarray, val: Outputs, calibration: Calibration) -> list[float]:
    """Per-class set thresholds. A rare class keeps its old one, else shares a pooled one, or 0."""
    coverage = calibration.decision.coverage
    own = class_set_thresholds(of_truth, val, coverage)
    rare = np.array([threshold is None for threshold in own])[val.targets]
    shared = conformal_threshold(of_truth[rare], among(val.groups, rare), coverage) or 0.0
    earlier = calibration.thresholds.conformal_by_class or [shared] * len(own)
    return [old if new is None else new for old, new in zip(earlier, own, strict=True)]


def estimate_prevalences(calibration: Calibration, probabilities: np.ndarray) -> np.ndarray:
    return prior_shift.likeliest_prevalences(_prevalences_of(calibration), probabilities)


def complete_prevalences(
    calibration: Calibration, classes: Sequence[str], stated: Mapping[str, float]
) -> np.ndarray:
    """The classes that are not stated share the remainder in their old proportions."""
    given = np.array([stated.get(name, 0.0) for name in classes])
    others = _prevalences_of(calibration) * [name not in stated for name in classes]
    total = given.sum()
    if not others.any():
        if abs(total - 1) > ROUNDING + 1e-9:
            raise CalituneError(f"the prevalences of all classes add up to {total:g}, not to 1.")
        return given / total
    if total > 1 - 1e-9:
        raise CalituneError(
            f"the prevalences add up to {total:g}, which leaves nothing for "
            f"{abridge(repr(name) for name in classes if name not in stated)}."
        )
    return given + others / others.sum() * (1 - total)


def shift_to_prevalences(calibration: Calibration, prevalences: np.ndarray) -> Calibration:
    thresholds, positive = calibration.thresholds, calibration.positive
    steps = np.log(prevalences / _prevalences_of(calibration))
    if positive is not None and thresholds.sensitivity is not None:
        step = steps[positive] - steps[1 - positive]
        thresholds = thresholds.replace(
            sensitivity=float(prior_shift.moved_thresholds(thresholds.sensitivity, step))
        )
    # Each class's log odds against all the others.
    thresholds = moved_policy(thresholds, logit(prevalences) - logit(_prevalences_of(calibration)))
    caveat = ThresholdsUnchecked(moved_sensitivity=thresholds.sensitivity is not None)
    return calibration.for_prevalences(prevalences, steps, thresholds, caveat)


def _prevalences_of(calibration: Calibration) -> np.ndarray:
    return np.array(calibration.frequencies) / sum(calibration.frequencies)
