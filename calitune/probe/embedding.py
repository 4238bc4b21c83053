"""Features in a form where similar images lie close together. It needs no label, and no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calitune.probe.logistic import standardisation

COMPONENTS = 256
WHITENING = 0.5  # each component is divided by its deviation to this power; 1 would be in full
SAMPLE = 4096  # images that are enough to find the components, and few enough to hold at once


@dataclass(frozen=True)
class Projection:
    """Onto the principal components. It is linear, so a head on them is one on the features."""

    centre: np.ndarray  # (D,)
    matrix: np.ndarray  # (D, at most COMPONENTS)

    @classmethod
    def fit(cls, features: np.ndarray, widths: Sequence[int]) -> "Projection":
        """`widths` says how many features each backbone stage has. Every stage weighs the same."""
        from sklearn.utils.extmath import randomized_svd  # slow, and most fine-tunes need none

        sample = features[np.sort(np.random.default_rng(0).permutation(len(features))[:SAMPLE])]
        centre, spread = standardisation(sample, widths)
        spread *= np.repeat(np.sqrt(widths), widths)
        _, deviations, directions = randomized_svd(
            (sample - centre) / spread, COMPONENTS, n_iter=2, random_state=0
        )
        # Few images leave directions of no variance, which must not be scaled up.
        deviations = np.maximum(deviations, 1e-3 * deviations[0] + 1e-12)
        return cls(centre, directions.T / deviations**WHITENING / spread[:, None])

    def __call__(self, features: np.ndarray) -> np.ndarray:
        parts = (features[start : start + SAMPLE] for start in range(0, len(features), SAMPLE))
        return np.concatenate([(part - self.centre) @ self.matrix for part in parts])


def unit_length(rows: np.ndarray) -> np.ndarray:
    """A dot product of these is a cosine."""
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


def embed(features: np.ndarray, widths: Sequence[int]) -> np.ndarray:
    return unit_length(Projection.fit(features, widths)(features))
