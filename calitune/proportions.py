"""Confidence intervals of proportions, and design effects for rows that are clustered in groups."""

import math

import numpy as np
from scipy.special import gammaincinv, ndtri, stdtrit

ALPHA = 0.05  # intervals are 95%
FEW_EVENTS = 3  # up to here, Wilson's interval covers too seldom

Interval = tuple[float, float]


def proportion_interval(
    hits: np.ndarray, groups: np.ndarray | None = None, alpha: float = ALPHA
) -> Interval:
    """Wilson's interval of the mean of (N,) booleans, at the groups' effective sample size."""
    return wilson(float(hits.mean()), _effective_rows(hits, groups, alpha), alpha)


def wilson(proportion: float, rows: float, alpha: float = ALPHA) -> Interval:
    """Wilson's score interval, modified near 0 and 1 (Brown, Cai and DasGupta, 2001)."""
    return _lower_end(proportion, rows, alpha), 1 - _lower_end(1 - proportion, rows, alpha)


def _lower_end(proportion: float, rows: float, alpha: float) -> float:
    if proportion == 0:
        return 0.0
    z = ndtri(1 - alpha / 2)
    centre = proportion + z**2 / (2 * rows)
    half = z * math.sqrt(proportion * (1 - proportion) / rows + z**2 / (4 * rows**2))
    end = (centre - half) / (1 + z**2 / rows)
    events = proportion * rows
    if events <= FEW_EVENTS + 1e-9:  # Wilson's end is too high there; Poisson's is not
        end = min(end, gammaincinv(events, alpha) / rows)
    return max(float(end), 0.0)


def rows_without_a_mistake(target: float) -> int:
    """The fewest rows, all correct, for which Wilson's lower bound on accuracy reaches `target`."""
    return math.ceil(ndtri(1 - ALPHA / 2) ** 2 * target / (1 - target))


def _effective_rows(hits: np.ndarray, groups: np.ndarray | None, alpha: float) -> float:
    """The effective sample size: how many independent rows would be as precise as these."""
    rows = len(hits)
    group = numbered(groups, rows)
    effective = rows / design_effect(hits, group)
    if hits.all() or not hits.any() or group.max() + 1 in (1, rows):
        return effective
    # Few groups give their variance only roughly (Korn and Graubard, 1998).
    return effective * (t_critical(rows, alpha) / t_critical(effective_groups(group), alpha)) ** 2


def design_effect(hits: np.ndarray, group: np.ndarray) -> float:
    """The design effect of a proportion: how many of these rows are worth one independent row.

    The measured effect is shrunk towards a prior in which a group's rows are copies of each other.
    The prior weighs as much as one of the groups that have the rarer outcome, since only those show
    how it clusters. So without a mistake to judge by, a whole group is worth one row.
    """
    rows, units, proportion = len(hits), int(group.max()) + 1, float(hits.mean())
    prior = typical_size(group)
    if proportion in (0, 1) or units in (1, rows):
        return prior
    deviations = np.bincount(group, hits - proportion)
    variance = float(deviations @ deviations) * units / (units - 1)
    measured = max(variance / (rows * proportion * (1 - proportion)), 1)
    informative = len(np.unique(group[hits if proportion < 0.5 else ~hits]))
    return (informative * measured + prior) / (informative + 1)


def effective_groups(group: np.ndarray) -> float:
    """The effective number of equal-sized groups; at least the 2 that a variance needs."""
    return max(len(group) / typical_size(group), 2)


def t_critical(units: float, alpha: float = ALPHA) -> float:
    """The two-sided critical value of Student's t for a sample of `units` values."""
    return float(stdtrit(units - 1, 1 - alpha / 2))


def numbered(groups: np.ndarray | None, rows: int) -> np.ndarray:
    """(N,) each row's group, from 0 with no gaps. Without groups, each row is its own."""
    return np.arange(rows) if groups is None else np.unique(groups, return_inverse=True)[1]


def among(groups: np.ndarray | None, mask: np.ndarray) -> np.ndarray | None:
    return None if groups is None else groups[mask]


def of_cells(groups: np.ndarray | None, mask: np.ndarray) -> np.ndarray:
    """The group of each cell in the (N, K) `mask`. The cells of one row always share a group."""
    return np.asarray(numbered(groups, len(mask))[np.nonzero(mask)[0]])


def independent_units(groups: np.ndarray | None, rows: int) -> int:
    return rows if groups is None else len(np.unique(groups))


def typical_size(group: np.ndarray) -> float:
    """The mean, over rows, of the size of a row's group."""
    sizes = np.bincount(group)
    return float(sizes @ sizes / len(group))


def intraclass_correlation(values: np.ndarray, group: np.ndarray) -> float:
    """The correlation between two rows of one group, from 0 to 1; 1 where nothing shows it."""
    centred = values - values.mean()
    pairs = len(group) * (typical_size(group) - 1)
    if pairs == 0 or not centred.any():
        return 1.0
    totals = np.bincount(group, centred)
    covariance = (totals @ totals - centred @ centred) / pairs
    return float(np.clip(covariance / centred.var(), 0, 1))


def kish_design_effect(group: np.ndarray, correlation: float) -> float:
    """Kish's design effect, from the groups' sizes and their intraclass correlation."""
    return 1 + (typical_size(group) - 1) * correlation
