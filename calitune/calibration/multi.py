"""Calibration with several labels an image: sigmoid(scale · logit / temperature + offset).

The labels share one temperature. Each has a scale, an offset and a threshold of its own.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import expit, logit

from calitune.calibration import findings, prevalence, proportions
from calitune.calibration.decisions import decide
from calitune.calibration.findings import AT_SITE, CHANCE_Z, how_to_get_more, split_name
from calitune.calibration.params import DecisionParams
from calitune.calibration.proportions import among
from calitune.calibration.rules import EVEN_ODDS, RULES
from calitune.calibration.stored import NO_THRESHOLDS, Calibration, Thresholds
from calitune.calibration.temperature import fit_temperature
from calitune.calibration.thresholds import referral_threshold, rows_for, sensitivity_threshold
from calitune.core.errors import CalituneError, abridge
from calitune.core.outputs import Outputs
from calitune.core.records import Finding
from calitune.core.task import UNKNOWN

FEWEST_OF_EACH = 5  # rows with a label, and rows without it, from which it is fitted
WIDTHS = (0.1, 0.3, 1.0, 3.0)  # how far the labels' offsets may lie from 0
SCALE_WIDTH = 0.25  # how far their scales may lie from 1, as a multiple of that
LEAST_SCALE = 0.05  # above 0, so that a label's ranking of the images never changes


def fit_probabilities(val: Outputs, decision: DecisionParams) -> Calibration:
    decision.check_classes(val.classes, val.task.name)
    known = val.targets != UNKNOWN
    if not known.any():
        raise CalituneError("every label of every validation image is unknown.")
    # Each known cell is a row of two classes.
    fit = fit_temperature(val.logits[known], val.targets[known])
    scales, offsets = np.ones(len(val.classes)), np.zeros(len(val.classes))
    if fit.outcome == "minimum":
        scales, offsets = fit_scales_and_offsets(val, fit.temperature)
    frequencies = _prevalences_in(val.targets)
    failing_all = np.where(can_be_fitted(val.targets), frequencies, EVEN_ODDS)
    fallback = NO_THRESHOLDS.replace(present=failing_all.tolist())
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
    """Labels that can be fitted go to the site's prevalences, and are then fitted from there."""
    fitted = can_be_fitted(site.targets)
    here = np.where(fitted, _prevalences_in(site.targets), old.frequencies)
    stretch, steps = np.ones(len(here)), logit(here) - logit(old.frequencies)
    temperature, outcome = old.temperature, old.outcome
    if fitted.any():
        targets = np.where(fitted, site.targets, UNKNOWN)
        start = replace(site, logits=old.applied(site.logits) + steps, targets=targets)
        more = fit_probabilities(start, decision)
        stretch = np.where(fitted, np.array(more.scales) / more.temperature, 1)
        steps, outcome = stretch * steps + np.array(more.offsets), more.outcome
        if fitted.all():  # otherwise the shared temperature would move the other labels too
            temperature *= more.temperature

    assert old.thresholds.present is not None
    present = prevalence.moved(old.thresholds.present, steps, stretch)
    if decision.rule != old.decision.rule:
        present = RULES[decision.rule].label_thresholds(here, lambda: here)
    draft = old.replace(
        temperature=temperature,
        scales=(stretch * np.array(old.scales or 1.0) * (temperature / old.temperature)).tolist(),
        offsets=(stretch * np.array(old.offsets or 0.0) + steps).tolist(),
        outcome=outcome,
        decision=decision,
        thresholds=old.thresholds.replace(present=present.tolist()),
        frequencies=here.tolist(),
    )
    return [draft]


def _prevalences_in(targets: np.ndarray) -> np.ndarray:
    """(K,) with half a row more of each kind, which keeps them between 0 and 1."""
    return ((targets == 1).sum(axis=0) + 0.5) / ((targets != UNKNOWN).sum(axis=0) + 1)


def can_be_fitted(targets: np.ndarray) -> np.ndarray:
    """(K,) whether each label has enough rows with it and without it."""
    return np.minimum((targets == 1).sum(axis=0), (targets == 0).sum(axis=0)) >= FEWEST_OF_EACH


