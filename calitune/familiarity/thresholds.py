"""Fit the thresholds beyond which an image is out of distribution ("unfamiliar")."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from calitune.core.task import strata
from calitune.familiarity.drift import fit_reference
from calitune.familiarity.mahalanobis import (
    FeatureStatistics,
    Novelty,
    fit_statistics,
    joined,
    taken,
)
from calitune.familiarity.stored import Familiarity

if TYPE_CHECKING:
    from calitune.core.pool import Pool

MOST_ROWS = 10_000  # more would change the statistics little
ROWS_PER_MEAN = 5  # the mean of fewer would give away a training image's features
NO_MEAN = -1
ENOUGH_VALIDATION = 200
# A standardised distance must be this many times a standardised ratio. Other kinds of picture
# clear that easily, and most of the allowed false alarms are left for finding new classes.
DISTANCE_MARGIN = 1.5


@dataclass(frozen=True)
class PoolFeatures:
    """A model's features of the rows that are not held out."""

    pool: "Pool"
    features: np.ndarray
    widths: Sequence[int]  # how many features each stage has
    is_finetuned: bool = False
    by_fold: Sequence[np.ndarray] = ()  # of the whole pool, from each fold's own fine-tune

    def fit(self, proportion: float) -> tuple[Familiarity, FeatureStatistics[np.ndarray]] | None:
        """Thresholds and statistics for this false alarm rate; None if it is 0, or on few rows."""
        if proportion == 0:
            return None
        folded = self.for_thresholds(proportion)
        if len(folded.validation) < rows_needed(proportion) or not all(
            len(self._with_a_mean(fold.training)) >= ROWS_PER_MEAN for fold in folded.folds
        ):
            return None
        # Fine-tuning on an image lowers its ratio much, and its distance little.
        is_unseen = not (self.is_finetuned and folded.is_cross_validated and not self.by_fold)
        groups = folded.split.take(folded.validation).groups
        familiarity = choose_thresholds(
            self.out_of_fold_novelty(folded), groups, proportion, is_unseen
        )
        if familiarity is None:
            return None
        if folded.is_cross_validated and (reference := familiarity.reference):
            # Each row also shapes the others' ratios, so their mean varies as that of half as many.
            halved = reference.replace(rows=[count // 2 for count in reference.rows])
            familiarity = familiarity.replace(reference=halved)
        return familiarity, self._statistics(self.features, self._fold_sized_sample(folded))

    def for_thresholds(self, proportion: float) -> "Pool":
        """The folds whose distances choose the thresholds: cross-validated if validation is small.

        A small split says little about its top few percent. A fine-tune has trained on the other
        rows, which lowers their distances, so it uses them only as a last resort.
        """
        enough = rows_needed(proportion) if self.is_finetuned else ENOUGH_VALIDATION
        return self.pool if len(self.pool.validation) >= enough else self.pool.cross_validated()

    def out_of_fold_novelty(self, folded: "Pool") -> Novelty[np.ndarray]:
        """Cross-validated scores of `folded`'s validation rows: each is left out of its own fit.

        In-sample distances are smaller than a new image's would be.
        """
        parts = []
        for number, fold in enumerate(folded.folds):
            features = self.by_fold[number] if self.by_fold else self.features
            novelty = self._statistics(features, fold.training).novelty(features[fold.validation])
            means = np.unique(self._mean_of_row[self._with_a_mean(fold.training)])
            parts.append(novelty._replace(nearest=means[novelty.nearest]))  # a fold may lack one
        order = np.argsort(np.concatenate([fold.validation for fold in folded.folds]))
        return taken(joined(parts), order)

    def _fold_sized_sample(self, folded: "Pool") -> np.ndarray:
        """A stratified sample the size of a fold's training set. More rows would raise ratios."""
        rows = self._with_a_mean(self.pool.training)
        of_a_fold = np.mean([len(self._with_a_mean(fold.training)) for fold in folded.folds])
        if of_a_fold >= len(rows):
            return rows
        shuffled, kept = np.random.default_rng(0).permutation(rows), []
        for mean in np.unique(self._mean_of_row[rows]):
            own = shuffled[self._mean_of_row[shuffled] == mean]
            kept.append(own[: max(round(len(own) * of_a_fold / len(rows)), ROWS_PER_MEAN)])
        return np.sort(np.concatenate(kept))

    def _statistics(self, features: np.ndarray, rows: np.ndarray) -> FeatureStatistics[np.ndarray]:
        widths = self.widths
        if self.is_finetuned and len(widths) > 1:
            # Training draws each class's images together in the top stage. There, a familiar
            # image between two classes lies as far out as an outlier.
            widths = widths[:-1]
        rows = self._with_a_mean(rows)
        return fit_statistics(features[rows], self._mean_of_row[rows], widths)

    def _with_a_mean(self, rows: np.ndarray) -> np.ndarray:
        return rows[self._mean_of_row[rows] != NO_MEAN]

    @cached_property
    def _mean_of_row(self) -> np.ndarray:
        """(N,) each row's class mean. Classes too small for their own share one, or have none."""
        classes, training = strata(self.pool.split.targets), self.pool.training
        is_used = np.random.default_rng(0).permutation(len(classes)) < MOST_ROWS
        counts = np.bincount(classes[training], is_used[training], minlength=classes.max() + 1)
        has_own = counts >= ROWS_PER_MEAN
        shared = has_own.sum() if counts[~has_own].sum() >= ROWS_PER_MEAN else NO_MEAN
        mean_of_class = np.where(has_own, has_own.cumsum() - 1, shared)
        return np.where(is_used, mean_of_class[classes], NO_MEAN)


def rows_needed(proportion: float) -> int:
    """The fewest rows whose largest score a new image exceeds with at most this chance."""
    return math.ceil(1 / proportion - 1e-9) - 1


def choose_thresholds(
    val: Novelty[np.ndarray], groups: np.ndarray | None, proportion: float, by_ratio: bool
) -> Familiarity | None:
    """Conformal thresholds on the distance and, if `by_ratio`, on the ratio.

    On average, at most `proportion` of new in-distribution images exceed one or the other.
    """
    rows = len(val.distances)
    if rows < rows_needed(proportion):
        return None
    logs = np.log(val.distances.astype(np.float64) + 1e-12)
    ratios = val.ratios.astype(np.float64)
    (median_log, log_step), (median_ratio, ratio_step) = _scale(logs), _scale(ratios)
    if not by_ratio or min(log_step, ratio_step) < 1e-6:  # with one mean, every ratio is 1
        threshold = _conformal_quantile(val.distances, proportion)
        return Familiarity(threshold=threshold, rows=rows) if threshold > 0 else None

    # One limit on the larger of two standardised scores splits the false alarms between them.
    log_step *= DISTANCE_MARGIN
    steps = np.maximum((logs - median_log) / log_step, (ratios - median_ratio) / ratio_step)
    limit = _conformal_quantile(steps, proportion) + 1e-9  # rounding must not flag the row on it
    return Familiarity(
        threshold=math.exp(median_log + limit * log_step),
        ratio_threshold=max(median_ratio + limit * ratio_step, 1e-9),
        rows=rows,
        reference=fit_reference(val, groups),
    )


def _scale(scores: np.ndarray) -> tuple[float, float]:
    """The median, and the step from there to the 90th percentile. Only the upper tail matters."""
    median, high = np.quantile(scores, [0.5, 0.9])
    return median, high - median


def _conformal_quantile(scores: np.ndarray, proportion: float) -> float:
    beyond = min(math.floor(proportion * (len(scores) + 1) + 1e-9), len(scores))
    return float(np.sort(scores)[len(scores) - beyond])
