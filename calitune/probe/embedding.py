"""Features in a form where similar images lie close together. It needs no label, and no torch."""

from collections.abc import Sequence

import numpy as np

from calitune.probe.logistic import standardisation

COMPONENTS = 256
WHITENING = 0.25  # each component is divided by its variance to this power; 0.5 would be in full
SAMPLE = 4096  # images that are enough to find the components, and few enough to hold at once


def embed(features: np.ndarray, widths: Sequence[int]) -> np.ndarray:
    """(N, at most 256) principal components, of unit length so that a dot product is a cosine.

    `widths` says how many of the features each backbone stage has. Every stage weighs the same.
    """
    rows = np.random.default_rng(0).permutation(len(features))[:SAMPLE]
    sample = features[np.sort(rows)]
    centre, spread = standardisation(sample, widths)
    spread *= np.repeat(np.sqrt(widths), widths)
    sample = (sample - centre) / spread
    variances, directions = np.linalg.eigh(sample.T @ sample)  # the largest come last
    variances, directions = variances[-COMPONENTS:], directions[:, -COMPONENTS:]
    # Few images leave directions of no variance, which must not be scaled up.
    variances = np.maximum(variances, 1e-6 * variances[-1] + 1e-12)
    projection = directions / variances**WHITENING / spread[:, None]
    starts = range(0, len(features), SAMPLE)
    embedding = np.concatenate([(features[i : i + SAMPLE] - centre) @ projection for i in starts])
    return embedding / np.maximum(np.linalg.norm(embedding, axis=1, keepdims=True), 1e-12)
