"""Images that look alike: copies, other exposures, flips, quarter turns and a clip's frames.

A sketch's pattern is its fine detail, with brightness and contrast divided out. What the whole data
set has in common is removed too, or aligned pictures such as radiographs would all match. Two
images are linked where their patterns correlate far more than either does with other images,
or where they belong to a clump that a wide gap parts from all others.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh
from scipy.sparse import coo_array, csgraph

from calitune.dataset.pixels.identity import SIDE

DETAIL, SURROUND = 1.5, 2.0  # pixels: the blur that is subtracted, and the one that gives contrast
FAINTEST = 0.005  # contrast in log brightness; less is taken for none
SAMPLE = 2000  # images that the common components are fitted to
MOST_COMPONENTS = 24
IMAGES_PER_COMPONENT = 20
SAME_SCENE = 0.8  # images that correlate more count once in that fit
STRANGERS = 256  # images that give each image's spread of chance correlations
DEVIATIONS = 10  # of that spread, which a link must exceed
LEAST, LEAST_TURNED, LEAST_IN_SEQUENCE, ENOUGH = 0.5, 0.7, 0.4, 0.97  # correlations
CLUMPS, GAP = (0.9, 0.85, 0.8, 0.75, 0.7), 0.2  # correlations within a clump, and the drop outside
BLOCK = 4000  # images, at most, that are all compared with each other
OVERLAP = 0.05  # of the images on each side of a cut between blocks are in both

Links = tuple[np.ndarray, np.ndarray, np.ndarray]  # the rows of pairs, and their distances


def look_alikes(sketches: np.ndarray, in_sequence: np.ndarray) -> coo_array:
    """(N, N) sparse distances, 2 less the correlation, between (N, SIDE, SIDE) grey sketches.

    The first rows must be a random sample. `in_sequence` are the rows in the order of their names.
    Only a spanning forest of the links is kept.
    """
    turned, orientations = _turned_alike(sketches)
    common, when_turned = (_Common.of(patterns_of(each[:SAMPLE])) for each in (sketches, turned))
    found = [*_links(sketches, common, LEAST), *_successors(sketches, common, in_sequence)]
    for first, second, distances in _links(turned, when_turned, LEAST_TURNED):
        # Turning splits aligned pictures into a few sets, whose likeness then passes for a scene's.
        kept = orientations[first] != orientations[second]
        found.append((first[kept], second[kept], distances[kept]))
    first, second, distances = map(np.concatenate, zip(*found, strict=True))
    return coo_array((distances, (first, second)), shape=(len(sketches),) * 2)


def patterns_of(sketches: np.ndarray) -> np.ndarray:
    """(N, SIDE²) local contrast in log brightness, of unit length. A plain picture's is zero."""
    detail = np.log(sketches.astype(np.float32) + 8)  # the offset quietens noise in the dark
    detail -= _blurred(detail, DETAIL)
    is_plain = np.abs(detail).max(axis=(1, 2)) < 2 * FAINTEST
    detail /= np.sqrt(_blurred(detail**2, SURROUND)) + FAINTEST
    detail[is_plain] = 0
    return _unit(detail.reshape(len(detail), -1))