def fit_scales_and_offsets(val: Outputs, temperature: float) -> tuple[np.ndarray, np.ndarray]:
    """Both (K,), for sigmoid(scale · logit / temperature + offset).

    A normal prior holds them near 1 and 0, so a label moves only as far as its rows support. The
    prior's width is the one under which the labels are likeliest (empirical Bayes).
    """
    used = (val.targets != UNKNOWN) & can_be_fitted(val.targets)
    log_odds = np.where(used, val.logits.astype(np.float64) / temperature, 0.0)
    fits = [_fit_at_width(log_odds, val.targets == 1, used, width) for width in WIDTHS]
    _, scales, offsets = min(fits, key=lambda fit: fit[0])
    return scales, offsets


def _fit_at_width(
    log_odds: np.ndarray, present: np.ndarray, used: np.ndarray, width: float
) -> tuple[float, np.ndarray, np.ndarray]:
    """Minus the log of the evidence for this width, then the scales and the offsets.

    The unknowns are each label's steps from the prior's centre, in units of its width.
    """
    from scipy.optimize import minimize  # slow to import, and only this task needs it

    labels, scale_width = log_odds.shape[1], SCALE_WIDTH * width
    by_scale, by_offset = scale_width * log_odds, width * used  # what one step adds to a cell

    def moved(steps: np.ndarray) -> np.ndarray:
        return np.asarray(log_odds + steps[:labels] * by_scale + steps[labels:] * by_offset)

    def loss_and_gradient(steps: np.ndarray) -> tuple[float, np.ndarray]:
        cells = moved(steps)
        nll = np.logaddexp(0.0, np.where(present, -cells, cells)).sum(where=used)
        excess = expit(cells) - present
        slopes = np.r_[(excess * by_scale).sum(axis=0), (excess * by_offset).sum(axis=0)]
        return nll + steps @ steps / 2, slopes + steps

    bounds = [((LEAST_SCALE - 1) / scale_width, np.inf)] * labels + [(-np.inf, np.inf)] * labels
    found = minimize(loss_and_gradient, np.zeros(2 * labels), jac=True, bounds=bounds)

    # Laplace's approximation: the determinant of each label's curvature charges for its freedom.
    probabilities = expit(moved(found.x))
    variances = probabilities * (1 - probabilities)
    of_scale = 1 + (variances * by_scale**2).sum(axis=0)
    of_offset = 1 + (variances * by_offset**2).sum(axis=0)
    mixed = (variances * by_scale * by_offset).sum(axis=0)
    charge = np.log(of_scale * of_offset - mixed**2).sum() / 2
    return found.fun + charge, 1 + scale_width * found.x[:labels], width * found.x[labels:]


def choose_thresholds(calibration: Calibration, val: Outputs) -> Thresholds:
    earlier = calibration.thresholds

    def for_sensitivity() -> np.ndarray:
        measured = _label_sensitivities(calibration, val)
        return np.where(np.isnan(measured), np.array(earlier.present), measured)

    by_rule = calibration.rule.label_thresholds(np.array(calibration.frequencies), for_sensitivity)
    present = np.where(can_be_fitted(val.targets), by_rule, np.array(earlier.present))
    thresholds = NO_THRESHOLDS.replace(present=present.tolist())
    # The target is for the answers, yes or no, on images whose least sure answer is sure enough.
    decisions = decide(calibration.replace(thresholds=thresholds), val.task, val.logits)
    known = val.targets != UNKNOWN
    referral = referral_threshold(
        decisions.confidence[np.nonzero(known)[0]],
        (decisions.labels == val.targets)[known],
        proportions.of_cells(val.groups, known),
        calibration.decision.target_accuracy,
    )
    if referral and earlier.referral and not known.any(axis=0).all():
        referral = max(referral, earlier.referral)  # it also guards the labels that `val` lacks
    return thresholds.replace(referral=referral)


def _label_sensitivities(calibration: Calibration, val: Outputs) -> np.ndarray:
    """Each label's least probability for the target sensitivity, or NaN if its rows are too few."""
    log_odds = calibration.applied(val.logits)
    target, groups = calibration.decision.target_sensitivity, val.groups
    columns = zip(log_odds.T, val.targets.T == 1, can_be_fitted(val.targets), strict=True)
    thresholds = [
        sensitivity_threshold(values[rows], among(groups, rows), target) if fitted else None
        for values, rows, fitted in columns
    ]
    return np.array(thresholds, dtype=float)


def find_problems(calibration: Calibration, val: Outputs, regime: str | None) -> Iterator[Finding]:
    probabilities = decide(calibration, val.task, val.logits).probabilities
    beats_chance = _beats_chance(probabilities, val.targets)
    yield from _about_rare_labels(val)
    yield from findings.about_fit(calibration.outcome, beats_chance, val, regime)
    yield from findings.about_referral(calibration, val, regime)
    yield from _about_label_sensitivities(calibration, val)


