"""What every format's reader gives: the size from the header, and on request the values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from calitune.core.errors import CalituneError

PLAIN = "images of more than 8 bits"


@dataclass(frozen=True)
class Raster:
    """A picture in its file's own units, the right way up."""

    values: np.ndarray  # (H, W, bands); uint8 is what a screen shows, any other type needs a window
    # Whether the last band is transparency. GDAL and others give near-infrared the same tag.
    alpha: Literal["no", "yes", "perhaps"] = "no"
    nodata: float | None = None
    mirror: float | None = None  # where low is white: `mirror - value` rises with brightness
    kind: str = PLAIN  # files of one kind share their units, and so one window
    note: str | None = None  # what the reader had to assume
    patient: str | None = None  # a digest of the id; None unless the file is DICOM


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]  # (H, W) or (H, W, bands)
    read: Callable[[], Raster]
    patient: str | None = None


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF or TIFF orientation, from 1 to 8."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    return values


def missing_extra(format: str, extra: str, packages: str) -> CalituneError:
    return CalituneError(f"{format} needs the extra calitune[{extra}]: pip install {packages}")