@dataclass(frozen=True)
class _Common:
    """The mean and the principal components of a data set's patterns."""

    mean: np.ndarray
    components: np.ndarray  # (SIDE², count)

    @classmethod
    def of(cls, patterns: np.ndarray) -> "_Common":
        # Each scene counts once, or a long clip would be a component, and be removed.
        centred = _unit(patterns - patterns.mean(0))
        scenes = csgraph.connected_components(centred @ centred.T > SAME_SCENE)[1]
        patterns = patterns[np.unique(scenes, return_index=True)[1]]
        count = min(MOST_COMPONENTS, len(patterns) // IMAGES_PER_COMPONENT)
        mean = patterns.mean(0) * (len(patterns) >= IMAGES_PER_COMPONENT / 2)
        if not count:
            return cls(mean, np.zeros((SIDE**2, 0), np.float32))
        centred, largest = patterns - mean, (SIDE**2 - count, SIDE**2 - 1)
        return cls(mean, eigh(centred.T @ centred, subset_by_index=largest)[1])

    def removed_from(self, patterns: np.ndarray) -> np.ndarray:
        own = (patterns - self.mean) * patterns.any(axis=1, keepdims=True)
        return _unit(own - own @ self.components @ self.components.T)


def _successors(sketches: np.ndarray, common: _Common, rows: np.ndarray) -> Iterator[Links]:
    """Where most images resemble the next, as a clip's frames do, a weaker likeness links them."""
    parts = []
    for start in range(0, len(rows), BLOCK):
        patterns = common.removed_from(patterns_of(sketches[rows[start : start + BLOCK + 1]]))
        parts.append((patterns[:-1] * patterns[1:]).sum(axis=1))
    found = np.concatenate(parts)
    if 2 * (kept := found > LEAST_IN_SEQUENCE).sum() > max(len(found), IMAGES_PER_COMPONENT):
        yield rows[:-1][kept], rows[1:][kept], 2 - found[kept]


def _links(sketches: np.ndarray, common: _Common, least: float) -> Iterator[Links]:
    """Each block's pairs that correlate far more than by chance, or that share a clump."""
    strangers = common.removed_from(patterns_of(sketches[:STRANGERS]))
    for rows in _blocks(sketches):
        patterns = common.removed_from(patterns_of(sketches[rows]))
        # A robust standard deviation. Correlations are nearly normal after Fisher's transformation.
        spread = np.median(np.abs(patterns @ strangers.T), axis=1) / 0.675
        needed = np.tanh(DEVIATIONS * spread).clip(least, ENOUGH)
        correlations = patterns @ patterns.T
        first, second = np.nonzero(correlations > LEAST)
        found = correlations[first, second]
        kept = found > np.maximum(needed[first], needed[second])
        if not kept.all():
            clumps = _clumps(_forest(first, second, found, len(rows)))
            kept |= (clumps[first] == clumps[second]) & (found > least)
        forest = _forest(first[kept], second[kept], found[kept], len(rows))
        yield rows[forest.row], rows[forest.col], forest.data


def _forest(first: np.ndarray, second: np.ndarray, found: np.ndarray, count: int) -> coo_array:
    """The minimum spanning forest of these links, whose correlations are `found`."""
    once = first < second
    graph = coo_array((2 - found[once], (first[once], second[once])), (count, count))
    return coo_array(csgraph.minimum_spanning_tree(graph))


def _clumps(forest: coo_array) -> np.ndarray:
    """(N,) each image's clump: a component that hardly grows when its threshold drops by `GAP`.

    With only a few scenes, as in a webcam's bursts, chance correlations spread too widely to judge
    a link by. Look-alikes of one class, such as digits, shade into each other and form no clump.
    """

    def components(least: float) -> tuple[np.ndarray, np.ndarray]:
        kept = forest.data < 2 - least
        graph = coo_array((forest.data[kept], (forest.row[kept], forest.col[kept])), forest.shape)
        labels = csgraph.connected_components(graph, directed=False)[1]
        return labels, np.bincount(labels)[labels]

    clumps = -1 - np.arange(forest.shape[0])
    for step, least in enumerate(CLUMPS):
        (_, sizes), (loose, loose_sizes) = components(least), components(least - GAP)
        is_apart = np.isin(loose, loose[sizes >= 0.8 * loose_sizes])
        clumps[is_apart] = loose[is_apart] + step * len(clumps)
    return clumps


def _blocks(sketches: np.ndarray) -> Iterator[np.ndarray]:
    """The rows of each leaf of a spill tree, so that a large set's time grows almost linearly.

    A block is halved along the first principal component of its images' coarse shading, in which
    relatives hardly differ.
    """
    quarters = sketches.reshape(len(sketches), 4, SIDE // 4, 4, SIDE // 4)
    shading = np.log(quarters.mean(axis=(2, 4), dtype=np.float32) + 8).reshape(len(sketches), -1)
    shading = _unit(shading - shading.mean(axis=1, keepdims=True))
    waiting = [np.arange(len(sketches))]
    while waiting:
        rows = waiting.pop()
        if len(rows) <= BLOCK:
            yield rows
            continue
        centred = shading[rows] - shading[rows].mean(0)
        widest = np.linalg.eigh(centred.T @ centred).eigenvectors[:, -1]
        ranked = rows[np.argsort(centred @ widest, kind="stable")]
        half = int(len(rows) * (0.5 + OVERLAP))
        waiting += [ranked[:half], ranked[-half:]]


def _turned_alike(sketches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each sketch in the orientation that its centre of brightness selects, and which of the 8."""
    ramp = np.linspace(-1, 1, SIDE)
    down, across = (sketches.sum(axis, np.int32)[:, None, None] @ ramp for axis in (2, 1))
    sketches = np.where(down < 0, sketches[:, ::-1], sketches)
    sketches = np.where(across < 0, sketches[:, :, ::-1], sketches)
    sketches = np.where(is_swapped := abs(down) < abs(across), sketches.swapaxes(1, 2), sketches)
    return sketches, (4 * (down < 0) + 2 * (across < 0) + is_swapped).ravel()


def _blurred(pictures: np.ndarray, sigma: float) -> np.ndarray:
    """A Gaussian blur as two matrix products, which at this size is quicker than a filter."""
    places = np.arange(SIDE, dtype=np.float32)
    weights = np.exp(-0.5 * ((places[:, None] - places) / sigma) ** 2)
    weights[weights < 1e-6] = 0  # denormal numbers are slow
    weights /= weights.sum(axis=1, keepdims=True)
    return np.asarray(weights @ (pictures.reshape(-1, SIDE) @ weights.T).reshape(pictures.shape))


def _unit(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-6))
