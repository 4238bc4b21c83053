"""Each format goes through the library made for it, which is imported only when it is needed.

A format is known by the file's content, whatever its name.
"""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from calitune.core.errors import CalituneError, reason
from calitune.dataset.pixels import common, dicom, heif, tiff
from calitune.dataset.pixels.raster import Header, Raster

MAX_PIXELS = 250_000_000  # the largest phone cameras take 200 million
MAX_VALUES = 4 * MAX_PIXELS  # over all bands
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".tif", ".tiff", ".webp", ".jp2", ".j2k", ".avif", ".heic", ".heif", ".dcm", ".dicom"),
)
COLOUR_BANDS = (1, 3, 4)

Source = Path | bytes | np.ndarray | Image.Image


@contextmanager
def opened(source: Source, size: int | None = None, own_units: bool = True) -> Iterator[Header]:
    """An error gives the reason alone: the caller names the file.

    A JPEG may be decoded smaller, down to `size`. For `own_units`, see `common.open_file`.
    """
    try:
        if isinstance(source, np.ndarray):
            yield _within_limits(_open_array(source))
        elif isinstance(source, Image.Image):
            yield _within_limits(common.open_image(source))
        elif isinstance(source, Path) and not source.is_file():
            raise CalituneError("a broken link" if source.is_symlink() else "no such file")
        else:
            with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
                yield _within_limits(_open_file(file, size, own_units))
    except CalituneError:
        raise
    except Image.DecompressionBombError:  # a few of Pillow's readers check for themselves
        raise CalituneError("past Pillow's own limit on pixels") from None
    except ImportError as error:  # an install that only predicts may be without a reader
        raise CalituneError(f"needs a library: pip install {error.name}") from None
    except Exception as error:  # on a damaged file, decoders raise all kinds
        problem = f"damaged or unsupported: {reason(error)}"
        raise CalituneError(getattr(error, "strerror", None) or problem) from None


def _open_file(file: BinaryIO, size: int | None, own_units: bool) -> Header:
    start = file.read(132)
    file.seek(0)
    for reader in (dicom, tiff, heif):  # DICOM first: its preamble may be a TIFF's header
        if re.match(reader.SIGNATURE, start, re.DOTALL):
            return reader.open_file(file)
    return common.open_file(file, size, own_units)


def _open_array(array: np.ndarray) -> Header:
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
        raise CalituneError(
            f"an array of {array.dtype} and shape {array.shape} is not one image, "
            "which holds numbers as (H, W) or (H, W, bands)"
        )
    values = np.atleast_3d(array)
    first, _, last = values.shape
    if last not in COLOUR_BANDS and (first in COLOUR_BANDS or first < last):
        values = values.transpose(1, 2, 0)
    return Header(values.shape, lambda: Raster(values, "perhaps" if values.shape[2] == 4 else "no"))


def _within_limits(header: Header) -> Header:
    if math.prod(header.shape[:2]) > MAX_PIXELS:
        raise CalituneError(f"past the limit of {MAX_PIXELS:,} pixels")
    if math.prod(header.shape) > MAX_VALUES:
        raise CalituneError(f"past the limit of {MAX_VALUES:,} values over all bands")
    return header
