"""Take an image from a caller, and open it with the reader for its format.

A format is known by the file's content, whatever its name. Each goes through the library made for
it, which is imported only when it is needed.
"""

import io
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageOps

from calitune.core.dataset import REVISION, Preprocessing
from calitune.core.errors import CalituneError, reason
from calitune.dataset.pixels import common, dicom, tiff
from calitune.dataset.pixels.raster import Header, Raster

MAX_PIXELS = 250_000_000  # the largest phone cameras take 200 million
MAX_VALUES = 4 * MAX_PIXELS  # over all bands
LARGE = 10_000_000  # values
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".tif", ".tiff", ".webp", ".jp2", ".j2k", ".avif", ".heic", ".heif", ".dcm", ".dicom"),
)
COLOUR_BANDS = (1, 3, 4)
# A large JPEG is decoded at a reduced size, which is quicker, but never so small that it shows.
LEAST_JPEG_SIDE = 512

AnyPath = str | os.PathLike
Buffer = bytes | bytearray | memoryview
# An error stands in for an image that could not be taken from its caller, and says why.
Source = Path | bytes | np.ndarray | Image.Image | CalituneError


@contextmanager
def opened(source: Source, preprocessing: Preprocessing | None = None) -> Iterator[Header]:
    """Open an image and read its header. An error gives only the reason: callers name the file.

    With `preprocessing`, it is read as the training files were, and a JPEG may be downscaled.
    """
    with _decoders_errors():
        if isinstance(source, CalituneError):
            raise source
        if isinstance(source, np.ndarray):
            yield _within_limits(
                _open_array(source, preprocessing.band_counts if preprocessing else [])
            )
        elif isinstance(source, Image.Image):
            yield _within_limits(common.open_image(source))
        elif isinstance(source, Path) and not source.is_file():
            if source.is_dir():
                os.scandir(source).close()  # raises with the cause, if it cannot be read
                raise CalituneError("a folder, and no file")
            with suppress(FileNotFoundError):
                source.lstat()  # any other cause, such as a name that is too long, is raised
            raise CalituneError("a broken link" if source.is_symlink() else "no such file")
        else:
            with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
                yield _within_limits(_open_file(file, preprocessing))


def take_image(image: object, *, read_file: bool = False) -> Source:
    """A defensive copy of a caller's image, which they may then change or close.

    It takes a path, the bytes of a file, a binary file object, a Pillow image, an array, or
    Hugging Face's `{"bytes": ..., "path": ...}`, and refuses anything else. A path stays a path
    unless `read_file` is set. An image that cannot be read raises only when it is `opened`.
    """
    if is_tensor(image):
        raise CalituneError(
            "calitune takes no tensor, whose values may already be normalised. Give the picture "
            "as a uint8 array: for a tensor of (C, H, W) from 0 to 1, that is "
            "`tensor.mul(255).round().byte().movedim(-3, -1).cpu().numpy()`, also for a batch. "
            "Leave out `mul(255)` if its values go up to 255."
        )
    if not is_one_image(image):
        raise CalituneError(
            "an image is a path, a Pillow image, a NumPy array, the bytes of an image file or "
            f"such a file opened with 'rb'. calitune was given a {type(image).__name__}."
        )
    try:
        with _decoders_errors():
            return _copy_of(image, read_file)
    except CalituneError as error:
        return CalituneError(str(error))  # without the traceback, which holds the caller's image


def is_one_image(image: object) -> bool:
    """Whether `take_image` takes it. Many of these can also be iterated over."""
    if isinstance(image, Mapping):
        return "bytes" in image or "path" in image
    is_binary_file = hasattr(image, "read") and not isinstance(image, io.TextIOBase)
    return is_binary_file or isinstance(image, AnyPath | Buffer | np.ndarray | Image.Image)


def is_tensor(image: object) -> bool:
    return hasattr(image, "requires_grad")  # without importing torch


@contextmanager
def within_memory(source: Source) -> Iterator[None]:
    """Where memory runs out on a large image, that image is unreadable and the others go on."""
    try:
        yield
    except MemoryError:
        with opened(source) as header:
            shape = header.shape
        if math.prod(shape) < LARGE:  # something else has used the memory up
            raise
        size = " × ".join(f"{side:,}" for side in shape)
        raise CalituneError(f"too large for the free memory, at {size}; shrink it") from None


