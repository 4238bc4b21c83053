"""Calibration with one class an image: softmax(logits / temperature + offsets)."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import numpy as np
from scipy.special import logsumexp

from calitune.calibration import findings, prevalence, proportions
from calitune.calibration.decisions import decide
from calitune.calibration.findings import (
    AT_SITE,
    CHANCE_Z,
    how_to_get_more,
    size_in_words,
    split_name,
)
from calitune.calibration.params import DecisionParams
from calitune.calibration.proportions import among
from calitune.calibration.stored import NO_THRESHOLDS, Calibration, Thresholds
from calitune.calibration.temperature import TemperatureFit, fit_temperature
from calitune.calibration.thresholds import (
    FEWEST_POSITIVE_GROUPS,
    conformal_threshold,
    referral_threshold,
    rows_for,
    sensitivity_threshold,
)
from calitune.core.errors import CalituneError, abridge
from calitune.core.outputs import Outputs
from calitune.core.records import Finding

OFFSET_DEVIATION = 2.0  # of the offsets' prior, which keeps that of an absent class finite
ROUNDING = 0.01  # stated prevalences may miss a sum of 1 by this much, as 0.33 three times does


def fit_probabilities(val: Outputs, decision: DecisionParams) -> Calibration:
    fit = fit_temperature(val.logits, val.targets)
    counts = np.bincount(val.targets, minlength=len(val.classes))
    expected = counts.astype(float)
    if not counts.all():
        # An absent class is as common as it must be to lose what it gains from the others' rows,
        # if it is confused as often as they are.
        probabilities = val.task.probabilities(val.logits, fit.temperature)
        confused = 1 - probabilities[np.arange(len(val)), val.targets].mean()
        rows = probabilities.sum(axis=0) / max(confused, 1e-9)
        expected = np.where(counts > 0, counts, rows.clip(1, counts.max()))
    return _draft(val, decision, fit, np.zeros(len(counts)), expected / expected.sum())


def refit_probabilities(
    old: Calibration, site: Outputs, decision: DecisionParams
) -> list[Calibration]:
    """A new temperature with the old offsets and prevalences; then with the site's own."""
    kept, before = np.array(old.offsets or np.zeros(len(site.classes))), np.array(old.frequencies)
    cautious = _draft(site, decision, _fit_beside(kept, site, old.temperature), kept, before)

    counts = np.bincount(site.targets, minlength=len(site.classes))
    here = np.maximum(counts, 0.5) / len(site)
    by_bayes = kept + np.log(here / before)
    fit, offsets = fit_offsets(site, by_bayes)
    # No row anchors an absent class, so its prevalence follows its offset.
    beyond = offsets - by_bayes
    here *= np.where(counts > 0, 1, np.exp(beyond - np.average(beyond, weights=counts)))
    bold = _draft(site, decision, fit, offsets, here / here.sum())
    return [_with_old_thresholds(old, draft) for draft in (cautious, bold)]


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
        frequencies=prevalence.embodied(calibrated, val, expected).tolist(),
        positive=_positive_class(val.classes, counts, decision.positive_class),
        findings=[],
    )


def _with_old_thresholds(old: Calibration, new: Calibration) -> Calibration:
    """`new` with those thresholds of `old` that belong to one class, moved with its odds."""
    was, is_now = (np.broadcast_to(c.offsets or 0.0, len(old.frequencies)) for c in (old, new))
    by_class = sensitivity = None
    if least := old.thresholds.conformal_by_class or old.thresholds.conformal:
        steps = is_now - was - logsumexp(is_now - was, b=_prevalences_of(old))
        by_class = prevalence.moved(least, steps).tolist()
    if old.thresholds.sensitivity is not None and new.positive == old.positive is not None:
        scale = old.temperature / new.temperature
        steps = is_now - scale * was
        step = steps[old.positive] - steps[1 - old.positive]
        sensitivity = float(prevalence.moved(old.thresholds.sensitivity, step, scale))
    carried = NO_THRESHOLDS.replace(conformal_by_class=by_class, sensitivity=sensitivity)
    return new.replace(thresholds=carried)


def _positive_class(
    classes: Sequence[str], counts: np.ndarray, name: str | None
) -> Literal[0, 1] | None:
    if len(classes) != 2:
        return None
    if name is None:  # the rarer one
        return 1 if counts[1] <= counts[0] else 0
    return 1 if name == classes[1] else 0


