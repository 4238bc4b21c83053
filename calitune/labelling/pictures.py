"""An image as a person sees it: whole, in its own shape, and through a window of their choice."""

import math

import numpy as np

from calitune.core.dataset import Preprocessing
from calitune.core.shape import Shape
from calitune.dataset.pixels.formats import Source, opened
from calitune.dataset.pixels.images import load_image, shape_of
from calitune.dataset.pixels.raster import Picked, pick_bands
from calitune.dataset.pixels.window import Window, apply_window

Region = tuple[float, float, float, float]  # left, top, right and bottom, from 0 to 1


def shown(
    source: Source,
    preprocessing: Preprocessing,
    side: int | None = None,
    window: tuple[float, float] | None = None,
) -> np.ndarray:
    """(height, width, 3) uint8, whose longer side is `side`, or else with the file's own pixels.

    `window` gives the values that become black and white, in place of the project's window.
    """
    own = shape_of(source)
    whole = _whole(preprocessing, own.scaled(side / max(own)) if side else own)
    if window is None:
        return load_image(source, whole).pixels
    return apply_window(_read(source, whole), Window([window] * 3, *window), whole)


def value_range(source: Source, preprocessing: Preprocessing, part: Region) -> tuple[float, float]:
    """The darkest and the brightest value in a part of the image, as `shown` takes a window."""
    raster = _read(source, _whole(preprocessing, shape_of(source))).raster
    (height, width, _), (left, top, right, bottom) = raster.values.shape, part
    rows = slice(int(top * height), math.ceil(bottom * height))
    columns = slice(int(left * width), math.ceil(right * width))
    values = raster.values[rows, columns]
    is_known = np.isfinite(values)
    values = values[is_known if raster.nodata is None else is_known & ~raster.nodata[rows, columns]]
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    if raster.mirror is not None:
        low, high = raster.mirror - high, raster.mirror - low
    return low, high if high > low else low + 1


def _whole(preprocessing: Preprocessing, shape: Shape) -> Preprocessing:
    return preprocessing.replace(size=shape, fit="squash")


def _read(source: Source, preprocessing: Preprocessing) -> Picked:
    with opened(source, preprocessing) as header:
        return pick_bands(header.read(), preprocessing.bands)