def _copy_of(image: Any, read_file: bool) -> Source:
    if isinstance(image, Mapping):
        return take_image(image.get("bytes") or image.get("path"), read_file=read_file)
    if isinstance(image, Buffer):
        return bytes(image)
    if isinstance(image, AnyPath):
        path = Path(image).absolute()
        if not read_file:
            return path
        with opened(path):  # refuses from the header what is too large, or no image
            return path.read_bytes()
    if isinstance(image, np.ndarray):
        with opened(image):
            return np.array(image)
    if isinstance(image, Image.Image):
        with opened(image):
            return ImageOps.exif_transpose(image)  # always a copy, of the current frame
    if not (hasattr(image, "seekable") and image.seekable()):
        return bytes(image.read())
    position = image.tell()  # a buffer that was just written stands at its end
    image.seek(0)
    content = image.read()
    image.seek(position)
    return bytes(content)


@contextmanager
def _decoders_errors() -> Iterator[None]:
    try:
        yield
    except CalituneError:
        raise
    except Image.DecompressionBombError:  # a few of Pillow's readers check for themselves
        raise CalituneError("past Pillow's own limit on pixels") from None
    except ImportError as error:  # an install that only predicts may be without a reader
        raise CalituneError(f"needs a library: pip install {error.name}") from None
    except Exception as error:  # on a damaged file, decoders raise all kinds
        problem = f"damaged or unsupported: {reason(error)}"
        raise CalituneError(getattr(error, "strerror", None) or problem) from None


def _open_file(file: BinaryIO, preprocessing: Preprocessing | None) -> Header:
    start = file.read(132)
    file.seek(0)
    if re.match(dicom.SIGNATURE, start, re.DOTALL):  # first, as its preamble may be a TIFF's header
        return dicom.open_file(file, preprocessing.revision if preprocessing else REVISION)
    if re.match(tiff.SIGNATURE, start, re.DOTALL):
        return tiff.open_file(file)
    if preprocessing is None:
        return common.open_file(file)
    size = max(preprocessing.size)
    if preprocessing.revision >= 3:
        size = max(2 * size, LEAST_JPEG_SIDE)
    return common.open_file(file, size, own_units=preprocessing.window != "bits")


def _open_array(array: np.ndarray, band_counts: Collection[int]) -> Header:
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
        raise CalituneError(
            f"an array of {array.dtype} and shape {array.shape} is not one image, "
            "which holds numbers as (H, W) or (H, W, bands)"
        )
    values = np.atleast_3d(array)
    axis = axis_of_bands(values.shape, band_counts)
    values = values.transpose(1, 2, 0) if axis == 0 else values

    def read() -> Raster:
        if axis is None:
            raise CalituneError(
                f"an array of shape {array.shape} may have its bands first or last; keep only the "
                "one or three that you need"
            )
        return Raster(values, "perhaps" if values.shape[2] == 4 else "no")

    return Header(values.shape, read)


def axis_of_bands(shape: tuple[int, ...], band_counts: Collection[int]) -> int | None:
    """Which end of one image's three axes counts its bands, 0 or 2; None if that is ambiguous.

    `band_counts` are those of the training images, where they are known.
    """
    first, middle, last = shape
    signs = [
        (last in COLOUR_BANDS, first in COLOUR_BANDS and last not in COLOUR_BANDS),
        (last in band_counts, first in band_counts),
        (first == middle, middle == last),  # patches are usually square
        (2 * last < min(first, middle), 2 * first < min(middle, last)),
    ]
    return next((2 * is_last for is_last, is_first in signs if is_last != is_first), None)


def _within_limits(header: Header) -> Header:
    if math.prod(header.shape[:2]) > MAX_PIXELS:
        raise CalituneError(f"past the limit of {MAX_PIXELS:,} pixels")
    if math.prod(header.shape) > MAX_VALUES:
        raise CalituneError(f"past the limit of {MAX_VALUES:,} values over all bands")
    return header
