"""95% intervals and paired verdicts. Rows of one group are not independent, so groups count."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from calitune.calibration.scores import mean
from calitune.calibration.temperature import nll_derivatives

Z = 1.959963984540054
TAILS = (0.025, 0.975)
SEED = 0  # fixed, so that an interval moves only when the logits do

Interval = tuple[float, float]


def wilson(share: float, rows: float) -> Interval:
    centre = share + Z**2 / (2 * rows)
    half = Z * math.sqrt(share * (1 - share) / rows + Z**2 / (4 * rows**2))
    scale = 1 + Z**2 / rows
    return max((centre - half) / scale, 0.0), min((centre + half) / scale, 1.0)


def accuracy_interval(correct: np.ndarray, groups: np.ndarray | None = None) -> Interval:
    return wilson(float(correct.mean()), _effective_rows(correct, groups))


def _effective_rows(correct: np.ndarray, groups: np.ndarray | None) -> float:
    """How many independent rows would measure this accuracy as precisely as the groups do."""
    rows = len(correct)
    if groups is None:
        return rows
    group = _numbered(groups, rows)
    sizes = np.bincount(group)
    share = float(correct.mean())
    if share in (0, 1) or len(sizes) == 1:
        # Nothing shows how alike a group's rows are, so take them to be copies.
        return float(rows**2 / (sizes @ sizes))
    deviations = np.bincount(group, correct - share)
    variance = deviations @ deviations / rows**2 * len(sizes) / (len(sizes) - 1)
    independent = share * (1 - share) / rows
    return float(rows * independent / max(variance, independent))


def independent_units(rows: int, groups: np.ndarray | None) -> int:
    return rows if groups is None else len(np.unique(groups))


def _numbered(groups: np.ndarray | None, rows: int) -> np.ndarray:
    return np.arange(rows) if groups is None else np.unique(groups, return_inverse=True)[1]


@dataclass(frozen=True)
class Comparison:
    """A paired difference on the same rows, new less old."""

    verdict: Literal["better", "worse", "cannot tell"]
    difference: float
    interval: Interval


class Bootstrap:
    """Seeded resamples of one split: of its groups where it has them, else of its rows."""

    def __init__(self, rows: int, groups: np.ndarray | None, resamples: int) -> None:
        self.group = _numbered(groups, rows)
        self.units = int(self.group.max()) + 1
        self.resamples = resamples

    def weights(self) -> Iterator[np.ndarray]:
        """For each resample, how often it drew each row."""
        rng = np.random.default_rng(SEED)
        for _ in range(self.resamples):
            drawn = np.bincount(rng.integers(self.units, size=self.units), minlength=self.units)
            yield drawn[self.group].astype(np.float64)

    def draws(self, scores: Callable[[np.ndarray], dict[str, float]]) -> dict[str, np.ndarray]:
        """Each named score's value in every resample."""
        results = [scores(weights) for weights in self.weights()]
        return {name: np.array([result[name] for result in results]) for name in results[0]}

    def compare(self, new: np.ndarray, old: np.ndarray, *, higher_is_better: bool) -> Comparison:
        """Compare two (N,) scores row by row."""
        differences = new.astype(np.float64) - old
        low, high = percentiles(np.array([mean(differences, w) for w in self.weights()]))
        difference = float(differences.mean())
        if low <= 0 <= high or not self._survives_sign_flips(differences):
            return Comparison("cannot tell", difference, (low, high))
        better = (difference > 0) == higher_is_better
        return Comparison("better" if better else "worse", difference, (low, high))

    def _survives_sign_flips(self, differences: np.ndarray) -> bool:
        """Whether swapping the two sides at random seldom gives so large a difference.

        A bootstrap is too sure when few rows differ: it calls four wins and no loss a result,
        which a coin gives one time in eight. For accuracy this is McNemar's test.
        """
        totals = np.bincount(self.group, differences)
        totals = totals[np.abs(totals) > 1e-12]
        rng = np.random.default_rng(SEED)
        signs = (np.sign(rng.random(len(totals)) - 0.5) for _ in range(self.resamples))
        flipped = np.abs([totals @ sign for sign in signs])
        return bool((flipped >= abs(totals.sum()) * (1 - 1e-9)).mean() < 2 * TAILS[0])

    def temperature_interval(
        self, logits: np.ndarray, labels: np.ndarray, temperature: float
    ) -> tuple[float, float | None]:
        """The percentile interval of T refitted on each resample; 0 or None for an open end.

        Nothing is refitted. A resample's slope of NLL is a weighted mean of the rows' slopes, so
        those are tabulated once over β. Every slope rises with β, so a percentile of the
        resamples' roots is the root of a percentile of their slopes.
        """
        # Dense around the fit, and reaching a thousand times either way.
        log_betas = np.sinh(np.linspace(-5, 5, 41)) / 10 - math.log(temperature)
        table = np.stack([nll_derivatives(logits, labels, math.exp(b))[0] for b in log_betas])
        slopes = np.array([table @ weights / weights.sum() for weights in self.weights()])
        lower, upper = np.quantile(slopes, TAILS, axis=0)

        def root(curve: np.ndarray) -> float:
            return math.exp(-np.interp(0, curve, log_betas))

        return root(lower) if lower[-1] > 0 else 0.0, root(upper) if upper[0] < 0 else None


def percentiles(draws: np.ndarray) -> Interval:
    low, high = np.quantile(draws, TAILS)
    return float(low), float(high)
