"""Resized or recompressed copies of one picture in two splits, which a hash of pixels misses.

Features find each picture's nearest few in the other splits. They cannot decide, since two
patches of sea have features as close as a picture and its copy. Small thumbnails then do.
"""

from collections.abc import Iterator

import numpy as np
from PIL import Image
from scipy.ndimage import laplace

from calitune.core.errors import abridge
from calitune.core.pool import Pool
from calitune.core.records import Finding
from calitune.core.split import Pictures, Split

CANDIDATES = 30
THUMBNAIL = 16  # pixels a side: too coarse for resizing or compression to show
LARGEST_DIFFERENCE = 0.25  # between a copy's thumbnails, as a proportion of their contrast
LARGEST_RATIO = 0.3  # of that difference to the difference from an ordinary neighbour
ORDINARY_NEIGHBOUR = 4  # its rank, so that a picture may have this many copies
CHUNK = 512  # rows compared at a time


def find_copies(
    pool: Pool, pool_features: np.ndarray, held_out: Split, held_out_features: np.ndarray
) -> list[Finding]:
    """No label is used. Under cross-validation each fold counts as a split."""
    everything = Split.join(pool.split, held_out)
    parts = np.zeros(len(everything), int)  # 0 is for rows that only train
    for number, fold in enumerate(pool.folds, start=1):
        parts[fold.validation] = number
    parts[len(pool.split) :] = len(pool.folds) + 1
    features = np.concatenate([pool_features, held_out_features])
    pairs = sorted(set(copies_across(everything.images, features, parts)))
    if not pairs:
        return []
    ids = everything.ids
    named = abridge((f"{ids[first]} ≈ {ids[second]}" for first, second in pairs), 20, "; ")
    where = "splits or folds" if pool.is_cross_validated else "splits"
    message = (
        f"These look like one picture in two {where}, perhaps resized or recompressed, which "
        f"flatters the scores: {named}. Leave one of each pair out, in corrections.csv."
    )
    return [Finding("near_duplicates", None, message)]


def copies_across(
    images: Pictures, features: np.ndarray, parts: np.ndarray
) -> Iterator[tuple[int, int]]:
    """Pairs of rows in different `parts` that show one picture. Part 0 is searched, not asked."""
    thumbnails = np.stack([_thumbnail(image) for image in images])
    directions = features - features.mean(0)
    directions /= directions.std(0) + directions.std(0).mean() / 10 + 1e-12
    directions /= np.linalg.norm(directions, axis=1, keepdims=True) + 1e-12
    count = min(CANDIDATES, len(images) - 1)
    asking = np.flatnonzero(parts > 0)
    for start in range(0, len(asking), CHUNK):
        rows = asking[start : start + CHUNK]
        closeness = directions[rows] @ directions.T
        closeness[np.arange(len(rows)), rows] = -np.inf
        nearest = np.argpartition(-closeness, count - 1, axis=1)[:, :count]
        for row, candidates in zip(rows.tolist(), nearest, strict=True):
            for other in candidates[_are_copies(thumbnails[row], thumbnails[candidates])].tolist():
                is_exact = np.array_equal(images[row], images[other])  # `prepare` names those
                if parts[other] != parts[row] and not is_exact:
                    yield min(row, other), max(row, other)


def _thumbnail(image: np.ndarray) -> np.ndarray:
    """Grey, since compression spoils colour first."""
    grey = Image.fromarray(np.asarray(image)).convert("F")
    return np.asarray(grey.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR))


def _are_copies(own: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """A copy is close in itself, and far closer than pictures of this set usually come."""
    changes = (candidates - own).reshape(len(candidates), -1)
    # Resizing a tiny picture blurs it, which adds a multiple of its Laplacian. Take that out.
    blur = laplace(own, mode="nearest").ravel()
    changes = changes - np.outer(changes @ blur / (blur @ blur or 1.0), blur)
    differences = changes.std(axis=1)
    ordinary = np.sort(differences)[min(ORDINARY_NEIGHBOUR, len(differences) - 1)]
    return differences < min(LARGEST_DIFFERENCE * own.std(), LARGEST_RATIO * ordinary)
