"""The thresholds that validation supports for referral, prediction sets and sensitivity."""

import math

import numpy as np
from scipy.special import expit, stdtrit

from calitune import proportions
from calitune.proportions import among

REFERRAL_CANDIDATES = 100
FEWEST_POSITIVE_GROUPS = 3


def referral_threshold(
    confidence: np.ndarray, hits: np.ndarray, groups: np.ndarray | None, target: float
) -> float | None:
    """The lowest confidence above which accuracy's interval lies wholly at or over `target`."""
    for threshold in candidate_thresholds(confidence, REFERRAL_CANDIDATES):
        kept = confidence >= threshold
        # Multiple testing: small subsets pass by luck most easily, so they get a stricter alpha.
        alpha = proportions.ALPHA * math.sqrt(kept.mean())
        low, _ = proportions.proportion_interval(hits[kept], among(groups, kept), alpha)
        if low >= target:
            return float(threshold)
    return None


def candidate_thresholds(confidence: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` rising thresholds that keep evenly spaced proportions of the rows."""
    return np.unique(np.sort(confidence)[np.arange(count) * len(confidence) // count])


def conformal_threshold(
    values: np.ndarray, groups: np.ndarray | None, proportion: float
) -> float | None:
    """The split-conformal quantile: the highest threshold that `proportion` of new values reach."""
    if len(values) < rows_for(proportion):
        return None
    ordered = np.sort(values)
    group = proportions.numbered(groups, len(values))
    ranks = np.searchsorted(ordered, values)
    block = proportions.kish_design_effect(group, proportions.intraclass_correlation(ranks, group))
    # A new value is equally likely to fall in each of the n + 1 gaps between the sorted ones.
    # Grouped rows, the new one included, fall together in blocks the size of the design effect.
    rank = math.floor((len(values) + block) * (1 - proportion) - (block - 1) + 1e-9)
    return float(ordered[min(rank, len(values)) - 1]) if rank >= 1 else None


def rows_for(proportion: float) -> int:
    """The fewest independent values from which `conformal_threshold` gives one."""
    return max(math.ceil(proportion / (1 - proportion) - 1e-9), 1)


def sensitivity_threshold(
    log_odds: np.ndarray, groups: np.ndarray | None, target: float
) -> float | None:
    """The probability threshold for `target` sensitivity, from the positive rows' log odds."""
    units = proportions.independent_units(groups, len(log_odds))
    if len(log_odds) < rows_for(target) or units < min(FEWEST_POSITIVE_GROUPS, rows_for(target)):
        return None
    if units < rows_for(target):
        least = _normal_bound(log_odds, proportions.numbered(groups, len(log_odds)), target)
    else:
        ranked = conformal_threshold(log_odds, groups, target)
        least = log_odds.min() if ranked is None else ranked
    # Slightly lower, so that rounding cannot drop the rows that lie on the threshold.
    return float(expit(least)) * (1 - 1e-12)


def _normal_bound(values: np.ndarray, group: np.ndarray, proportion: float) -> float:
    """Student's lower prediction bound, at level `proportion`, for a row of a new group.

    It assumes normal random group effects, and uses Satterthwaite's degrees of freedom. A conformal
    quantile cannot go below the lowest of a few groups, and a new group often lies there.
    """
    sizes = np.bincount(group)
    means = np.bincount(group, values) / sizes
    units, within_df = len(sizes), len(values) - len(sizes)
    between = means.var(ddof=1) * (1 + 1 / units)
    # The groups' means already hold a part of the variance within groups.
    within = ((values - means[group]) ** 2).sum() / within_df * (1 - (1 / sizes).mean())
    if between + within == 0:
        return float(values.min())
    df = (between + within) ** 2 / (between**2 / (units - 1) + within**2 / within_df)
    return float(means.mean() - stdtrit(df, proportion) * math.sqrt(between + within))
