"""Resized or recompressed copies of one picture in two splits, which a hash of pixels misses.

Features find each picture's nearest few. They cannot decide, since two patches of sea have
features as close as a picture and its copy. Small thumbnails then do. A large set is first cut
into blocks of similar pictures, so that time grows in step with it, and memory hardly at all.
"""

from collections.abc import Iterator

import numpy as np
from numpy.polynomial.legendre import legvander2d
from PIL import Image
from scipy.ndimage import laplace

from calitune.core.callers import caller
from calitune.core.errors import abridge
from calitune.core.pool import Pool
from calitune.core.records import Finding
from calitune.core.split import Pictures, Split

BLOCK = 5000  # pictures, at most, that are all compared with each other
OVERLAP = 0.05  # of the pictures on each side of a cut are searched from the other side too
SKETCH = 3  # pixels a side of what the cuts go by
CHUNK = 256  # rows compared at a time

CANDIDATES = 30
THUMBNAIL = 16  # pixels a side: too coarse for resizing or compression to show
LARGEST_DIFFERENCE = 0.25  # between a copy's thumbnails, as a proportion of their contrast
LARGEST_DETAIL_DIFFERENCE = 0.7  # the same without the lighting; unrelated details give 1.4
LARGEST_RATIO = 0.3  # of the difference to that from an ordinary neighbour
ORDINARY_NEIGHBOUR = 4  # its rank, so that a picture may have this many copies
LIGHTING_DEGREE = 3  # of the polynomial in x and y that stands for uneven light


def find_copies(
    pool: Pool, pool_features: np.ndarray, held_out: Split, held_out_features: np.ndarray
) -> list[Finding]:
    """No label is used. Under cross-validation each fold counts as a split."""
    pairs = copied_pairs(pool, pool_features, held_out, held_out_features)
    if not pairs:
        return []

    ids = [*pool.split.rows["id"], *held_out.rows["id"]]
    named = abridge((f"{ids[first]} ≈ {ids[second]}" for first, second in pairs), 20, "; ")
    where = "splits or folds" if pool.is_cross_validated else "splits"
    message = (
        f"These look like one picture in two {where}, perhaps resized or recompressed, which "
        f"flatters the scores: {named}. Leave one of each pair out, {caller().how_to_correct}."
    )
    return [Finding("near_duplicates", None, message)]


def copied_pairs(
    pool: Pool, pool_features: np.ndarray, held_out: Split, held_out_features: np.ndarray
) -> list[tuple[int, int]]:
    """Rows count through the pool and then the held-out split. Features are read by the block."""
    images, in_pool = [*pool.split.images, *held_out.images], len(pool.split)
    parts = np.zeros(len(images), int)  # 0 is for rows that only train
    for number, fold in enumerate(pool.folds, start=1):
        parts[fold.validation] = number
    parts[in_pool:] = len(pool.folds) + 1

    pairs = set()
    for rows, is_own in _blocks(images):
        from_pool, from_held_out = rows[rows < in_pool], rows[rows >= in_pool] - in_pool
        features = np.concatenate([pool_features[from_pool], held_out_features[from_held_out]])
        asking = np.flatnonzero(is_own & (parts[rows] > 0))
        for pair in _copies_among([images[row] for row in rows], features, asking):
            first, second = sorted(rows[pair].tolist())
            is_exact = np.array_equal(images[first], images[second])  # `prepare` names those
            if parts[first] != parts[second] and not is_exact:
                pairs.add((first, second))
    return sorted(pairs)


def _blocks(images: Pictures) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each block's rows, in order, and which are its own. The others are there to be found.

    Blocks are halved along the direction in which their sketches differ most. A copy's sketch is
    almost its original's, so a cut between the two leaves both in the overlap.
    """
    waiting = [(np.arange(len(images)), np.ones(len(images), bool))]
    sketches = np.empty((len(images), SKETCH**2), np.float32)
    if len(images) > BLOCK:
        for row, image in enumerate(images):
            sketch = _thumbnail(image, SKETCH).ravel()
            sketches[row] = sketch - sketch.mean()  # a brighter copy is still a copy
    while waiting:
        rows, is_own = waiting.pop()
        if len(rows) <= BLOCK:
            yield rows, is_own
            continue
        centred = sketches[rows] - sketches[rows].mean(0)
        widest = np.linalg.eigh(centred.T @ centred).eigenvectors[:, -1]
        rank = np.argsort(np.argsort(centred @ widest)) / len(rows)
        for is_on_side in (rank < 0.5, rank >= 0.5):
            kept = is_on_side | (np.abs(rank - 0.5) < OVERLAP)
            waiting.append((rows[kept], (is_own & is_on_side)[kept]))


def _copies_among(
    images: Pictures, features: np.ndarray, asking: np.ndarray
) -> Iterator[list[int]]:
    """Pairs of a row that is `asking` and any other row that shows the same picture."""
    thumbnails = np.stack([_thumbnail(image, THUMBNAIL) for image in images])
    directions = features - features.mean(0)
    directions /= directions.std(0) + directions.std(0).mean() / 10 + 1e-12
    directions /= np.linalg.norm(directions, axis=1, keepdims=True) + 1e-12
    count = min(CANDIDATES, len(images) - 1)
    for start in range(0, len(asking), CHUNK):
        rows = asking[start : start + CHUNK]
        closeness = directions[rows] @ directions.T
        closeness[np.arange(len(rows)), rows] = -np.inf
        nearest = np.argpartition(-closeness, count - 1, axis=1)[:, :count]
        for row, candidates in zip(rows.tolist(), nearest, strict=True):
            for other in candidates[_are_copies(thumbnails[row], thumbnails[candidates])].tolist():
                yield [row, other]


def _thumbnail(image: np.ndarray, side: int) -> np.ndarray:
    """Grey, since compression spoils colour first."""
    grey = Image.fromarray(np.asarray(image)).convert("F")
    return np.asarray(grey.resize((side, side), Image.Resampling.BILINEAR))


def _are_copies(own: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """A copy is close in itself, in its details too, and far closer than others usually come."""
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
    """What is left without the lighting, which may be most of the contrast of a plain surface."""
    inner = thumbnails[:, 1:-1, 1:-1]  # at the border, resizing bends an even gradient
    axis = np.linspace(-1, 1, THUMBNAIL - 2)
    x, y = np.meshgrid(axis, axis)
    lighting = legvander2d(x.ravel(), y.ravel(), [LIGHTING_DEGREE] * 2)
    pixels = inner.reshape(len(inner), -1)
    return pixels - pixels @ np.linalg.pinv(lighting).T @ lighting.T
