"""Bootstrap confidence intervals of means, which hold on few rows, rare events and few groups.

A plain bootstrap can only redraw what it has seen: from 50 rows without a mistake, it is sure that
there are none. This is the Bayesian bootstrap with one unseen row added, as low as a row can be for
the lower end and as high for the upper (Gaffke, 2005; Learned-Miller and Thomas, 2019). For a
proportion of independent rows, that is Clopper and Pearson's exact interval.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy.special import ndtr

from calitune import proportions
from calitune.calibration.temperature import nll_derivatives
from calitune.core.outputs import Outputs
from calitune.evaluation.stored import Estimate, Proportion, TargetCheck, TargetVerdict
from calitune.proportions import Interval

SEED = 0  # fixed, so that an interval moves only when the logits do
CHUNK = 1_000_000  # random numbers at a time
FEWEST_UNITS = 10
MOST_KEPT = 20_000_000  # random numbers
REACH = math.log(1000)  # beyond 1000 times the fit, an end of the temperature's interval is open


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

    @cached_property
    def value(self) -> float:
        return float(np.clip(np.average(self.values, weights=self.weights), *self.limits))


# A mean's interval is bootstrapped here; an estimate and a proportion bring their own.
Figure = Mean | Estimate | Proportion


class Bootstrap:
    """Seeded resamples of one split: of its groups where it has them, else of its rows.

    A unit is such a group or row. `hits`, (N,) booleans, give the design effect; the default is 1.
    """

    def __init__(
        self, groups: np.ndarray | None, rows: int, resamples: int, hits: np.ndarray | None = None
    ) -> None:
        self.group = proportions.numbered(groups, rows)
        self.units = int(self.group.max()) + 1
        self.grouped = self.units < rows
        self.resamples = resamples
        self.design_effect = 1.0 if hits is None else proportions.design_effect(hits, self.group)

    @property
    def too_few(self) -> str | None:
        """Why these rows give no interval, if they do not."""
        if self.units >= FEWEST_UNITS:
            return None
        return f"there are fewer than {FEWEST_UNITS} {'groups' if self.grouped else 'rows'}"

    def intervals_of(self, figures: Mapping[str, Figure | None]) -> dict[str, Interval | None]:
        """The interval of each figure that can have one; None where these rows are too few."""
        means = {name: each for name, each in figures.items() if isinstance(each, Mean)}
        own = {
            name: None if self.too_few and isinstance(each, Estimate) else each.interval
            for name, each in figures.items()
            if isinstance(each, Estimate | Proportion) and each.interval
        }
        if self.too_few:
            return own | dict.fromkeys(means)
        return own | dict(zip(means, self.intervals(list(means.values())), strict=True))

    def interval(self, mean: Mean) -> Interval | None:
        return None if self.too_few else self.intervals([mean])[0]

    def intervals(self, means: Sequence[Mean]) -> list[Interval]:
        """Each mean's interval, from shared resamples, since drawing them is most of the work."""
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
        cluster = min(self.design_effect * mean.row_weights.max(), sizes.max())
        # Add one worst-case cluster, sized by the design effect. An observed group may be worse.
        lowest = min(cluster * (mean.unseen[0] - mean.value), deviations.min())
        highest = max(cluster * (mean.unseen[1] - mean.value), deviations.max())
        deviation, weight = sums[:, 0], sums[:, 1] + unseen * cluster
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
        """The proportion of resamples beyond each end; less for few groups (Hesterberg, 2015)."""
        if not self.grouped:
            return proportions.ALPHA / 2
        units = proportions.effective_groups(self.group)
        return float(ndtr(-proportions.t_critical(units) * math.sqrt(units / (units - 1))))

    def _weights(self) -> Iterator[np.ndarray]:
        if self.units * self.resamples <= MOST_KEPT:  # each of many labels needs the same ones
            return iter(_kept_weights(self.units, self.resamples))
        return _drawn_weights(self.units, self.resamples)


