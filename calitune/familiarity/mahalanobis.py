"""How far an image's features lie from each class of training images (Lee et al., 2018)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Generic, NamedTuple

import numpy as np
import safetensors.numpy

from calitune.core.task import Array

MOST_DIRECTIONS = 128
# A whole covariance of fewer rows than dimensions spans exactly those rows, and would hand the
# training images' features to whoever gets the bundle.
ROWS_A_DIRECTION = 4


class Novelty(NamedTuple, Generic[Array]):
    """Where N images lie among the classes' means. Each part is (N,).

    Another kind of picture lies far from every mean. A new class of the same kind seldom does,
    but it is hardly nearer to one mean than to the others, and the ratio shows that.
    """

    distances: Array  # to the nearest mean; about 1 for ordinary images
    ratios: Array  # of that distance to the average of the distances to all means; at most 1
    nearest: Array  # which mean that is


def unmeasured(count: int) -> Novelty[np.ndarray]:
    return Novelty(np.zeros(count), np.zeros(count), np.zeros(count, int))


def joined(parts: Sequence[Novelty[np.ndarray]]) -> Novelty[np.ndarray]:
    return Novelty(*map(np.concatenate, zip(*parts, strict=True)))


def taken(novelty: Novelty[np.ndarray], rows: np.ndarray) -> Novelty[np.ndarray]:
    return Novelty(*(part[rows] for part in novelty))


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

    def novelty(self, features: Array, xp: ModuleType = np) -> Novelty[Array]:
        """`xp` is NumPy or torch, whichever the arrays belong to."""
        to_each = self.squared_distances(features).clip(0) ** 0.5
        distances = xp.amin(to_each, 1)
        return Novelty(distances, distances / (to_each.mean(1) + 1e-12), to_each.argmin(1))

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


def fit_statistics(
    features: np.ndarray, mean_of_row: np.ndarray, widths: Sequence[int]
) -> FeatureStatistics[np.ndarray]:
    """`mean_of_row` is (N,), and says which rows share a mean. The means are in its order.

    `widths` says how many features each stage has. Any further features play no part.
    """
    stages = np.eye(len(widths)).repeat(widths, axis=0)
    features = patterns(features[:, : sum(widths)].astype(np.float64), stages)
    centre, deviation = features.mean(axis=0), features.std(axis=0)
    # With the added part, a feature that hardly varied in training cannot outweigh the rest.
    spread = deviation + 0.1 * (deviation.mean() or 1.0)
    standard = (features - centre) / spread

    numbers, places = np.unique(mean_of_row, return_inverse=True)
    means = np.stack([standard[mean_of_row == number].mean(0) for number in numbers])
    residuals = standard - means[places]

    rows, width = residuals.shape
    count = min((rows - len(means)) // ROWS_A_DIRECTION, width // 2, MOST_DIRECTIONS)
    variances, directions = _widest_directions(residuals, count)
    total = (residuals**2).sum() / rows
    variance_elsewhere = max((total - variances.sum()) / (width - len(variances)), 1e-3)
    lengths = np.sqrt((1 - variance_elsewhere / variances).clip(0))
    unit = math.sqrt(variance_elsewhere)
    parts = stages, centre, 1 / (spread * unit), means / unit, directions * lengths
    return FeatureStatistics(*(np.ascontiguousarray(part, np.float32) for part in parts))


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
