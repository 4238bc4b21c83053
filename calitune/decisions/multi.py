"""Multi-label calibration: sigmoid(scale · logit / temperature + offset).

The labels share one temperature. Each has a scale, an offset and a threshold of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import logit

from calitune.calibration import prior_shift
from calitune.calibration.platt import can_be_fitted, fit_scales_and_offsets
from calitune.calibration.temperature import fit_temperature
from calitune.core.errors import CalituneError
from calitune.core.outputs import Outputs
from calitune.core.task import UNKNOWN
from calitune.decisions.facts import ThresholdsUnchecked
from calitune.decisions.params import DecisionParams
from calitune.decisions.policy import moved_policy, sensitivities, with_referral
from calitune.decisions.rules import EVEN_ODDS, RULES
from calitune.decisions.stored import NO_THRESHOLDS, Calibration, Thresholds


def fit_probabilities(val: Outputs, decision: DecisionParams) -> Calibration:
    decision.check_classes(val.classes, val.task.name)
    known = val.targets != UNKNOWN
    if not known.any():
        raise CalituneError("every label of every validation image is unknown.")
    # Each known cell counts as one binary example.
    fit = fit_temperature(val.logits[known], val.targets[known])
    scales, offsets = np.ones(len(val.classes)), np.zeros(len(val.classes))
    if fit.outcome == "minimum":
        scales, offsets = fit_scales_and_offsets(val, fit.temperature)
    frequencies = _prevalences_in(val.targets)
    if_unfitted = np.where(can_be_fitted(val.targets), frequencies, EVEN_ODDS)
    fallback = NO_THRESHOLDS.replace(present=if_unfitted.tolist())
    return Calibration(
        task_name=val.task.name,
        temperature=fit.temperature,
        scales=scales.tolist(),
        offsets=offsets.tolist(),
        outcome=fit.outcome,
        val_nll=0.0,
        decision=decision,
        thresholds=fallback,
        uncalibrated_thresholds=fallback,
        frequencies=frequencies.tolist(),
        positive=None,
        findings=[],
    )


def refit_probabilities(
    old: Calibration, site: Outputs, decision: DecisionParams
) -> list[Calibration]:
    """Shift each label with enough rows to the site's prevalence, and Platt-scale it from there."""
    fitted = can_be_fitted(site.targets)
    prevalences = np.where(fitted, _prevalences_in(site.targets), old.frequencies)
    scales, steps = np.ones(len(prevalences)), logit(prevalences) - logit(old.frequencies)
    temperature, outcome = old.temperature, old.outcome
    if fitted.any():
        targets = np.where(fitted, site.targets, UNKNOWN)
        start = replace(site, logits=old.applied(site.logits) + steps, targets=targets)
        refit = fit_probabilities(start, decision)
        scales = np.where(fitted, np.array(refit.scales) / refit.temperature, 1)
        steps, outcome = scales * steps + np.array(refit.offsets), refit.outcome
        if fitted.all():  # otherwise the shared temperature would move the other labels too
            temperature *= refit.temperature

    assert old.thresholds.present is not None
    present = prior_shift.moved_thresholds(old.thresholds.present, steps, scales)
    if decision.rule != old.decision.rule:
        present = RULES[decision.rule].label_thresholds(prevalences, lambda: prevalences)
    draft = old.replace(
        temperature=temperature,
        scales=(scales * np.array(old.scales or 1.0) * (temperature / old.temperature)).tolist(),
        offsets=(scales * np.array(old.offsets or 0.0) + steps).tolist(),
        outcome=outcome,
        decision=decision,
        thresholds=moved_policy(old.thresholds, steps, scales).replace(present=present.tolist()),
        frequencies=prevalences.tolist(),
    )
    return [draft]


def _prevalences_in(targets: np.ndarray) -> np.ndarray:
    """(K,) each label's prevalence, with a pseudocount of a half to keep it off 0 and 1."""
    return ((targets == 1).sum(axis=0) + 0.5) / ((targets != UNKNOWN).sum(axis=0) + 1)


def choose_thresholds(calibration: Calibration, val: Outputs) -> Thresholds:
    earlier = calibration.thresholds

    def for_sensitivity() -> np.ndarray:
        measured, _ = sensitivities(calibration, val)
        return np.where(np.isnan(measured), np.array(earlier.present), measured)

    by_rule = calibration.rule.label_thresholds(np.array(calibration.frequencies), for_sensitivity)
    present = np.where(can_be_fitted(val.targets), by_rule, np.array(earlier.present))
    thresholds = with_referral(calibration, val, NO_THRESHOLDS.replace(present=present.tolist()))
    referral, lacks_labels = thresholds.referral, (val.targets == UNKNOWN).all(axis=0).any()
    if referral and earlier.referral and lacks_labels and not thresholds.is_loosened:
        referral = max(referral, earlier.referral)  # it also guards the labels that `val` lacks
    return thresholds.replace(referral=referral)


def estimate_prevalences(calibration: Calibration, probabilities: np.ndarray) -> np.ndarray:
    """(K,) by EM for each label separately, as a binary problem."""
    pairs = [
        prior_shift.likeliest_prevalences(np.r_[old, 1 - old], np.c_[present, 1 - present])
        for old, present in zip(calibration.frequencies, probabilities.T, strict=True)
    ]
    return np.array(pairs)[:, 0]


def complete_prevalences(
    calibration: Calibration, classes: Sequence[str], stated: Mapping[str, float]
) -> np.ndarray:
    """Labels that are not stated keep their prevalences, which need not sum to 1."""
    return np.array(list(map(stated.get, classes, calibration.frequencies)))


def shift_to_prevalences(calibration: Calibration, prevalences: np.ndarray) -> Calibration:
    thresholds, before = calibration.thresholds, np.array(calibration.frequencies)
    # A label that was unknown in every row has these defaults, and no prevalence to shift from.
    unmeasured = (before == EVEN_ODDS) & (np.array(calibration.offsets) == 0)
    unmeasured &= any(finding.code == "label_too_rare" for finding in calibration.findings)
    caveat = ThresholdsUnchecked(unshifted=int((unmeasured & (prevalences != before)).sum()))
    prevalences = np.where(unmeasured, before, prevalences)
    steps = logit(prevalences) - logit(before)
    if calibration.rule.ignores_prevalence:
        present = prior_shift.moved_thresholds(np.array(thresholds.present), steps)
        thresholds = thresholds.replace(present=present.tolist())
    return calibration.for_prevalences(prevalences, steps, moved_policy(thresholds, steps), caveat)
