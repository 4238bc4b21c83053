"""The levels of the training files of more than 8 bits, measured on a sample of their pixels."""

from collections.abc import Sequence

import numpy as np

from calitune.dataset.formats.raster import Raster
from calitune.records.dataset import Levels

SAMPLE = 2048  # pixels of each image
PERCENTILES = (0.5, 99.5)
FULL_SCALES = (1, 255, 65535)


def is_missing(values: np.ndarray, nodata: float | None) -> np.ndarray:
    missing = ~np.isfinite(values)
    return missing if nodata is None else missing | (values == nodata)


def sample_of(raster: Raster) -> np.ndarray:
    """(SAMPLE, 3) values that rise with brightness, with NaN for nodata."""
    height, width, bands = raster.values.shape
    if height * width <= SAMPLE:
        places = np.arange(SAMPLE) % (height * width)
    else:
        places = np.random.default_rng(0).integers(height * width, size=SAMPLE)
    values = raster.values[places // width, places % width]
    sample = np.where(is_missing(values, raster.nodata), np.nan, values.astype(np.float64))
    if raster.mirror is not None:
        sample = raster.mirror - sample
    return sample.repeat(3 // bands, axis=1)


def ends(values: np.ndarray) -> tuple[float, float]:
    """The dark and the bright end of some values, without nodata and outliers."""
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


def measure(samples: Sequence[np.ndarray]) -> Levels:
    pooled = np.concatenate(samples)
    windows = np.array([ends(band) for band in pooled.T])
    low, high = windows.min(), windows.max()
    for top in FULL_SCALES:
        if low >= 0 and high <= top and high - low > top / 2:
            windows[:] = 0, top  # ordinary pictures in another type of number, best left alone
    for window in windows:
        if window[0] == window[1]:  # a constant band
            window[:] = min(window[0], 0), max(window[1], 1)
    of_images = np.array([ends(sample) for sample in samples])
    contrasts = [bright - dark for dark, bright in of_images if bright > dark]
    return Levels(
        windows=windows.tolist(),
        darkest=of_images.min(),
        brightest=of_images.max(),
        least_contrast=min(contrasts, default=0),
    )


def is_within(sample: np.ndarray, levels: Levels) -> bool:
    """Whether an image is on the training images' scale. Each of those always is."""
    dark, bright = ends(sample)
    span = levels.brightest - levels.darkest
    overlaps = bright >= levels.darkest - span / 10 and dark <= levels.brightest + span / 10
    overflows = bright > levels.brightest + 2 * span or dark < levels.darkest - 2 * span
    is_faint = 0 < bright - dark < min(levels.least_contrast / 4, span / 10)
    return overlaps and not overflows and not is_faint
