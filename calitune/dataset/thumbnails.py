"""Near-duplicate detection: finds resized or recompressed copies by small grey thumbnails."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.polynomial.legendre import legvander2d
from PIL import Image
from scipy.ndimage import laplace

from calitune.core.split import Pictures

CHUNK = 256  # rows compared at a time
CANDIDATES = 30
THUMBNAIL = 16  # pixels per side: too coarse for resizing or compression to show
LARGEST_DIFFERENCE = 0.25  # between a copy's thumbnails, as a proportion of their contrast
LARGEST_DETAIL_DIFFERENCE = 0.7  # the same without the lighting; unrelated details give 1.4
LARGEST_RATIO = 0.3  # of the difference to that from an ordinary neighbour
ORDINARY_NEIGHBOUR = 4  # its rank, so that a picture may have this many copies
LIGHTING_DEGREE = 3  # of the polynomial in x and y that stands for uneven light


def copies_of(rows: Sequence[int], pictures: Pictures) -> Iterator[tuple[int, int]]:
    """Pairs of one of these rows and any other that shows the same picture. It needs no model."""
    thumbnails = np.stack([thumbnail(picture, THUMBNAIL) for picture in pictures])
    points = thumbnails.reshape(len(thumbnails), -1)
    points = points - points.mean(1, keepdims=True)  # a brighter copy is still a copy
    half_lengths, count = (points**2).sum(1) / 2, min(CANDIDATES, len(points) - 1)
    for start in range(0, len(rows) if count else 0, CHUNK):
        chunk = list(rows[start : start + CHUNK])
        distances = half_lengths - points[chunk] @ points.T  # squared, less a constant per row
        distances[np.arange(len(chunk)), chunk] = np.inf
        nearest = np.argpartition(distances, count - 1, axis=1)[:, :count]
        for row, candidates in zip(chunk, nearest, strict=True):
            for other in candidates[are_copies(thumbnails[row], thumbnails[candidates])].tolist():
                yield row, other


def thumbnail(image: np.ndarray, side: int) -> np.ndarray:
    """(side, side) floats. It is grey, since compression spoils colour first."""
    grey = Image.fromarray(np.asarray(image)).convert("F")
    return np.asarray(grey.resize((side, side), Image.Resampling.BILINEAR))


def are_copies(own: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Which of the `candidates` are copies of the thumbnail `own`.

    A copy differs little, with the lighting and without, and far less than an ordinary neighbour.
    """
    changes = (candidates - own).reshape(len(candidates), -1)
    # Resizing a tiny picture blurs it, which adds a multiple of its Laplacian. Take that out.
    blur = laplace(own, mode="nearest").ravel()
    changes = changes - np.outer(changes @ blur / (blur @ blur or 1.0), blur)
    differences = changes.std(axis=1)
    ordinary = np.sort(differences)[min(ORDINARY_NEIGHBOUR, len(differences) - 1)]
    are_close = differences < min(LARGEST_DIFFERENCE * own.std(), LARGEST_RATIO * ordinary)
    if not are_close.any():
        return are_close
    details = _detail(np.concatenate([own[None], candidates]))
    detail_differences = (details[1:] - details[0]).std(axis=1)
    return are_close & (detail_differences < LARGEST_DETAIL_DIFFERENCE * details[0].std())


def _detail(thumbnails: np.ndarray) -> np.ndarray:
    """Residuals of a polynomial fit to the lighting, which can dominate a plain surface."""
    inner = thumbnails[:, 1:-1, 1:-1]  # at the border, resizing bends an even gradient
    axis = np.linspace(-1, 1, THUMBNAIL - 2)
    x, y = np.meshgrid(axis, axis)
    lighting = legvander2d(x.ravel(), y.ravel(), [LIGHTING_DEGREE] * 2)
    pixels = inner.reshape(len(inner), -1)
    return pixels - pixels @ np.linalg.pinv(lighting).T @ lighting.T
