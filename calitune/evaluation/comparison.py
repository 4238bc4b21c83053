"""The paired significance test of two sets of results on the same rows.

It is the Bayesian bootstrap of `intervals.py` on the paired differences. The verdict, the interval
and the p-value are read from the same resamples, so they cannot disagree.
"""

import math

import numpy as np

from calitune.core.outputs import Outputs
from calitune.evaluation.intervals import CHUNK, FEWEST_UNITS, SEED
from calitune.evaluation.metrics import results_of
from calitune.evaluation.stored import Comparison
from calitune.proportions import ALPHA, numbered

FEWEST_BEYOND = 25  # resamples outside the interval, however small alpha is
CHEAP = 200_000  # so many random numbers take a few milliseconds


def compare_models(new: Outputs, old: Outputs, resamples: int = 1000) -> Comparison:
    """Two models on the same rows, by accuracy or, for multi-label, mean average precision."""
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
    alpha: float = ALPHA,
) -> Comparison:
    """Compare two (N,) scores row by row: booleans for hits, or numbers such as losses.

    `unseen` is a difference that a row could show although none here does. For hits without
    groups, the p-value is that of McNemar's exact test, to about two digits.
    """
    differences = (new.astype(np.float64) - old).round(12)
    group = numbered(groups, len(differences))
    totals, sizes = np.bincount(group, differences), np.bincount(group)

    # Add one worst-case group, of either sign, so that a few groups that agree prove nothing.
    of_hits = new.dtype == bool and old.dtype == bool
    magnitudes = np.abs(totals)  # weighted by themselves, so that many tiny ones count for little
    typical = np.average(magnitudes, weights=magnitudes) if totals.any() else float(of_hits)
    extremes = min(totals.min(), -typical, unseen), max(totals.max(), typical, unseen)
    at_least = max(resamples, math.ceil(FEWEST_BEYOND / alpha))
    lows, highs = _resampled_means(totals, sizes, extremes, at_least)

    # The observed rows count as one more resample, on the side of no difference.
    draws = len(lows) + 1
    beyond = math.floor(alpha / 2 * draws)
    low, high = np.sort(lows)[beyond - 1], np.sort(highs)[-beyond]
    past_zero = 1 + min((lows <= 0).sum(), (highs >= 0).sum())

    verdict = "cannot tell"
    if low > 0 or high < 0:
        verdict = "better" if (low > 0) == higher_is_better else "worse"
    interval = np.clip([low, high], -1, 1) if of_hits else (low, high)
    return Comparison.model_validate(
        {
            "verdict": verdict,
            "difference": differences.mean(),
            "interval": tuple(interval) if len(totals) >= FEWEST_UNITS else None,
            "p_value": min(2 * past_zero / draws, 1.0),
        }
    )


def _resampled_means(
    totals: np.ndarray, sizes: np.ndarray, extremes: tuple[float, float], at_least: int
) -> tuple[np.ndarray, np.ndarray]:
    """The mean difference in each resample, with the unseen group's total at either extreme."""
    # Identical groups share one gamma draw. Hits differ by -1, 0 or 1, so their draws are cheap.
    kinds, counts = np.unique(np.column_stack([totals, sizes]), axis=0, return_counts=True)
    resamples = max(at_least, CHEAP // len(kinds))
    rng, step = np.random.default_rng(SEED), max(CHUNK // len(kinds), 1)
    shapes = [(min(step, resamples - done), len(kinds)) for done in range(0, resamples, step)]
    total, rows = np.vstack([rng.standard_gamma(counts, shape) @ kinds for shape in shapes]).T
    weight = rng.standard_exponential(resamples)
    lows, highs = ((total + weight * end) / (rows + weight * sizes.mean()) for end in extremes)
    return lows, highs
