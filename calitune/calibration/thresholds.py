"""The thresholds that validation supports for referral, prediction sets and sensitivity."""

import math

import numpy as np
from scipy.special import expit, stdtrit

from calitune.calibration import proportions
from calitune.calibration.by_label import can_be_fitted
from calitune.calibration.decisions import decide
from calitune.calibration.proportions import among
from calitune.calibration.rules import EVEN_ODDS
from calitune.calibration.stored import NO_THRESHOLDS, Calibration, Thresholds
from calitune.core.outputs import Outputs
from calitune.core.task import UNKNOWN, MultiLabel

REFERRAL_CANDIDATES = 100
FEWEST_POSITIVE_GROUPS = 3


def choose_thresholds(calibration: Calibration, val: Outputs) -> Thresholds:
    """Thresholds for the calibration's temperature, offsets, rule and targets."""
    if isinstance(val.task, MultiLabel):
        return _for_each_label(calibration, val)
    targets, groups = calibration.decision, val.groups
    sensitivity = None if calibration.positive is None else _sensitivity(calibration, val)
    # Referral judges the labels that the rule gives, and the rule may need that threshold.
    labelling = calibration.replace(thresholds=NO_THRESHOLDS.replace(sensitivity=sensitivity))
    decisions = decide(labelling, val.task, val.logits)
    referral = None
    if calibration.rule.is_supported(labelling.thresholds):
        hits = decisions.labels == val.targets
        referral = referral_threshold(decisions.confidence, hits, groups, targets.target_accuracy)

    of_truth = decisions.probabilities[np.arange(len(val)), val.targets]
    overall = conformal_threshold(of_truth, groups, targets.coverage)
    by_class = None if overall is None else _by_class(of_truth, val, targets.coverage)
    return Thresholds(
        referral=referral, conformal=overall, sensitivity=sensitivity, conformal_by_class=by_class
    )


def _for_each_label(calibration: Calibration, val: Outputs) -> Thresholds:
    by_rule = calibration.rule.label_thresholds(
        np.array(calibration.frequencies), lambda: label_sensitivities(calibration, val)
    )
    present = np.where(can_be_fitted(val.targets), by_rule, EVEN_ODDS)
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
    return thresholds.replace(referral=referral)


def label_sensitivities(calibration: Calibration, val: Outputs) -> np.ndarray:
    """Each label's least probability for the target sensitivity, where its rows support one."""
    log_odds = calibration.shifted(val.logits.astype(np.float64)) / calibration.temperature
    target, groups = calibration.decision.target_sensitivity, val.groups
    columns = zip(log_odds.T, val.targets.T == 1, can_be_fitted(val.targets), strict=True)
    thresholds = [
        sensitivity_threshold(values[rows], among(groups, rows), target) if fitted else None
        for values, rows, fitted in columns
    ]
    return np.array(thresholds, dtype=float)


def referral_threshold(
    confidence: np.ndarray, hits: np.ndarray, groups: np.ndarray | None, target: float
) -> float | None:
    """The lowest confidence above which accuracy's interval lies wholly at or over `target`."""
    for threshold in candidate_thresholds(confidence, REFERRAL_CANDIDATES):
        kept = confidence >= threshold
        # Among many tries, a small set of rows is the likeliest to pass by luck.
        alpha = proportions.ALPHA * math.sqrt(kept.mean())
        low, _ = proportions.share_interval(hits[kept], among(groups, kept), alpha)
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
    group = proportions.numbered(groups, len(values))
    ranks = np.searchsorted(ordered, values)
    block = proportions.kish_design_effect(group, proportions.intraclass_correlation(ranks, group))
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
    positive, target = calibration.positive, calibration.decision.target_sensitivity
    assert positive is not None
    rows = val.targets == positive
    logits = calibration.shifted(val.logits[rows].astype(np.float64)) / calibration.temperature
    log_odds = logits[:, positive] - logits[:, 1 - positive]
    return sensitivity_threshold(log_odds, among(val.groups, rows), target)


def sensitivity_threshold(
    log_odds: np.ndarray, groups: np.ndarray | None, target: float
) -> float | None:
    """The probability that a share `target` of new positive rows reach, from those at hand."""
    units = proportions.independent_units(groups, len(log_odds))
    if len(log_odds) < rows_for(target) or units < min(FEWEST_POSITIVE_GROUPS, rows_for(target)):
        return None
    if units < rows_for(target):
        least = _normal_bound(log_odds, proportions.numbered(groups, len(log_odds)), target)
    else:
        ranked = conformal_threshold(log_odds, groups, target)
        least = log_odds.min() if ranked is None else ranked
    # A hair lower, so that rounding cannot drop the rows that lie on the threshold.
    return float(expit(least)) * (1 - 1e-12)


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
