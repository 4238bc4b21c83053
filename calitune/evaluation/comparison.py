"""The one test of whether two sets of results on the same rows differ significantly."""

import numpy as np

from calitune.calibration.proportions import ALPHA
from calitune.core.outputs import Outputs
from calitune.evaluation.intervals import CHUNK, SEED, Bootstrap, Mean
from calitune.evaluation.metrics import results_of
from calitune.evaluation.stored import Comparison

ENUMERATED = 13  # up to this many groups that differ, every way of swapping them is tried
RANDOM_SWAPS = 4999


def compare_models(new: Outputs, old: Outputs, resamples: int = 1000) -> Comparison:
    """Two models on the same rows, by accuracy or, with several labels, mean average precision."""
    by_row = results_of(new).main_score_by_row(), results_of(old).main_score_by_row()
    return compare(*by_row, old.groups, higher_is_better=True, resamples=resamples)


def compare(
    new: np.ndarray,
    old: np.ndarray,
    groups: np.ndarray | None,
    *,
    higher_is_better: bool,
    resamples: int = 1000,
    unseen: float = 0.0,
) -> Comparison:
    """Compare two (N,) scores row by row: booleans for hits, or numbers such as losses.

    `unseen` is a difference that a row could show although none here does.
    """
    differences = new.astype(np.float64) - old
    of_hits = new.dtype == bool and old.dtype == bool
    bootstrap = Bootstrap(groups, len(differences), resamples)
    p_value = permutation_test(np.bincount(bootstrap.group, differences))
    significant = p_value < ALPHA

    extremes = (-1.0, 1.0) if of_hits else (min(unseen, 0.0), max(unseen, 0.0))
    limits = extremes if of_hits else (-np.inf, np.inf)
    if interval := bootstrap.interval(Mean(differences, extremes, limits=limits)):
        # Losses are lopsided: many small gains pass the test even if rare mistakes undo them.
        significant = significant and (of_hits or not interval[0] <= 0 <= interval[1])

    difference = float(differences.mean())
    verdict = "cannot tell"
    if significant:
        verdict = "better" if (difference > 0) == higher_is_better else "worse"
    return Comparison.model_validate(
        {"verdict": verdict, "difference": difference, "interval": interval, "p_value": p_value}
    )


def permutation_test(totals: np.ndarray) -> float:
    """How often swapping the two sides of whole groups at random gives so large a difference.

    `totals` has each group's summed difference. For hits without groups this is McNemar's exact
    test. Only many totals that are not whole numbers need a seeded sample of the swaps.
    """
    totals = totals[np.abs(totals) > 1e-12]
    observed = abs(totals.sum()) * (1 - 1e-9)
    if observed == 0:
        return 1.0
    sizes = np.abs(totals)
    if (sizes == sizes.round()).all() and sizes.sum() <= CHUNK:
        chances = _chances_of_sums(sizes.astype(int))
        differences = 2 * np.arange(len(chances)) - sizes.sum()
        return min(float(chances[np.abs(differences) >= observed].sum()), 1.0)
    if len(sizes) <= ENUMERATED:
        every_way = (np.arange(2 ** len(sizes))[:, None] >> np.arange(len(sizes))) & 1
        return float((np.abs(2 * every_way @ sizes - sizes.sum()) >= observed).mean())

    rng = np.random.default_rng(SEED)
    step = max(CHUNK // len(sizes), 1)
    as_large = 1  # the observed arrangement counts too
    for done in range(0, RANDOM_SWAPS, step):
        swapped = rng.integers(2, size=(min(step, RANDOM_SWAPS - done), len(sizes)), dtype=bool)
        as_large += int((np.abs(2 * (swapped @ sizes) - sizes.sum()) >= observed).sum())
    return as_large / (RANDOM_SWAPS + 1)


def _chances_of_sums(sizes: np.ndarray) -> np.ndarray:
    """The distribution of a sum that takes each of the whole numbers with probability one half."""
    chances = np.zeros(sizes.sum() + 1)
    chances[0] = 1.0
    for size in sizes:
        chances[size:] += chances[:-size].copy()
        chances /= 2
    return chances
