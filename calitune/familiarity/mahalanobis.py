"""Mahalanobis distances from an image's features to the training classes (Lee et al., 2018)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Generic, NamedTuple

import numpy as np
import safetensors.numpy

from calitune.core.task import Array

MOST_DIRECTIONS = 128
# A full covariance of fewer rows than dimensions spans exactly those rows, and would hand the
# training images' features to whoever gets the bundle.
ROWS_PER_DIRECTION = 4


class Novelty(NamedTuple, Generic[Array]):
    """Out-of-distribution scores of N images, from their distances to the class means.

    Each is (N,). Another kind of picture lies far from every mean. A new class of the same kind
    seldom does, but it is hardly nearer to one mean than to the others, which the ratio shows.
    """

    distances: Array  # to the nearest mean; about 1 in distribution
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
    """Class-conditional Gaussians with a shared covariance, over the features' `patterns`.

    The covariance is low-rank plus isotropic, as in probabilistic PCA. The patterns are scaled so
    that the isotropic part has a variance of 1.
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
        used = features[:, : len(self.centre)]  # leaves out a fine-tune's top stage
        scaled = (patterns(used, self.stages) - self.centre) * self.scale
        euclidean = _squared_euclidean(scaled, self.means)
        explained = _squared_euclidean(scaled @ self.directions, self.means @ self.directions)
        return (euclidean - explained) / len(self.centre)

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
    """Signed square roots of the features, L2-normalised within each backbone stage.

    Unnormalised, a blank picture with weak activations would lie near every mean, and a vivid
    in-distribution one far from all.
    """
    roots = features / (abs(features) + 1e-6) ** 0.5
    lengths = (roots**2 @ stages + 1e-12) ** 0.5
    return roots / (lengths @ stages.T)


def _squared_euclidean(points: Array, others: Array) -> Array:
    return (points**2).sum(1)[:, None] - 2 * points @ others.T + (others**2).sum(1)


def fit_statistics(
    features: np.ndarray, mean_of_row: np.ndarray, widths: Sequence[int]
) -> FeatureStatistics[np.ndarray]:
    """Fit the means and their covariance. `mean_of_row`, (N,), numbers each row's class.

    `widths` says how many features each stage has. Any further features play no part.
    """
    stages = np.eye(len(widths)).repeat(widths, axis=0)
    features = patterns(features[:, : sum(widths)].astype(np.float64), stages)
    centre, deviation = features.mean(axis=0), features.std(axis=0)
    # Regularised, so that a feature that hardly varied in training cannot outweigh the rest.
    spread = deviation + 0.1 * (deviation.mean() or 1.0)
    standard = (features - centre) / spread

    numbers, places = np.unique(mean_of_row, return_inverse=True)
    means = np.stack([standard[mean_of_row == number].mean(0) for number in numbers])
    residuals = standard - means[places]

    rows, width = residuals.shape
    count = min((rows - len(means)) // ROWS_PER_DIRECTION, width // 2, MOST_DIRECTIONS)
    variances, directions = _principal_components(residuals, count)
    total = (residuals**2).sum() / rows
    noise_variance = max((total - variances.sum()) / (width - len(variances)), 1e-3)
    lengths = np.sqrt((1 - noise_variance / variances).clip(0))
    unit = math.sqrt(noise_variance)
    parts = stages, centre, 1 / (spread * unit), means / unit, directions * lengths
    return FeatureStatistics(*(np.ascontiguousarray(part, np.float32) for part in parts))


def _principal_components(residuals: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """PCA: at most `count` of the largest variances, and their (D, count) directions."""
    rows, width = residuals.shape
    # Both products have the same eigenvalues, and the smaller is quicker to decompose.
    product = residuals @ residuals.T if rows < width else residuals.T @ residuals
    values, vectors = np.linalg.eigh(product)
    largest = np.flatnonzero(values > 1e-6)[::-1][:count]
    values, vectors = values[largest], vectors[:, largest]
    directions = residuals.T @ vectors / np.sqrt(values) if rows < width else vectors
    return values / rows, directions
