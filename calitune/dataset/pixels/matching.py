"""Whether a file is like the training files, in its units, its range of values and its bands.

One that is not still gets a picture and a prediction, but is referred with the reason given here.
"""

import numpy as np

from calitune.core.dataset import Levels, Preprocessing
from calitune.dataset.pixels.raster import CT, PLAIN, Raster
from calitune.dataset.pixels.window import FULL_SCALES, Window

AIR = (-1100, -900)  # in Hounsfield units
COLOURFUL = 8  # grey levels between a pixel's red, green and blue, on average


def compare_with_training(
    pixels: np.ndarray,
    band_count: int,
    deep: tuple[Raster, Window] | None,
    preprocessing: Preprocessing,
) -> tuple[str | None, str | None]:
    """Why the file is unlike the training files or, if it is not, what had to be assumed.

    `deep` is the raster and the window behind the `pixels`, for a file of more than 8 bits.
    """
    if deep:
        scale = _other_units(*deep, preprocessing) or _other_range(*deep, preprocessing)
    else:
        scale = _unexpected_8_bits(preprocessing)
    if unlike := scale or _other_bands(pixels, band_count, preprocessing):
        return unlike, None
    trained = preprocessing.levels
    if deep and deep[0].kind == PLAIN and CT in trained and PLAIN not in trained:
        return None, "values are taken for Hounsfield units, as the darkest are those of air"
    if band_count == 1 and preprocessing.band_counts and 1 not in preprocessing.band_counts:
        return None, "the one band stands for red, green and blue"
    return None, None


def _unexpected_8_bits(preprocessing: Preprocessing) -> str | None:
    full_scales = [[(0, top)] * 3 for top in FULL_SCALES]
    kept_full_scale = preprocessing.window == "auto" and all(
        levels.windows in full_scales for levels in preprocessing.levels.values()
    )
    if preprocessing.has_8_bits or kept_full_scale:
        return None
    return "it has 8 bits, by an unknown window, and the training files have more"


def _other_units(raster: Raster, window: Window, preprocessing: Preprocessing) -> str | None:
    """How the file's units or depth differ from training, which its range alone may not show."""
    if not preprocessing.levels or raster.kind in preprocessing.levels:
        return None
    trained = f"the training files are {' and '.join(preprocessing.levels)}"
    if raster.kind != PLAIN:
        return f"it is {raster.kind}, and {trained}, whose scale may differ"
    if CT not in preprocessing.levels:
        return f"it does not state its depth or units, and {trained}; give the DICOM file itself"
    if AIR[0] <= window.dark <= AIR[1]:
        return None
    return f"it is not known to be in Hounsfield units, and {trained}; give the DICOM file itself"


def _other_range(raster: Raster, window: Window, preprocessing: Preprocessing) -> str | None:
    found = f"its values run from {window.dark:.6g} to {window.bright:.6g}"
    if preprocessing.window == "bits":
        trained = f"the model takes {preprocessing.white} for white"
        return None if _suits_white(raster, window, preprocessing) else f"{found}, and {trained}"
    if levels := preprocessing.levels_for(raster.kind):
        trained = f"the training files' from {levels.darkest:.6g} to {levels.brightest:.6g}"
        return None if _is_within(window, levels) else f"{found}, and {trained}"
    # A window converts such a file only where its scale is evident.
    return None if window.converted else f"{found}, and the training files have 8 bits"


def _is_within(window: Window, levels: Levels) -> bool:
    """Whether an image is on the training images' scale. True of every training image."""
    dark, bright = window.dark, window.bright
    span = levels.brightest - levels.darkest
    overlaps = bright >= levels.darkest - span / 10 and dark <= levels.brightest + span / 10
    overflows = bright > levels.brightest + 2 * span or dark < levels.darkest - 2 * span
    is_faint = 0 < bright - dark < min(levels.least_contrast / 4, span / 10)
    return overlaps and not overflows and not is_faint


def _suits_white(raster: Raster, window: Window, preprocessing: Preprocessing) -> bool:
    """Whether a file's values suit the window `bits`, judged by the value of white alone."""
    if raster.top is not None and not preprocessing.levels:
        is_shallower = 2 * raster.top < preprocessing.white
        if is_shallower or window.bright > preprocessing.white:
            return False
    return bool(
        preprocessing.white / 16 < raster.values.max() and window.bright <= 2 * preprocessing.white
    )


def _other_bands(pixels: np.ndarray, count: int, preprocessing: Preprocessing) -> str | None:
    if not preprocessing.band_counts or count in preprocessing.band_counts:
        return None
    if preprocessing.bands:
        trained = " or ".join(map(str, preprocessing.band_counts))
        return f"it has {count} bands, and the training files have {trained}"
    if count == 3 and np.ptp(pixels, axis=2).mean() > COLOURFUL:
        return "it is in colour, and the training files are grey"
    return None
