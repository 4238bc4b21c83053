"""The interval of a mean, which holds on few rows, rare events and few groups.

A plain bootstrap can only redraw what it has seen: from 50 rows without a mistake, it is sure that
there are none. This is the Bayesian bootstrap with one unseen row added, as low as a row can be for
the lower end and as high for the upper (Gaffke, 2005; Learned-Miller and Thomas, 2019). For a
share of independent rows, that is Clopper and Pearson's exact interval.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from calitune.calibration import shares
from calitune.calibration.shares import Interval

SEED = 0  # fixed, so that an interval moves only when the logits do
CHUNK = 1_000_000  # random numbers at a time
FEWEST_UNITS = 10


@dataclass(frozen=True)
class Mean:
    """A score as a weighted mean over rows."""

    values: np.ndarray  # (N,)
    unseen: Interval  # how low and how high the value of a row that was not drawn could be
    weights: np.ndarray | None = None  # (N,)
    limits: Interval = (0.0, 1.0)  # of the score itself

    @property
    def row_weights(self) -> np.ndarray:
        return np.ones(len(self.values)) if self.weights is None else self.weights

    @property
    def value(self) -> float:
        return float(np.clip(np.average(self.values, weights=self.weights), *self.limits))


class Bootstrap:
    """Seeded resamples of one split: of its groups where it has them, else of its rows.

    `hits`, (N,) booleans, show how many rows go wrong together. Without them, one is assumed.
    """

    def __init__(
        self, groups: np.ndarray | None, rows: int, resamples: int, hits: np.ndarray | None = None
    ) -> None:
        self.group = shares.numbered(groups, rows)
        self.units = int(self.group.max()) + 1
        self.grouped = self.units < rows
        self.resamples = resamples
        self.clump = 1.0 if hits is None else shares.clumping(hits, self.group)

    @property
    def too_few(self) -> str | None:
        """Why these rows give no interval, if they do not."""
        if self.units >= FEWEST_UNITS:
            return None
        return f"there are fewer than {FEWEST_UNITS} {'groups' if self.grouped else 'rows'}"

    def intervals(self, means: Sequence[Mean]) -> list[Interval]:
        """Several at once, since drawing the resamples is most of the work."""
        by_unit = [self._by_unit(mean) for mean in means]
        sums, unseen = self.sums(np.hstack(by_unit))
        by_mean = np.hsplit(sums, len(means))
        return [self._ends(*parts, unseen) for parts in zip(means, by_unit, by_mean, strict=True)]

    def _by_unit(self, mean: Mean) -> np.ndarray:
        """(units, 2) each unit's summed deviation from the mean, and its weight."""
        deviations = mean.row_weights * (mean.values - mean.value)
        return np.column_stack([np.bincount(self.group, x) for x in (deviations, mean.row_weights)])

    def _ends(
        self, mean: Mean, by_unit: np.ndarray, sums: np.ndarray, unseen: np.ndarray
    ) -> Interval:
        deviations, sizes = by_unit.T
        clump = min(self.clump * mean.row_weights.max(), sizes.max())
        # The unseen unit is a clump of extreme rows, or the most extreme group if that pulls more.
        lowest = min(clump * (mean.unseen[0] - mean.value), deviations.min())
        highest = max(clump * (mean.unseen[1] - mean.value), deviations.max())
        deviation, weight = sums[:, 0], sums[:, 1] + unseen * clump
        down = np.quantile((deviation + unseen * lowest) / weight, self.tail())
        up = np.quantile((deviation + unseen * highest) / weight, 1 - self.tail())
        low, high = np.clip([mean.value + min(down, 0), mean.value + max(up, 0)], *mean.limits)
        return float(low), float(high)

    def sums(self, by_unit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each resample's weighted sums of a (units, M) table, and its unseen unit's weight."""
        parts = [(weights[:, 1:] @ by_unit, weights[:, 0].copy()) for weights in self._weights()]
        sums, unseen = zip(*parts, strict=True)
        return np.concatenate(sums), np.concatenate(unseen)

    def tail(self) -> float:
        """The share of resamples beyond each end; less for few groups (Hesterberg, 2015)."""
        if not self.grouped:
            return shares.ALPHA / 2
        units = shares.even_units(self.group)
        return float(ndtr(-shares.student(units) * math.sqrt(units / (units - 1))))

    def _weights(self) -> Iterator[np.ndarray]:
        rng = np.random.default_rng(SEED)
        step = max(CHUNK // self.units, 1)
        for done in range(0, self.resamples, step):
            yield rng.standard_exponential((min(step, self.resamples - done), self.units + 1))
