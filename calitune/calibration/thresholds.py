"""The thresholds that validation supports for referral, prediction sets and sensitivity."""

import math

import numpy as np
from scipy.special import expit, stdtrit

from calitune.calibration import shares
from calitune.calibration.decisions import decide
from calitune.calibration.shares import among
from calitune.records.calibration import NO_THRESHOLDS, Calibration, Thresholds
from calitune.records.outputs import Outputs

REFERRAL_CANDIDATES = 100
FEWEST_POSITIVE_GROUPS = 3


def choose_thresholds(calibration: Calibration, val: Outputs) -> Thresholds:
    """Thresholds for the calibration's temperature, offsets, rule and targets."""
    targets, groups = calibration.targets, val.groups
    sensitivity = None if calibration.positive is None else _sensitivity(calibration, val)
    # Referral judges the labels that the rule gives, and the rule may need that threshold.
    labelling = calibration.replace(thresholds=NO_THRESHOLDS.replace(sensitivity=sensitivity))
    decisions = decide(labelling, val.task, val.logits)
    referral = None
    if targets.rule != "sensitivity" or sensitivity is not None:
        hits = decisions.labels == val.targets
        referral = referral_threshold(decisions.confidence, hits, groups, targets.target_accuracy)

    of_truth = decisions.probabilities[np.arange(len(val)), val.targets]
    overall = conformal_threshold(of_truth, groups, targets.coverage)
    by_class = None if overall is None else _by_class(of_truth, val, targets.coverage)
    return Thresholds(
        referral=referral, conformal=overall, sensitivity=sensitivity, conformal_by_class=by_class
    )


def referral_threshold(
    confidence: np.ndarray, hits: np.ndarray, groups: np.ndarray | None, target: float
) -> float | None:
    """The lowest confidence above which accuracy's interval lies wholly at or over `target`."""
    for threshold in candidate_thresholds(confidence, REFERRAL_CANDIDATES):
        kept = confidence >= threshold
        low, _ = shares.share_interval(hits[kept], among(groups, kept))
        if low >= target:
            return float(threshold)
    return None


def candidate_thresholds(confidence: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` rising thresholds that keep evenly spaced shares of the rows, from all."""
    return np.unique(np.sort(confidence)[np.arange(count) * len(confidence) // count])


def conformal_threshold(
    values: np.ndarray, groups: np.ndarray | None, share: float
) -> float | None:
    """The highest threshold that a new value reaches with a probability of at least `share`."""
    if len(values) < rows_for(share):
        return None
    ordered = np.sort(values)
    group = shares.numbered(groups, len(values))
    ranks = np.searchsorted(ordered, values)
    block = shares.design_effect(group, shares.likeness(ranks, group))
    # A new value is equally likely to fall in each of the n + 1 gaps between the sorted ones.
    # Rows of one group fall together, in blocks, and so do those of the new value's group.
    rank = math.floor((len(values) + block) * (1 - share) - (block - 1) + 1e-9)
    return float(ordered[min(rank, len(values)) - 1]) if rank >= 1 else None


def rows_for(share: float) -> int:
    """The fewest independent values from which `conformal_threshold` gives one."""
    return max(math.ceil(share / (1 - share) - 1e-9), 1)


def own_set_thresholds(of_truth: np.ndarray, val: Outputs, share: float) -> list[float | None]:
    """Each class's threshold from its own rows, given every row's probability of its class."""
    groups = val.groups
    members = (val.targets == label for label in range(len(val.classes)))
    return [conformal_threshold(of_truth[rows], among(groups, rows), share) for rows in members]


def _by_class(of_truth: np.ndarray, val: Outputs, share: float) -> list[float]:
    """Classes too rare for a threshold of their own share one. Failing that, they are always in."""
    own = own_set_thresholds(of_truth, val, share)
    rare = np.array([threshold is None for threshold in own])[val.targets]
    shared = conformal_threshold(of_truth[rare], among(val.groups, rare), share) or 0.0
    return [shared if threshold is None else threshold for threshold in own]


def _sensitivity(calibration: Calibration, val: Outputs) -> float | None:
    positive, target = calibration.positive, calibration.targets.target_sensitivity
    assert positive is not None
    positives = val.take(np.flatnonzero(val.targets == positive))
    if len(positives) < rows_for(target):
        return None
    logits = calibration.shifted(positives.logits)
    logs = val.task.log_probabilities(logits, calibration.temperature)
    units = shares.independent_units(positives.groups, len(positives))
    if units >= rows_for(target):
        probabilities = np.exp(logs[:, positive])
        ranked = conformal_threshold(probabilities, positives.groups, target)
        return float(probabilities.min()) if ranked is None else ranked
    if units < FEWEST_POSITIVE_GROUPS:
        return None
    log_odds = logs[:, positive] - logs[:, 1 - positive]
    return float(expit(_normal_bound(log_odds, shares.numbered(positives.groups, 0), target)))


def _normal_bound(values: np.ndarray, group: np.ndarray, share: float) -> float:
    """What a row of a new group reaches with probability `share`, if the values are normal.

    Ranks cannot reach below the lowest of a few groups, and a new group often lies there. This is
    Student's prediction bound under random group effects, with Satterthwaite's degrees of freedom.
    """
    sizes = np.bincount(group)
    means = np.bincount(group, values) / sizes
    units, spare_rows = len(sizes), len(values) - len(sizes)
    between = means.var(ddof=1) * (1 + 1 / units)
    # The groups' means already hold a part of the variance within groups.
    within = ((values - means[group]) ** 2).sum() / spare_rows * (1 - (1 / sizes).mean())
    if between + within == 0:
        return float(values.min())
    freedom = (between + within) ** 2 / (between**2 / (units - 1) + within**2 / spare_rows)
    return float(means.mean() - stdtrit(freedom, share) * math.sqrt(between + within))
