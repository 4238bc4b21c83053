"""Calibration with one class an image: softmax(logits / temperature + offsets)."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import numpy as np
from scipy.special import expit, logit

from calitune.calibration import findings, prevalence, proportions
from calitune.calibration.decisions import decide
from calitune.calibration.findings import CHANCE_Z, how_to_get_more, size_in_words, split_name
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

ALWAYS_HAS_OFFSETS = False  # only at a new site, where they are shown to help
OFFSET_DEVIATION = 2.0  # of the offsets' prior, which keeps that of an absent class finite
ROUNDING = 0.01  # stated prevalences may miss a sum of 1 by this much, as 0.33 three times does


def fit_probabilities(val: Outputs, decision: DecisionParams) -> Calibration:
    return without_thresholds(val, decision, fit_temperature(val.logits, val.targets))


def without_thresholds(
    val: Outputs, decision: DecisionParams, fit: TemperatureFit, offsets: list[float] | None = None
) -> Calibration:
    decision.check_classes(val.classes)
    counts = np.bincount(val.targets, minlength=len(val.classes))
    return Calibration(
        temperature=fit.temperature,
        offsets=offsets,
        outcome=fit.outcome,
        val_nll=0.0,
        decision=decision,
        thresholds=NO_THRESHOLDS,
        uncalibrated_thresholds=NO_THRESHOLDS,
        # An absent class counts as one row, since the balanced rule divides by these.
        frequencies=(np.maximum(counts, 1) / counts.sum()).tolist(),
        positive=_positive_class(val.classes, counts, decision.positive_class),
        findings=[],
    )


def _positive_class(
    classes: Sequence[str], counts: np.ndarray, name: str | None
) -> Literal[0, 1] | None:
    if len(classes) != 2:
        return None
    if name is None:  # the rarer one
        return 1 if counts[1] <= counts[0] else 0
    return 1 if name == classes[1] else 0


def fit_offsets(outputs: Outputs) -> tuple[TemperatureFit, list[float]]:
    """T and offsets for softmax(logits / T + offsets), by the least NLL."""
    from scipy.optimize import minimize  # slow to import, and only a new site needs it

    start = fit_temperature(outputs.logits, outputs.targets).temperature
    scaled = outputs.task.log_probabilities(outputs.logits, start)
    rows, classes = np.arange(len(outputs)), len(outputs.classes)

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        sharpness, offsets = values[0], values[1:]
        logs = outputs.task.log_probabilities(sharpness * scaled + offsets)
        excess = np.exp(logs)
        excess[rows, outputs.targets] -= 1
        pull = offsets / OFFSET_DEVIATION**2
        loss = -logs[rows, outputs.targets].sum() + pull @ offsets / 2
        return loss, np.r_[(excess * scaled).sum(), excess.sum(axis=0) + pull]

    bounds = [(0.1, 10), *[(None, None)] * classes]
    found = minimize(loss_and_gradient, np.r_[1, np.zeros(classes)], jac=True, bounds=bounds).x
    in_logits = found[1:] * start / found[0]
    # The offsets may have removed the last mistake, a case that `fit_temperature` knows.
    fit = fit_temperature(outputs.logits + in_logits, outputs.targets)
    return fit, (in_logits / fit.temperature).tolist()


def choose_thresholds(calibration: Calibration, val: Outputs) -> Thresholds:
    """Thresholds for the calibration's temperature, offsets, rule and targets."""
    decision, groups = calibration.decision, val.groups
    sensitivity = None if calibration.positive is None else _sensitivity(calibration, val)
    # Referral judges the labels that the rule gives, and the rule may need that threshold.
    labelling = calibration.replace(thresholds=NO_THRESHOLDS.replace(sensitivity=sensitivity))
    decided = decide(labelling, val.task, val.logits)
    referral = None
    if calibration.rule.is_supported(labelling.thresholds):
        hits = decided.labels == val.targets
        referral = referral_threshold(decided.confidence, hits, groups, decision.target_accuracy)

    of_truth = decided.probabilities[np.arange(len(val)), val.targets]
    overall = conformal_threshold(of_truth, groups, decision.coverage)
    by_class = None if overall is None else _by_class(of_truth, val, decision.coverage)
    return Thresholds(
        referral=referral, conformal=overall, sensitivity=sensitivity, conformal_by_class=by_class
    )


def _own_set_thresholds(of_truth: np.ndarray, val: Outputs, coverage: float) -> list[float | None]:
    """Each class's threshold from its own rows, given every row's probability of its class."""
    groups = val.groups
    members = (val.targets == label for label in range(len(val.classes)))
    return [conformal_threshold(of_truth[rows], among(groups, rows), coverage) for rows in members]


def _by_class(of_truth: np.ndarray, val: Outputs, coverage: float) -> list[float]:
    """Classes too rare for a threshold of their own share one. Failing that, they are always in."""
    own = _own_set_thresholds(of_truth, val, coverage)
    rare = np.array([threshold is None for threshold in own])[val.targets]
    shared = conformal_threshold(of_truth[rare], among(val.groups, rare), coverage) or 0.0
    return [shared if threshold is None else threshold for threshold in own]


def _sensitivity(calibration: Calibration, val: Outputs) -> float | None:
    positive, target = calibration.positive, calibration.decision.target_sensitivity
    assert positive is not None
    rows = val.targets == positive
    logits = calibration.shifted(val.logits[rows].astype(np.float64)) / calibration.temperature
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
        if by_class[rare[0]] == 0:
            result = "Every prediction set holds what is named here."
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
    if calibration.thresholds.sensitivity is None:
        in_groups = "" if val.groups is None else f" in {FEWEST_POSITIVE_GROUPS} groups or more"
        message = (
            f"{split_name(val)} is too small for {100 * target:g}% sensitivity: it has "
            f"{size_in_words(positives)} of {name!r}, and that takes {needed:,}{in_groups}. "
            "No threshold was set."
        )
        if calibration.rule.targets_sensitivity:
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
        thresholds = thresholds.replace(sensitivity=expit(logit(thresholds.sensitivity) + step))
        note = "The sensitivity threshold moved with them, and flags the same images."
    return prevalence.shifted(calibration, prevalences, steps, thresholds, note)


def _prevalences_of(calibration: Calibration) -> np.ndarray:
    return np.array(calibration.frequencies) / sum(calibration.frequencies)
