"""Near-duplicates across splits: resized or recompressed copies, which a hash of pixels misses.

Nearest neighbours in feature space are the candidates, and thumbnails decide, since two patches of
sea have features as close as a picture and its copy. A large set is first cut into blocks of
similar pictures, so that time grows linearly, and memory hardly at all.
"""

from collections.abc import Iterator

import numpy as np

from calitune.checks.facts import NearDuplicates
from calitune.core.facts import Facts
from calitune.core.pool import Pool
from calitune.core.split import Pictures, Split
from calitune.dataset.thumbnails import CANDIDATES, CHUNK, THUMBNAIL, are_copies, thumbnail

BLOCK = 5000  # pictures, at most, that are all compared with each other
OVERLAP = 0.05  # of the pictures on each side of a cut are searched from the other side too
SKETCH = 3  # pixels per side of the tiny thumbnails that blocks are cut by


def find_copies(
    pool: Pool, pool_features: np.ndarray, held_out: Split, held_out_features: np.ndarray
) -> list[Facts]:
    """A finding on near-duplicates in two splits or folds, if there are any. No label is used."""
    pairs = copied_pairs(pool, pool_features, held_out, held_out_features)
    ids = [*pool.split.rows["id"], *held_out.rows["id"]]
    named = [(ids[first], ids[second]) for first, second in pairs]
    return [NearDuplicates(pairs=named, in_folds=pool.is_cross_validated)] if pairs else []


def copied_pairs(
    pool: Pool, pool_features: np.ndarray, held_out: Split, held_out_features: np.ndarray
) -> list[tuple[int, int]]:
    """The pairs' rows, counted through the pool and then `held_out`. Features may be on disk."""
    images, in_pool = [*pool.split.images, *held_out.images], len(pool.split)
    parts = np.zeros(len(images), int)  # 0 is for rows that only train
    for number, fold in enumerate(pool.folds, start=1):
        parts[fold.validation] = number
    parts[in_pool:] = len(pool.folds) + 1

    pairs = set()
    for rows, is_own in _blocks(images):
        from_pool, from_held_out = rows[rows < in_pool], rows[rows >= in_pool] - in_pool
        features = np.concatenate([pool_features[from_pool], held_out_features[from_held_out]])
        queries = np.flatnonzero(is_own & (parts[rows] > 0))
        for pair in _copies_among([images[row] for row in rows], features, queries):
            first, second = sorted(rows[pair].tolist())
            is_exact = np.array_equal(images[first], images[second])  # `prepare` names those
            if parts[first] != parts[second] and not is_exact:
                pairs.add((first, second))
    return sorted(pairs)


def _blocks(images: Pictures) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The leaves of a spill tree: each one's rows, and which are its own and not overlap.

    Blocks are halved along the first principal component of their sketches. A copy's sketch is
    almost its original's, so a cut between the two leaves both in the overlap.
    """
    waiting = [(np.arange(len(images)), np.ones(len(images), bool))]
    sketches = np.empty((len(images), SKETCH**2), np.float32)
    if len(images) > BLOCK:
        for row, image in enumerate(images):
            sketch = thumbnail(image, SKETCH).ravel()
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
    images: Pictures, features: np.ndarray, queries: np.ndarray
) -> Iterator[list[int]]:
    """Pairs of one of the rows `queries` and any other row that shows the same picture."""
    thumbnails = np.stack([thumbnail(image, THUMBNAIL) for image in images])
    directions = features - features.mean(0)
    directions /= directions.std(0) + directions.std(0).mean() / 10 + 1e-12
    directions /= np.linalg.norm(directions, axis=1, keepdims=True) + 1e-12
    count = min(CANDIDATES, len(images) - 1)
    for start in range(0, len(queries), CHUNK):
        rows = queries[start : start + CHUNK]
        cosines = directions[rows] @ directions.T
        cosines[np.arange(len(rows)), rows] = -np.inf
        nearest = np.argpartition(-cosines, count - 1, axis=1)[:, :count]
        for row, candidates in zip(rows.tolist(), nearest, strict=True):
            for other in candidates[are_copies(thumbnails[row], thumbnails[candidates])].tolist():
                yield [row, other]
