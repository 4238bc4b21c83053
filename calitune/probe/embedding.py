"""Partly whitened PCA of the features, for nearest neighbours. It needs no labels, nor torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calitune.probe.logistic import standardisation

COMPONENTS = 256
WHITENING = 0.5  # each component is divided by its deviation to this power; 1 would be in full
SAMPLE = 4096  # images that are enough to find the components, and few enough to hold at once


@dataclass(frozen=True)
class Projection:
    """The PCA as an affine map, so that a head on the components converts to one on features."""

    centre: np.ndarray  # (D,)
    matrix: np.ndarray  # (D, at most COMPONENTS)

    @classmethod
    def fit(cls, features: np.ndarray, widths: Sequence[int]) -> "Projection":
        """Fit on a sample. `widths` counts each backbone stage's features; stages weigh equally."""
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
    """L2-normalised rows, whose dot products are cosine similarities."""
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


def embed(features: np.ndarray, widths: Sequence[int]) -> np.ndarray:
    return unit_length(Projection.fit(features, widths)(features))
