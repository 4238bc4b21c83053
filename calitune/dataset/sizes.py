"""The images' own size and shape, the size that the network sees, and the one that is stored."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from calitune.core.errors import CalituneError
from calitune.core.shape import SHORTEST, Shape
from calitune.core.work import SMALLEST_SIDE
from calitune.dataset.entries import Entry
from calitune.dataset.params import DataParams
from calitune.dataset.pixels.images import shape_of
from calitune.dataset.units import rank

SAMPLE = 500  # headers that are read
ALIKE = 1.15  # proportions that differ by less than this factor are one shape
MOSTLY = 0.8  # of the images must have that shape


@dataclass(frozen=True)
class Sizes:
    own: Shape  # of a typical image
    input: Shape  # that the network sees
    stored: Shape  # no larger than the images came; the network enlarges them


def sizes_of(entries: Sequence[Entry], params: DataParams) -> Sizes:
    """Resolve data.image_size for these images, from a sample of their headers."""
    shapes = []
    for entry in sorted(entries, key=lambda entry: rank(entry.id, 0))[:SAMPLE]:
        with suppress(CalituneError):  # decoding names every unreadable file
            shapes.append(shape_of(entry.image))
    own = typical_shape(shapes or [Shape.of(SMALLEST_SIDE)], params.keep_shape)
    if params.image_size != "auto":
        size = Shape.of(params.image_size)
    else:
        side = min(max(own.side, SMALLEST_SIDE), params.max_auto_size)
        is_fit = side == own.side and min(own) >= SHORTEST
        size = own if is_fit else Shape.of(int(side)) if own.is_square else own.within(side)
    largest = Shape.of(np.max(shapes or [size], axis=0).tolist())
    if params.fit == "squash":
        return Sizes(own, size, Shape(*map(min, size, largest)))
    factor = max(largest.height / size.height, largest.width / size.width)
    return Sizes(own, size, size.scaled(min(1, factor)))


def typical_shape(shapes: Sequence[Shape], keeps_shape: bool) -> Shape:
    """The median shape if most have its proportions, and else a square of the median short side."""
    median = Shape(*map(median_low, zip(*shapes, strict=True)))
    ratios = np.array([s.height / s.width for s in shapes]) / (median.height / median.width)
    is_one_shape = (np.abs(np.log(ratios)) < np.log(ALIKE)).mean() >= MOSTLY
    return median if keeps_shape and is_one_shape else Shape.of(median_low(map(min, shapes)))
