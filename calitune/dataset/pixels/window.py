"""A window turns values of more than 8 bits into grey levels: its low end black, its high white."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from calitune.core.dataset import Levels, Preprocessing
from calitune.core.errors import CalituneError
from calitune.dataset.pixels.raster import PLAIN, Picked, Raster, opaque_value, resized

SAMPLE = 2048  # pixels of each image
PERCENTILES = (0.5, 99.5)
FULL_SCALES = (1, 255, 65535)
FILLS = (0, -9999, -32768, 32767, 65535)  # that files use for no value, without saying so
RARE = 1  # percent of the images, at least, must have a mark for the window to keep it
FLAT = 3  # grey levels; a picture that spans no more is nearly constant


@dataclass(frozen=True)
class Window:
    """The window for one file."""

    bands: Sequence[tuple[float, float]]  # three of (low, high), rising with brightness
    dark: float  # the `robust_range` of the file's values, as they compare with the training files'
    bright: float
    converted: str | None = None
    extremes: Sequence[tuple[float, float]] | None = None  # as `Levels` has them


def sample_of(raster: Raster) -> np.ndarray:
    """(SAMPLE, 3) values that rise with brightness, with NaN for nodata."""
    height, width, bands = raster.values.shape
    if height * width <= SAMPLE:
        places = np.arange(SAMPLE) % (height * width)
    else:
        places = np.random.default_rng(0).integers(height * width, size=SAMPLE)
    indices = places // width, places % width
    sample = raster.values[indices].astype(np.float64)
    sample[~np.isfinite(sample)] = np.nan
    if raster.nodata is not None:
        sample[raster.nodata[indices]] = np.nan
    if raster.mirror is not None:
        sample = raster.mirror - sample
    sample = sample.repeat(3 // bands, axis=1)
    if (sample == sample[0]).all():  # an even ground, whose few marks the sample may have missed
        marks = extremes_of(raster)
        sample[:2] = np.where(np.isclose(marks, sample[0], atol=0), sample[0], marks)
    return sample


def extremes_of(raster: Raster) -> np.ndarray:
    """(2, 3) as `sample_of`: the darkest and brightest mark of 2 × 2 pixels, so no hot pixel."""
    values = raster.values.astype(np.float32)
    is_fill = ~(np.abs(values) < 1e30) | np.isin(raster.values, FILLS)
    values[is_fill if raster.nodata is None else is_fill | raster.nodata] = np.nan
    values = values if raster.mirror is None else raster.mirror - values
    ends = []
    for erode, reduce in ((np.maximum, np.fmin), (np.minimum, np.fmax)):
        eroded = erode(values[1:], values[:-1])
        eroded = erode(eroded[:, 1:], eroded[:, :-1])
        ends.append([reduce.reduce(band, axis=None, initial=np.nan) for band in eroded.T])
    return np.array(ends).repeat(3 // values.shape[2], axis=1)


def robust_range(values: np.ndarray) -> tuple[float, float]:
    """The low and the high `PERCENTILES` of the values, without nodata and fill values."""
    values = values[np.isfinite(values)]
    if not len(values):
        return 0.0, 0.0
    # A fill value that no tag declares, such as 65535 or -9999, lies far beyond all the others.
    inner = values[(values > values.min()) & (values < values.max())]
    if len(inner) and (spread := np.ptp(inner)):
        values = values[(values >= inner.min() - spread) & (values <= inner.max() + spread)]
    low, high = np.percentile(values, PERCENTILES)
    if low == high:  # a few marks on an even ground
        low, high = values.min(), values.max()
    return float(low), float(high)


def measure_levels(samples: Sequence[np.ndarray], mirrors: Sequence[float | None]) -> Levels:
    """The automatic window and the range of training files of one kind, from each one's sample.

    That is `sample_of` it, with its `extremes_of` as two more rows.
    """
    samples = _on_one_scale(samples, mirrors)
    ends, samples = np.array([each[-2:] for each in samples]), [each[:-2] for each in samples]
    pooled = np.concatenate(samples)
    windows = np.array([robust_range(band) for band in pooled.T])
    low, high = windows.min(), windows.max()
    for top in FULL_SCALES:
        if low >= 0 and high <= top and high - low > top / 2:
            windows[:] = 0, top  # ordinary pictures in another type of number, best left alone
    for window in windows:
        if window[0] == window[1]:  # a constant band
            window[:] = min(window[0], 0), max(window[1], 1)
    of_images = np.array([robust_range(sample) for sample in samples])
    contrasts = [bright - dark for dark, bright in of_images if bright > dark]
    return Levels(
        windows=windows.tolist(),
        darkest=of_images.min(),
        brightest=of_images.max(),
        least_contrast=min(contrasts, default=0),
        extremes=_marks_beyond(windows, ends),
    )


def _marks_beyond(windows: np.ndarray, ends: np.ndarray) -> list[tuple[float, float]] | None:
    """Each band's range with the images' small marks, if any lies a whole window outside it.

    `windows` are (3, 2), and `ends` (N, 2, 3). A percentile misses a small, bright finding.
    """
    lows, highs = windows.T
    ends = np.sort(np.where(np.isnan(ends), (lows + highs) / 2, ends), axis=1)
    darkest = np.percentile(ends[:, 0], RARE, axis=0, method="higher")
    brightest = np.percentile(ends[:, 1], 100 - RARE, axis=0, method="lower")
    if (np.maximum(lows - darkest, brightest - highs) <= highs - lows).all():
        return None
    return list(zip(np.minimum(darkest, lows), np.maximum(brightest, highs), strict=True))


def _on_one_scale(
    samples: Sequence[np.ndarray], mirrors: Sequence[float | None]
) -> Sequence[np.ndarray]:
    """Undo the inversion of files in which zero is white, if it moves them to another range.

    That happens where files state more bits than they use: 0 to 4095 of 16 bits would become 61440
    to 65535. `window_for` then inverts them after the window.
    """
    centres = [mirror / 2 for mirror in mirrors if mirror is not None]
    if len(centres) in (0, len(samples)):
        return samples
    pairs = zip(samples, mirrors, strict=True)
    stored = [sample if mirror is None else mirror - sample for sample, mirror in pairs]
    extremes = np.array([robust_range(sample) for sample in stored])
    spans_centre = any(extremes.min() < centre < extremes.max() for centre in set(centres))
    return samples if spans_centre else stored


def window_for(raster: Raster, sample: np.ndarray, preprocessing: Preprocessing) -> Window:
    dark, bright = robust_range(sample)
    mirror = raster.mirror
    stored = (dark, bright) if mirror is None else (mirror - bright, mirror - dark)
    if preprocessing.window == "bits":
        if not np.isfinite(raster.values).all() or raster.values.min() < 0:
            raise CalituneError("has negative or non-finite values, which need data.window: auto")
        return Window(_as_given(raster, 0, preprocessing.white), *stored)

    levels = preprocessing.levels_for(raster.kind)
    inverts_last = levels and _is_among(stored, levels) and not _is_among((dark, bright), levels)
    if preprocessing.window != "auto":
        bands = _as_given(raster, *preprocessing.window)
        return Window(bands, *(stored if inverts_last else (dark, bright)))
    if levels and inverts_last:
        said = "zero is white, and the picture is inverted after the window"
        return Window(_as_given(raster, *levels.windows[0]), *stored, said)
    if levels:
        return Window(levels.windows, dark, bright, extremes=levels.extremes)
    if top := _evident_top(raster, dark, bright):
        said = f"values are scaled to 8 bits, with {top} as white"
        return Window([(0, top)] * 3, dark, bright, said)
    return Window([(dark, bright if bright > dark else dark + 1)] * 3, dark, bright)


def _is_among(file_range: tuple[float, float], levels: Levels) -> bool:
    return levels.darkest <= sum(file_range) / 2 <= levels.brightest


def _as_given(raster: Raster, low: float, high: float) -> list[tuple[float, float]]:
    """Each band's window from one in the file's units, which applies before any inversion."""
    if raster.mirror is not None:
        low, high = raster.mirror - high, raster.mirror - low
    return [(low, high)] * 3


def _evident_top(raster: Raster, dark: float, bright: float) -> int | None:
    """The value of white, or None if it is ambiguous: 12 bits could also be a dark 16 bits."""
    if raster.kind != PLAIN or dark < 0:
        return None
    if raster.values.dtype.itemsize == 2 and raster.values.dtype.kind in "ui":
        return 65535 if bright > 65535 / 2 else None
    return next((top for top in (1, 255) if top / 10 < bright <= top), None)


def apply_window(picked: Picked, window: Window, preprocessing: Preprocessing) -> np.ndarray:
    """(height, width, 3) uint8. Nodata is black."""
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
        if window.extremes:
            values = _compressed(values, high - low, np.subtract(window.extremes[band], low))
        if preprocessing.window != "bits":
            values = values.clip(0, high - low)  # before resizing, or a hot pixel would spread
            values[~np.isfinite(stored)] = 0
            if raster.nodata is not None:
                values[raster.nodata[..., 0 if is_grey else band]] = 0
        if picked.alpha is not None:
            opacity = picked.alpha / np.float32(opaque_value(picked.alpha))
            values = values * opacity + (high - low) * (1 - opacity)
        small = resized(
            Image.fromarray(values.astype(np.float32)), preprocessing.size, preprocessing.fit
        )
        planes.append(np.rint(small * (255 / (high - low))).clip(0, 255).astype(np.uint8))
    return np.dstack(planes)


def _compressed(values: np.ndarray, width: float, extremes: np.ndarray) -> np.ndarray:
    """Map `extremes` to 0 and `width`, linearly in pieces. The window keeps a third or more."""
    outside = extremes[1] - extremes[0] - width
    slope = 2 * width / max(outside, 2 * width)
    inside = values.clip(0, width)
    bent = inside + slope * (values - inside - extremes[0])
    return np.asarray(bent * (width / (width + slope * outside)))


def fault_of(sample: np.ndarray, window: Window) -> str | None:
    """Whether the window leaves the picture "mostly clipped" or "nearly constant"; else None."""
    lows, highs = np.array(window.bands).T
    levels = (sample - lows) / (highs - lows) * 255
    known = np.count_nonzero(np.isfinite(levels))
    # A narrow window rightly leaves much of a scan black: the air around the body.
    if np.count_nonzero(levels > 256) > 0.5 * known or np.count_nonzero(levels < -1) > 0.9 * known:
        return "mostly clipped"
    contrast = max(bright - dark for dark, bright in map(robust_range, levels.T))
    return "nearly constant" if contrast <= FLAT else None
