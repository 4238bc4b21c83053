"""How far an image lies from the training images, and how far ordinary images lie."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import PositiveFloat, PositiveInt

from calitune.records.base import Record

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")


class Familiarity(Record):
    """What the distances of validation images showed."""

    threshold: PositiveFloat  # an image further off than this is unfamiliar
    rows: PositiveInt  # how many distances chose it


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
