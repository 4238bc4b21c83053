"""A window turns values of more than 8 bits into grey levels: its low end black, its high white."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from calitune.core.errors import CalituneError
from calitune.dataset.bands import Picked, opaque_value, square
from calitune.dataset.formats.raster import PLAIN, Raster
from calitune.dataset.levels import ends, is_missing, is_within
from calitune.records.dataset import Preprocessing

FLAT = 3  # grey levels; a picture that spans no more is nearly constant


@dataclass(frozen=True)
class Window:
    bands: Sequence[tuple[float, float]]  # three of (low, high), rising with brightness
    unlike: str | None = None
    converted: str | None = None


def window_for(raster: Raster, sample: np.ndarray, how: Preprocessing) -> Window:
    dark, bright = ends(sample)
    found = f"its values run from {dark:.6g} to {bright:.6g}"
    if how.window == "bits":
        if not np.isfinite(raster.values).all() or raster.values.min() < 0:
            raise CalituneError("has negative or non-finite values, which need data.window: auto")
        fits = how.white / 16 < raster.values.max() and bright <= 2 * how.white
        unlike = None if fits else f"{found}, and the model takes {how.white} for white"
        return Window(_as_given(raster, 0, how.white), unlike)

    levels = how.levels.get(raster.kind) or next(iter(how.levels.values()), None)
    unlike = None
    if levels and not is_within(sample, levels):
        unlike = (
            f"{found}, and the training files' from {levels.darkest:.6g} to {levels.brightest:.6g}"
        )
    if how.window != "auto":
        unlike = unlike if levels else f"{found}, and the training files have 8 bits"
        return Window(_as_given(raster, *how.window), unlike)
    if levels:
        return Window(levels.windows, unlike)
    if top := _evident_top(raster, dark, bright):
        return Window([(0, top)] * 3, converted=f"values are scaled to 8 bits, with {top} as white")
    own = (dark, bright if bright > dark else dark + 1)
    return Window([own] * 3, f"{found}, and the training files have 8 bits")


def _as_given(raster: Raster, low: float, high: float) -> list[tuple[float, float]]:
    """A window in the file's own units applies before the picture is inverted, as DICOM's does."""
    if raster.mirror is not None:
        low, high = raster.mirror - high, raster.mirror - low
    return [(low, high)] * 3


def _evident_top(raster: Raster, dark: float, bright: float) -> int | None:
    """White, where only one scale fits. A 12-bit file, for one, could be a dark 16-bit file."""
    if raster.kind != PLAIN or dark < 0:
        return None
    if raster.values.dtype.itemsize == 2 and raster.values.dtype.kind in "ui":
        return 65535 if bright > 65535 / 2 else None
    return next((top for top in (1, 255) if top / 10 < bright <= top), None)


def apply_window(picked: Picked, window: Window, how: Preprocessing) -> np.ndarray:
    """(size, size, 3) uint8. Nodata is black."""
    raster = picked.raster
    planes: list[np.ndarray] = []
    is_grey = raster.values.shape[2] == 1
    for band, (low, high) in enumerate(window.bands):
        if is_grey and band and window.bands[band] == window.bands[0]:
            planes.append(planes[0])
            continue
        stored = raster.values[..., 0 if is_grey else band]
        values = stored.astype(np.result_type(stored.dtype, np.float32))
        values = values - low if raster.mirror is None else (raster.mirror - low) - values
        if how.window != "bits":
            values = values.clip(0, high - low)  # before resizing, or a hot pixel would spread
            values[is_missing(stored, raster.nodata)] = 0
        if picked.alpha is not None:
            opacity = picked.alpha / np.float32(opaque_value(picked.alpha))
            values = values * opacity + (high - low) * (1 - opacity)
        small = square(Image.fromarray(values.astype(np.float32)), how.size, how.fit)
        planes.append(np.rint(small * (255 / (high - low))).clip(0, 255).astype(np.uint8))
    return np.dstack(planes)


def fault_of(sample: np.ndarray, window: Window) -> str | None:
    """What the window has cost this picture, if it is most of it."""
    lows, highs = np.array(window.bands).T
    levels = (sample - lows) / (highs - lows) * 255
    known = np.count_nonzero(np.isfinite(levels))
    # A narrow window rightly leaves much of a scan black: the air around the body.
    if np.count_nonzero(levels > 256) > 0.5 * known or np.count_nonzero(levels < -1) > 0.9 * known:
        return "mostly clipped"
    contrast = max(bright - dark for dark, bright in map(ends, levels.T))
    return "nearly constant" if contrast <= FLAT else None