def _about_rare_labels(val: Outputs) -> Iterator[Finding]:
    positives, known = (val.targets == 1).sum(axis=0), (val.targets != UNKNOWN).sum(axis=0)
    rare = [
        f"{val.classes[label]!r} (on {positives[label]:,} of {known[label]:,})"
        for label in np.flatnonzero(~can_be_fitted(val.targets))
    ]
    result = (
        "keeps the shared temperature and is given from a probability of 0.5, whatever the rule"
    )
    if rare:
        yield Finding(
            "label_too_rare",
            None,
            f"{split_name(val)} has too few images to fit {abridge(rare)}: that takes "
            f"{FEWEST_OF_EACH} with a label and {FEWEST_OF_EACH} without. Such a label "
            f"{'stays as it was' if AT_SITE in val.rows else result}.",
        )


def _beats_chance(probabilities: np.ndarray, targets: np.ndarray) -> bool:
    """Whether images with a label get clearly more of its probability than shuffled ones would."""
    known = targets != UNKNOWN
    rows = np.maximum(known.sum(axis=0), 1)
    sides = (probabilities, targets == 1)
    predicted, actual = (known * (side - side.sum(axis=0, where=known) / rows) for side in sides)
    agreement = (predicted * actual).sum(axis=1)  # by row, since a row's labels go together
    return bool(agreement.sum() > CHANCE_Z * np.linalg.norm(agreement) + 1e-12)


def _about_label_sensitivities(calibration: Calibration, val: Outputs) -> Iterator[Finding]:
    if not calibration.rule.targets_sensitivity:
        return
    target = calibration.decision.target_sensitivity
    lacking = np.isnan(_label_sensitivities(calibration, val))
    named = np.flatnonzero(lacking & can_be_fitted(val.targets))
    result = "flags the images that it did" if AT_SITE in val.rows else "follows the balanced rule"
    if names := abridge(repr(val.classes[label]) for label in named):
        yield Finding(
            "sensitivity_unsupported",
            None,
            f"{split_name(val)} is too small for {100 * target:g}% sensitivity to {names}: that "
            f"takes {rows_for(target):,} images with the label. Such a label {result}. "
            f"Lower the target sensitivity, or {how_to_get_more(val)}.",
        )
    units = [
        proportions.independent_units(proportions.among(val.groups, rows), rows.sum())
        for rows in val.targets.T == 1
    ]
    named = np.flatnonzero(~lacking & (np.array(units) < rows_for(target)))
    if names := abridge(repr(val.classes[label]) for label in named):
        yield findings.sensitivity_assumed(f"{split_name(val)} has few groups with {names}", target)


def estimate_prevalences(calibration: Calibration, probabilities: np.ndarray) -> np.ndarray:
    """Each label is a pair of classes, present and absent."""
    pairs = [
        prevalence.likeliest_prevalences(np.r_[old, 1 - old], np.c_[present, 1 - present])
        for old, present in zip(calibration.frequencies, probabilities.T, strict=True)
    ]
    return np.array(pairs)[:, 0]


def complete_prevalences(
    calibration: Calibration, classes: Sequence[str], stated: Mapping[str, float]
) -> np.ndarray:
    """The labels have no common total, so those that are not stated stay as they were."""
    return np.array(list(map(stated.get, classes, calibration.frequencies)))


def shift_to_prevalences(calibration: Calibration, prevalences: np.ndarray) -> Calibration:
    thresholds, before = calibration.thresholds, np.array(calibration.frequencies)
    # These values are those of a label that no image was known to have, or to lack.
    unmeasured = (before == EVEN_ODDS) & (np.array(calibration.offsets) == 0)
    unmeasured &= any(finding.code == "label_too_rare" for finding in calibration.findings)
    note = ""
    if count := np.count_nonzero(unmeasured & (prevalences != before)):
        note = f"{count:,} labels were not shifted: the bundle does not know their old prevalences."
    prevalences = np.where(unmeasured, before, prevalences)
    steps = logit(prevalences) - logit(before)
    if calibration.rule.ignores_prevalence:
        present = prevalence.moved(np.array(thresholds.present), steps)
        thresholds = thresholds.replace(present=present.tolist())
    return prevalence.shifted(calibration, prevalences, steps, thresholds, note)
