"""The thresholds that validation supports for accuracy, misses and prediction sets."""

import math
from itertools import takewhile

import numpy as np

from calitune import proportions
from calitune.proportions import among

REFERRAL_CANDIDATES = 100
MARGIN = 3  # standard errors by which a threshold that is not shown aims above its target
ESTIMATE_SPENDS = 0.4  # of a bound on misses; few rows give only a rough temperature


def referral_threshold(
    confidence: np.ndarray,
    chances: np.ndarray,
    hits: np.ndarray,
    groups: np.ndarray | None,
    target: float,
) -> tuple[float | None, bool]:
    """The least confidence for `target` accuracy, and whether the `hits` show that it holds.

    `chances` are the calibrated probabilities that the answers are right. They alone give a first
    threshold, with a margin. If Wilson's interval there lies above the target, the threshold falls
    for as long as it does: tests in a fixed sequence are together wrong no more often than one.
    Otherwise the threshold is an estimate: the hits have that margin too, or every answer has the
    target's probability and the hits agree.
    """
    if not len(confidence):
        return None, False
    thresholds, allowed = candidate_thresholds(confidence, REFERRAL_CANDIDATES), 1 - target
    kept = confidence >= thresholds[:, None]
    counts = kept.sum(axis=1)
    units = counts / proportions.typical_size(proportions.numbered(groups, len(hits)))
    aims = np.maximum(allowed / 2, allowed - MARGIN * np.sqrt(allowed * target / units))
    expected, observed = ((kept * errors).sum(axis=1) / counts for errors in (1 - chances, ~hits))

    def is_shown(step: int) -> bool:
        rows = kept[step]
        return proportions.proportion_interval(hits[rows], among(groups, rows))[0] >= target

    promising = np.flatnonzero(expected <= aims)
    if shown := list(takewhile(is_shown, range(promising[0], -1, -1) if len(promising) else ())):
        return float(thresholds[shown[-1]]), True
    has_margin = (expected <= aims) & (observed <= aims)
    estimated = thresholds[has_margin | ((thresholds >= target) & (observed <= allowed))]
    return (float(estimated[0]) if len(estimated) else None), False


def miss_thresholds(
    probabilities: np.ndarray,
    truth: np.ndarray,
    at_risk: np.ndarray,
    groups: np.ndarray | None,
    bounds: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """(K,) the probability below which each class is ruled out, and whether that is an estimate.

    A row of a class is missed if it is `at_risk` and ruled out. On average at most the class's
    bound is, by the conformal rank. Where a class has too few rows for that, its threshold is the
    one below which a part of that much of its calibrated probability lies. Without a bound it is
    NaN. The first three arguments are (N, K).
    """
    thresholds, few = np.full(len(bounds), np.nan), []
    for k in np.flatnonzero(~np.isnan(bounds)):
        rows = truth[:, k] == 1
        scores = np.where(at_risk[rows, k], probabilities[rows, k], 1.0)
        found = conformal_threshold(scores, among(groups, rows), 1 - bounds[k], interpolates=True)
        thresholds[k] = np.nan if found is None else found
        few += [k] * (found is None)

    curves, levels = {}, []
    for k in few:
        order = np.argsort(np.where(at_risk[:, k], probabilities[:, k], np.inf))[
            : at_risk[:, k].sum()
        ]
        used = np.cumsum(probabilities[order, k]) / (probabilities[:, k].sum() * bounds[k] + 1e-300)
        curves[k] = used, np.append(probabilities[order, k], 1.0)
        levels += used[truth[order, k] == 1].tolist()
    # Calibration may be poor for rare classes, so together their own rows must keep the bounds too.
    units = (
        proportions.independent_units(among(groups, rows), rows.sum()) for rows in truth.T[few] == 1
    )
    tolerated = int(bounds[few] @ list(units))
    level = min([ESTIMATE_SPENDS, *sorted(levels)[tolerated : tolerated + 1]])
    for k, (used, values) in curves.items():
        thresholds[k] = values[used.searchsorted(level)]
    # Slightly lower, so that rounding cannot rule out the rows that lie on a threshold.
    return thresholds * (1 - 1e-6), np.isin(np.arange(len(bounds)), few)


def candidate_thresholds(confidence: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` rising thresholds that keep evenly spaced proportions of the rows."""
    return np.unique(np.sort(confidence)[np.arange(count) * len(confidence) // count])


def conformal_threshold(
    values: np.ndarray, groups: np.ndarray | None, proportion: float, interpolates: bool = False
) -> float | None:
    """The split-conformal quantile: the highest threshold that `proportion` of new values reach.

    Rounding its rank down makes it stricter than was asked, so it `interpolates` if told to.
    """
    if len(values) < rows_for(proportion):
        return None
    ordered = np.sort(values)
    group = proportions.numbered(groups, len(values))
    ranks = np.searchsorted(ordered, values)
    correlation, units = proportions.intraclass_correlation(ranks, group), group.max() + 1
    # Few groups understate their correlation, so it is shrunk towards 1 by the weight of one more.
    block = proportions.kish_design_effect(group, (units * correlation + 1) / (units + 1))
    # A new value is equally likely to fall in each of the n + 1 gaps between the sorted ones.
    # Grouped rows, the new one included, fall together in blocks the size of the design effect.
    rank, rest = divmod((len(values) + block) * (1 - proportion) - (block - 1) + 1e-9, 1)
    if rank < 1:
        return None
    low, high = ordered[np.minimum([int(rank) - 1, int(rank)], len(values) - 1)]
    return float(low ** (1 - rest) * high**rest if interpolates else low)


def rows_for(proportion: float) -> int:
    """The fewest independent values from which `conformal_threshold` gives one."""
    return max(math.ceil(proportion / (1 - proportion) - 1e-9), 1)