def _drawn_weights(units: int, resamples: int) -> Iterator[np.ndarray]:
    rng, step = np.random.default_rng(SEED), max(CHUNK // units, 1)
    for done in range(0, resamples, step):
        yield rng.standard_exponential((min(step, resamples - done), units + 1))


@lru_cache(maxsize=1)
def _kept_weights(units: int, resamples: int) -> list[np.ndarray]:
    return list(_drawn_weights(units, resamples))


def proportion(
    hits: np.ndarray, groups: np.ndarray | None, of: np.ndarray | None = None
) -> Proportion:
    """How many of the (N,) `hits` are true, among the rows `of` or among all."""
    if of is not None:
        hits, groups = hits[of], proportions.among(groups, of)
    if len(hits) == 0:
        return Proportion(count=0, rows=0, value=None, interval=None)
    interval = proportions.proportion_interval(hits, groups)
    return Proportion(count=int(hits.sum()), rows=len(hits), value=hits.mean(), interval=interval)


def check_target(target: float, threshold: float | None, measured: Proportion) -> TargetCheck:
    verdict: TargetVerdict
    if threshold is None:
        verdict = "no threshold"
    elif measured.value is None or measured.interval is None:
        verdict = "no rows"
    elif measured.value >= target:
        verdict = "met"
    else:
        verdict = "missed" if measured.interval[1] < target else "within noise"
    return TargetCheck(target=target, measured=measured, verdict=verdict)


def check_classes(
    targets: np.ndarray, hits: np.ndarray, scope: np.ndarray, groups: np.ndarray | None
) -> TargetCheck:
    """Check (K,) targets on the weakest class, each on its own rows; `hits` and `scope` are (N, K).

    The worst of many classes is low by chance, so "missed" allows for their number (Bonferroni).
    Where all meet their targets, the weakest is the one that is furthest from showing it. Of
    classes that are equally weak, it is the rarest.
    """
    judged = np.flatnonzero(scope.any(axis=0) & ~np.isnan(targets)).tolist()
    if not judged:
        none = proportion(hits[:0, 0], None)
        return TargetCheck(target=float(np.nanmax(targets)), measured=none, verdict="no rows")

    def strength(label: int) -> tuple[int, float]:
        own, among = hits[scope[:, label], label], proportions.among(groups, scope[:, label])
        if own.mean() >= targets[label]:
            return 2, round(proportions.proportion_interval(own, among)[0] - targets[label], 2)
        _, high = proportions.proportion_interval(own, among, proportions.ALPHA / len(judged))
        return int(high >= targets[label]), own.mean() - targets[label]

    worst = min(judged, key=lambda label: (strength(label), scope[:, label].sum()))
    verdicts: list[TargetVerdict] = ["missed", "within noise", "met"]
    measured = proportion(hits[:, worst], groups, of=scope[:, worst])
    return TargetCheck(
        target=targets[worst], measured=measured, verdict=verdicts[strength(worst)[0]], label=worst
    )


def is_significantly_lower(first: Proportion, second: Proportion) -> bool:
    """Whether the interval of the difference lies below 0 (Newcombe, 1998). Both have rows."""
    assert first.value is not None and first.interval and second.value is not None
    assert second.interval
    margin = math.hypot(first.interval[1] - first.value, second.value - second.interval[0])
    return second.value - first.value > margin


def temperature_interval(val: Outputs, temperature: float) -> tuple[float, float | None]:
    """The temperature's likelihood-ratio interval; 0 or None for an open end.

    `temperature` must be the minimum of NLL. The cutoff is scaled by the overdispersion of the
    groups' gradients (the sandwich estimate), and uses Student's t to allow for few groups.
    """
    from scipy.optimize import brentq  # slow to import, and `report` does without

    slopes, curvatures = nll_derivatives(val.logits, val.targets, 1 / temperature)
    group = proportions.numbered(val.groups, len(val))
    units = proportions.effective_groups(group)
    by_group = np.bincount(group, slopes)
    expected = max(float(curvatures.sum()), 1e-300)
    # The fit leans towards a heavy group, and so hides a part of that group's slope.
    leverage = np.minimum(np.bincount(group, curvatures) / expected, 0.5)
    dispersion = float(((by_group / (1 - leverage)) ** 2).sum()) / expected
    if val.groups is not None:
        dispersion = max(dispersion, proportions.design_effect(val.hits(), group))
    cut = val.nll(temperature).sum() + max(dispersion, 1) * proportions.t_critical(units) ** 2 / 2

    def excess(log_ratio: float) -> float:
        return float(val.nll(temperature * math.exp(log_ratio)).sum() - cut)

    def end(direction: int) -> float | None:
        near, far = 0.0, direction * REACH / 64
        while excess(far) < 0:
            if abs(far) >= REACH:
                return None
            near, far = far, 4 * far
        return temperature * math.exp(brentq(excess, near, far, xtol=1e-6))

    return end(-1) or 0.0, end(1)