def _fit_beside(offsets: np.ndarray, outputs: Outputs, start: float) -> TemperatureFit:
    """T for softmax(logits / T + offsets), where the offsets are given."""
    from scipy.optimize import minimize_scalar

    def nll(temperature: float) -> float:
        return outputs.task.nll(outputs.logits / temperature + offsets, outputs.targets).sum()

    near = fit_temperature(outputs.logits + start * offsets, outputs.targets)
    if near.outcome != "minimum" or not offsets.any():
        return near
    bounds = near.temperature / 10, near.temperature * 10
    return TemperatureFit(minimize_scalar(nll, bounds=bounds).x, near.outcome)


def fit_offsets(outputs: Outputs, centre: np.ndarray) -> tuple[TemperatureFit, np.ndarray]:
    """T and offsets for softmax(logits / T + offsets), under a normal prior around `centre`."""
    from scipy.optimize import minimize  # slow to import, and only a new site needs it

    start = fit_temperature(outputs.logits, outputs.targets).temperature
    scaled = outputs.task.log_probabilities(outputs.logits, start)
    rows, classes = np.arange(len(outputs)), len(outputs.classes)

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        sharpness, offsets = values[0], values[1:]
        logs = outputs.task.log_probabilities(sharpness * scaled + offsets)
        excess = np.exp(logs)
        excess[rows, outputs.targets] -= 1
        pull = (offsets - centre) / OFFSET_DEVIATION**2
        loss = -logs[rows, outputs.targets].sum() + pull @ (offsets - centre) / 2
        return loss, np.r_[(excess * scaled).sum(), excess.sum(axis=0) + pull]

    bounds = [(0.1, 10), *[(None, None)] * classes]
    found = minimize(loss_and_gradient, np.r_[1, centre], jac=True, bounds=bounds).x
    in_logits = found[1:] * start / found[0]
    # The offsets may have removed the last mistake, a case that `fit_temperature` knows.
    fit = fit_temperature(outputs.logits + in_logits, outputs.targets)
    return fit, in_logits / fit.temperature


def choose_thresholds(calibration: Calibration, val: Outputs) -> Thresholds:
    """Thresholds for the calibration's temperature, offsets, rule and targets."""
    decision, groups = calibration.decision, val.groups
    sensitivity = None if calibration.positive is None else _sensitivity(calibration, val)
    if sensitivity is None:
        sensitivity = calibration.thresholds.sensitivity
    # Referral judges the labels that the rule gives, and the rule may need that threshold.
    labelling = calibration.replace(thresholds=NO_THRESHOLDS.replace(sensitivity=sensitivity))
    decided = decide(labelling, val.task, val.logits)
    referral = None
    if calibration.rule.is_supported(labelling.thresholds):
        hits = decided.labels == val.targets
        referral = referral_threshold(decided.confidence, hits, groups, decision.target_accuracy)

    of_truth = decided.probabilities[np.arange(len(val)), val.targets]
    overall = conformal_threshold(of_truth, groups, decision.coverage)
    by_class = None if overall is None else _by_class(of_truth, val, calibration)
    return Thresholds(
        referral=referral, conformal=overall, sensitivity=sensitivity, conformal_by_class=by_class
    )


def _own_set_thresholds(of_truth: np.ndarray, val: Outputs, coverage: float) -> list[float | None]:
    """Each class's threshold from its own rows, given every row's probability of its class."""
    groups = val.groups
    members = (val.targets == label for label in range(len(val.classes)))
    return [conformal_threshold(of_truth[rows], among(groups, rows), coverage) for rows in members]


def _by_class(of_truth: np.ndarray, val: Outputs, calibration: Calibration) -> list[float]:
    """Classes too rare for a threshold keep theirs, or share one, or failing that are always in."""
    coverage = calibration.decision.coverage
    own = _own_set_thresholds(of_truth, val, coverage)
    rare = np.array([threshold is None for threshold in own])[val.targets]
    shared = conformal_threshold(of_truth[rare], among(val.groups, rare), coverage) or 0.0
    earlier = calibration.thresholds.conformal_by_class or [shared] * len(own)
    return [old if new is None else new for old, new in zip(earlier, own, strict=True)]


def _sensitivity(calibration: Calibration, val: Outputs) -> float | None:
    positive, target = calibration.positive, calibration.decision.target_sensitivity
    assert positive is not None
    rows = val.targets == positive
    logits = calibration.applied(val.logits[rows])
    log_odds = logits[:, positive] - logits[:, 1 - positive]
    return sensitivity_threshold(log_odds, among(val.groups, rows), target)


