"""Out-of-distribution detection: how far an image lies from the training images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic

import numpy as np
import safetensors.numpy
from pydantic import PositiveFloat, PositiveInt

from calitune.core.records import Record
from calitune.core.task import Array, strata

if TYPE_CHECKING:
    from calitune.core.pool import Pool

MOST_ROWS = 10_000  # more would change the statistics little
MOST_DIRECTIONS = 128
# A whole covariance of fewer rows than dimensions spans exactly those rows, and a mean of one row
# is that row. Either would hand the training images' features to whoever gets the bundle.
ROWS_A_DIRECTION = 4
ROWS_A_MEAN = 5
ENOUGH_VALIDATION = 200
DRIFT_ALPHA = 0.01
# Some classes always lie further out than others, and a batch may hold one class alone.
DRIFT_MARGIN = 3


class Familiarity(Record):
    """What the distances of validation images showed."""

    threshold: PositiveFloat  # an image further off than this is unfamiliar
    rows: PositiveInt  # how many distances chose it


def has_drifted(unfamiliar: int, images: int, expected: float, threshold_rows: int | None) -> bool:
    """Whether significantly more of a batch is unfamiliar than the `expected` proportion.

    The threshold came from a sample too, of `threshold_rows`, so that proportion is only rough.
    """
    from calitune.calibration.proportions import wilson  # prediction does without SciPy

    ordinary = DRIFT_MARGIN * expected
    if threshold_rows:
        ordinary = max(ordinary, wilson(expected, threshold_rows, DRIFT_ALPHA)[1])
    return unfamiliar >= 2 and wilson(unfamiliar / images, images, DRIFT_ALPHA)[0] > ordinary


@dataclass(frozen=True)
class FeatureStatistics(Generic[Array]):
    """A Gaussian around each class's mean, all with one covariance.

    That covariance is wide along a few directions, and the same along every other. The patterns
    are scaled so that their deviation along those others is 1.
    """

    stages: Array  # (D, S), 1 where a feature is that stage's
    centre: Array  # (D,) of the patterns
    scale: Array  # (D,)
    means: Array  # (C, D), centred and scaled
    directions: Array  # (D, R), each of length sqrt(1 - 1 / the variance along it)

    def squared_distances(self, features: Array) -> Array:
        """(N, C) Mahalanobis distances to the means, squared, and divided by D.

        It takes NumPy's arrays or torch's, so that a graph computes what the pipeline does.
        """
        described = features[:, : len(self.centre)]  # a fine-tune's top stage is not
        scaled = (patterns(described, self.stages) - self.centre) * self.scale
        in_all = _squared_gaps(scaled, self.means)
        expected = _squared_gaps(scaled @ self.directions, self.means @ self.directions)
        return (in_all - expected) / len(self.centre)

    def distances(self: "FeatureStatistics[np.ndarray]", features: np.ndarray) -> np.ndarray:
        """(N,) to the nearest mean. For ordinary images it is about 1."""
        return np.sqrt(self.squared_distances(features).min(axis=1).clip(0))

    def to_bytes(self: "FeatureStatistics[np.ndarray]") -> bytes:
        return safetensors.numpy.save(vars(self))

    @staticmethod
    def from_bytes(content: bytes) -> "FeatureStatistics[np.ndarray]":
        return FeatureStatistics(**safetensors.numpy.load(content))


def patterns(features: Array, stages: Array) -> Array:
    """Which features respond, not how strongly: their signed roots, at length 1 in each stage.

    Raw, a flat picture that stirs no feature lies near every mean, and a vivid ordinary one far
    from all.
    """
    roots = features / (abs(features) + 1e-6) ** 0.5
    lengths = (roots**2 @ stages + 1e-12) ** 0.5
    return roots / (lengths @ stages.T)


def _squared_gaps(points: Array, others: Array) -> Array:
    return (points**2).sum(1)[:, None] - 2 * points @ others.T + (others**2).sum(1)


def fit_familiarity(
    pool: "Pool", features: np.ndarray, widths: Sequence[int], proportion: float
) -> tuple[Familiarity, FeatureStatistics[np.ndarray]] | None:
    """`features` are the pool's, and `widths` says how many each stage has.

    None if `proportion` is 0, or the rows are too few to support it.
    """
    if proportion == 0:
        return None
    judged = _in_turns(pool)
    if len(judged.validation) < rows_needed(proportion) or not all(
        len(fold.training) >= ROWS_A_MEAN for fold in judged.folds
    ):
        return None
    distances = unseen_distances(pool, features, widths)[judged.validation]
    familiarity = choose_threshold(distances, proportion)
    if familiarity is None:
        return None
    rows = pool.training
    return familiarity, fit_statistics(features[rows], pool.split.targets[rows], widths)


def unseen_distances(pool: "Pool", features: np.ndarray, widths: Sequence[int]) -> np.ndarray:
    """Of each row of the pool that validates, from statistics fitted without it; else NaN.

    A row lies nearer to statistics that it helped to make than a new image would.
    """
    targets, distances = pool.split.targets, np.full(len(features), np.nan)
    for fold in _in_turns(pool).folds:
        statistics = fit_statistics(features[fold.training], targets[fold.training], widths)
        distances[fold.validation] = statistics.distances(features[fold.validation])
    return distances


def _in_turns(pool: "Pool") -> "Pool":
    """The rarest few of a small validation split would say little, so every row takes a turn."""
    return pool if len(pool.validation) >= ENOUGH_VALIDATION else pool.cross_validated()


def rows_needed(proportion: float) -> int:
    """The fewest rows whose largest distance a new image exceeds with at most this chance."""
    return math.ceil(1 / proportion - 1e-9) - 1


def choose_threshold(distances: np.ndarray, proportion: float) -> Familiarity | None:
    """On average, at most `proportion` of new images from the same source lie beyond it."""
    rows = len(distances)
    if rows < rows_needed(proportion):
        return None
    beyond = min(math.floor(proportion * (rows + 1) + 1e-9), rows)
    threshold = float(np.sort(distances)[rows - beyond])
    return Familiarity(threshold=threshold, rows=rows) if threshold > 0 else None


def fit_statistics(
    features: np.ndarray, targets: np.ndarray, widths: Sequence[int]
) -> FeatureStatistics[np.ndarray]:
    chosen, mean_of_row = _rows_and_means(strata(targets))
    stages = np.eye(len(widths)).repeat(widths, axis=0)
    features = patterns(features[chosen].astype(np.float64), stages)
    centre, deviation = features.mean(axis=0), features.std(axis=0)
    # With the added part, a feature that hardly varied in training cannot outweigh the rest.
    spread = deviation + 0.1 * (deviation.mean() or 1.0)
    standard = (features - centre) / spread

    means = np.stack([standard[mean_of_row == each].mean(0) for each in np.unique(mean_of_row)])
    residuals = standard - means[mean_of_row]

    rows, width = residuals.shape
    count = min((rows - len(means)) // ROWS_A_DIRECTION, width // 2, MOST_DIRECTIONS)
    variances, directions = _widest_directions(residuals, count)
    total = (residuals**2).sum() / rows
    variance_elsewhere = max((total - variances.sum()) / (width - len(variances)), 1e-3)
    lengths = np.sqrt((1 - variance_elsewhere / variances).clip(0))
    unit = math.sqrt(variance_elsewhere)
    parts = stages, centre, 1 / (spread * unit), means / unit, directions * lengths
    return FeatureStatistics(*(np.ascontiguousarray(part, np.float32) for part in parts))


def _rows_and_means(classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows to use, and which mean each belongs to.

    Classes that are too small for a mean of their own share one, or failing that are left out.
    """
    rows = np.random.default_rng(0).permutation(len(classes))[:MOST_ROWS]
    classes = classes[rows]
    small = np.bincount(classes)[classes] < ROWS_A_MEAN
    kept = ~small | (small.sum() >= ROWS_A_MEAN)
    return rows[kept], np.unique(np.where(small, -1, classes)[kept], return_inverse=True)[1]


def _widest_directions(residuals: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """At most `count` principal variances, and their (D, count) directions."""
    rows, width = residuals.shape
    # Both products have the same eigenvalues, and the smaller is quicker to decompose.
    product = residuals @ residuals.T if rows < width else residuals.T @ residuals
    values, vectors = np.linalg.eigh(product)
    widest = np.flatnonzero(values > 1e-6)[::-1][:count]
    values, vectors = values[widest], vectors[:, widest]
    directions = residuals.T @ vectors / np.sqrt(values) if rows < width else vectors
    return values / rows, directions