def find_problems(calibration: Calibration, val: Outputs, regime: str | None) -> Iterator[Finding]:
    probabilities = decide(calibration, val.task, val.logits).probabilities
    beats_chance = _beats_chance(probabilities, val.targets)
    yield from _about_absent_classes(val)
    yield from findings.about_fit(calibration.outcome, beats_chance, val, regime)
    if calibration.rule.is_supported(calibration.thresholds):  # else another finding has the cause
        yield from findings.about_referral(calibration, val, regime)
    yield from _about_sets(calibration, probabilities, val)
    yield from _about_sensitivity(calibration, val)


def _about_absent_classes(val: Outputs) -> Iterator[Finding]:
    absent = np.delete(val.classes, np.unique(val.targets)).tolist()
    if absent:
        yield Finding(
            "class_absent",
            None,
            f"{split_name(val)} has no example of {abridge(map(repr, absent))}, so the "
            "temperature and the thresholds were chosen without seeing any.",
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


def _about_sets(
    calibration: Calibration, probabilities: np.ndarray, val: Outputs
) -> Iterator[Finding]:
    coverage = calibration.decision.coverage
    too_small = f"{split_name(val)} is too small for {100 * coverage:g}% coverage"
    by_class = calibration.thresholds.conformal_by_class
    if by_class is None:
        message = (
            f"{too_small}, which takes {rows_for(coverage):,} rows that are independent, so "
            "every prediction set holds every class."
        )
        yield Finding("coverage_unsupported", None, message)
        return
    own = _own_set_thresholds(probabilities[np.arange(len(val)), val.targets], val, coverage)
    rare = [label for label, threshold in enumerate(own) if threshold is None]
    if rare:
        result = "The coverage holds for those classes together, not for each."
        if not any(by_class[label] for label in rare):
            result = "Every prediction set holds what is named here."
        elif AT_SITE in val.rows:
            result = "Such a class keeps the threshold that it had, if it had one."
        message = (
            f"{too_small} of {abridge(repr(val.classes[label]) for label in rare)}: that takes "
            f"{rows_for(coverage):,} independent rows of a class. {result}"
        )
        yield Finding("coverage_unsupported", None, message)


def _about_sensitivity(calibration: Calibration, val: Outputs) -> Iterator[Finding]:
    if calibration.positive is None:
        return
    name = val.classes[calibration.positive]
    positives = val.take(np.flatnonzero(val.targets == calibration.positive))
    target = calibration.decision.target_sensitivity
    needed = rows_for(target)
    if _sensitivity(calibration, val) is None:
        in_groups = "" if val.groups is None else f" in {FEWEST_POSITIVE_GROUPS} groups or more"
        message = (
            f"{split_name(val)} is too small for {100 * target:g}% sensitivity: it has "
            f"{size_in_words(positives)} of {name!r}, and that takes {needed:,}{in_groups}. "
        )
        is_kept = calibration.thresholds.sensitivity is not None
        message += (
            "The threshold flags the images that it did." if is_kept else "No threshold was set."
        )
        if calibration.rule.targets_sensitivity and not is_kept:
            message += (
                f" So the rule labels every image {name!r}, and every image is referred. Lower "
                f"the target sensitivity, choose another rule, or {how_to_get_more(val)}."
            )
        yield Finding("sensitivity_unsupported", None, message)
    elif proportions.independent_units(positives.groups, len(positives)) < needed:
        yield findings.sensitivity_assumed(
            f"{split_name(val)} has {size_in_words(positives)} of {name!r}", target
        )


def estimate_prevalences(calibration: Calibration, probabilities: np.ndarray) -> np.ndarray:
    return prevalence.likeliest_prevalences(_prevalences_of(calibration), probabilities)


def complete_prevalences(
    calibration: Calibration, classes: Sequence[str], stated: Mapping[str, float]
) -> np.ndarray:
    """The classes that are not stated divide the rest as they did before."""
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
    thresholds, positive, note = calibration.thresholds, calibration.positive, ""
    steps = np.log(prevalences / _prevalences_of(calibration))
    if positive is not None and thresholds.sensitivity is not None:
        step = steps[positive] - steps[1 - positive]
        thresholds = thresholds.replace(
            sensitivity=float(prevalence.moved(thresholds.sensitivity, step))
        )
        note = "The sensitivity threshold moved with them, and flags the same images."
    return prevalence.shifted(calibration, prevalences, steps, thresholds, note)


def _prevalences_of(calibration: Calibration) -> np.ndarray:
    return np.array(calibration.frequencies) / sum(calibration.frequencies)
