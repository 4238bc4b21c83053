"""The one way from a file to a uint8 picture, for training and prediction alike.

A reader gives the file's values, `raster` picks its bands, and past 8 bits `window` scales them.
"""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from PIL import Image

from calitune.core.dataset import Preprocessing
from calitune.core.errors import CalituneError
from calitune.core.shape import Shape
from calitune.dataset.pixels.formats import Source, opened
from calitune.dataset.pixels.identity import digest_of_raster, picture_digest, sketch_of
from calitune.dataset.pixels.matching import compare_with_training
from calitune.dataset.pixels.raster import Picked, Raster, as_shown, pick_bands, resized
from calitune.dataset.pixels.window import (
    FLAT,
    apply_window,
    extremes_of,
    fault_of,
    sample_of,
    window_for,
)

MASK_COLOURS = 8  # a mask has no more

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Picture:
    pixels: np.ndarray  # (height, width, 3) uint8
    unlike: str | None = (
        None  # how the file differs from the training files, if it must be referred
    )
    converted: str | None = None  # what was assumed, or done to make it like them
    fault: str | None = None  # "nearly constant" or "mostly clipped"
    own: Shape | None = None  # of the file


@dataclass(frozen=True, slots=True)
class FileProperties:
    """What decoding finds out about one file, without reference to the training files."""

    band_count: int
    note: str | None
    patient: str | None
    kind: str | None = None  # None for 8 bits
    peak: float = 255
    mirror: float | None = None
    is_flat: bool = False
    is_masklike: bool = False
    # Prediction needs none of these, so `decode_file` alone sets them.
    content: str = ""  # the picture's digest
    digest: bytes = b""  # of the pixels that are used: equal for copies in different formats too
    sketch: bytes = b""


def load_image(source: Source, preprocessing: Preprocessing) -> Picture:
    """Decode and preprocess one image. An error gives only the reason: callers name the file."""
    with opened(source, preprocessing) as header:
        picked = _picked(header.read(), preprocessing)
    raster, own = picked.raster, Shape.of(header.shape)  # a JPEG may have been decoded smaller
    if raster.values.dtype == np.uint8:
        properties, pixels = _decode_8_bits(as_shown(picked), picked, preprocessing)
        return replace(checked_picture(properties, pixels, preprocessing), own=own)
    sample = sample_of(raster)
    window = window_for(raster, sample, preprocessing)
    pixels = apply_window(picked, window, preprocessing)
    unlike, assumed = compare_with_training(
        pixels, picked.band_count, (raster, window), preprocessing
    )
    converted = window.converted or assumed or raster.note
    return Picture(pixels, unlike, converted, fault_of(sample, window), own)


def try_loading(source: Source, preprocessing: Preprocessing) -> Picture | CalituneError:
    """The picture, or in its place the reason why it cannot be read."""
    try:
        return load_image(source, preprocessing)
    except CalituneError as error:
        return CalituneError(str(error))  # without the traceback, which holds the file's content


def load_images(
    sources: Iterable[Source], preprocessing: Preprocessing
) -> Iterator[Picture | CalituneError]:
    return threaded_map(lambda source: try_loading(source, preprocessing), sources)


def decode_file(source: Source, preprocessing: Preprocessing) -> tuple[FileProperties, np.ndarray]:
    """A file's properties, with its pixels if it has 8 bits, or else a sample of its values."""
    with opened(source, preprocessing) as header:
        raster = header.read()
        content = digest_of_raster(raster, header.coded() if header.coded else None)
        picked = _picked(raster, preprocessing)
    if preprocessing.window == "bits" or preprocessing.revision == 1:
        content = picture_digest(source)  # these settings change the values that a reader gives
    if raster.values.dtype == np.uint8:
        shown = as_shown(picked)
        properties, array = _decode_8_bits(shown, picked, preprocessing)
        digest = _digest(shown.size, shown.tobytes())
        sketch = sketch_of(raster, _in_all_bands(raster) if preprocessing.bands else shown)
    else:
        properties, array, digest = _sample_deep(picked, preprocessing)
        sketch = sketch_of(raster, None)
    return replace(properties, content=content, digest=digest, sketch=sketch), array


def checked_picture(
    properties: FileProperties, pixels: np.ndarray, preprocessing: Preprocessing
) -> Picture:
    """An 8-bit file's pixels as a `Picture`, after comparison with the training files."""
    unlike, assumed = compare_with_training(pixels, properties.band_count, None, preprocessing)
    fault = "nearly constant" if properties.is_flat else None
    return Picture(pixels, unlike, assumed or properties.note, fault)


def shape_of(source: Source) -> Shape:
    """The picture's height and width, the right way up, from the header alone."""
    with opened(source) as header:
        return Shape.of(header.shape)


def _picked(raster: Raster, preprocessing: Preprocessing) -> Picked:
    if preprocessing.revision == 1 and raster.values.dtype == np.uint8:
        raster = replace(raster, nodata=None)
    return pick_bands(raster, preprocessing.bands)


def _in_all_bands(raster: Raster) -> Image.Image | None:
    """An 8-bit file as it is shown without data.bands, if it can be."""
    with suppress(CalituneError):
        return as_shown(pick_bands(raster, None))
    return None


def _sample_deep(
    picked: Picked, preprocessing: Preprocessing
) -> tuple[FileProperties, np.ndarray, bytes]:
    """The properties, a sample of the values with their two extremes, and a digest of them all."""
    raster = picked.raster
    sample = sample_of(raster)
    if preprocessing.window == "bits":
        window_for(raster, sample, preprocessing)  # refuses now what it would refuse later
    with np.errstate(over="ignore"):
        values = raster.values.astype(np.float32)
    peak = float(values.max())
    properties = FileProperties(
        picked.band_count, raster.note, raster.patient, raster.kind, peak, raster.mirror
    )
    return (
        properties,
        np.vstack([sample, extremes_of(raster)]),
        _digest(values.shape, values.tobytes()),
    )


def _decode_8_bits(
    picture: Image.Image, picked: Picked, preprocessing: Preprocessing
) -> tuple[FileProperties, np.ndarray]:
    extremes = np.array(picture.getextrema())
    is_on_black = not extremes[:, 0].any() and bool(extremes[:, 1].any())
    properties = FileProperties(
        picked.band_count,
        picked.raster.note,
        picked.raster.patient,
        is_flat=bool(np.ptp(extremes, axis=1).max() <= FLAT),
        is_masklike=is_on_black and picture.getcolors(MASK_COLOURS) is not None,
    )
    return properties, resized(picture, preprocessing.size, preprocessing.fit)


def _digest(shape: Sequence[int], pixels: bytes) -> bytes:
    digest = hashlib.sha256(repr(shape).encode())
    digest.update(pixels)
    return digest.digest()


def thread_count() -> int:
    setting = os.environ.get("OMP_NUM_THREADS", "").strip()
    if setting.isdecimal() and int(setting) > 0:
        return int(setting)
    if hasattr(os, "sched_getaffinity"):  # a container may get fewer cores than the host has
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def threaded_map(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` in order. Unlike `Executor.map`, it runs only a little ahead of its reader."""
    threads = thread_count()
    if threads == 1:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        try:
            for item in items:
                pending.append(pool.submit(work, item))
                if len(pending) >= 4 * threads:
                    yield pending[0].result()
                    pending.popleft()
        except Exception:  # as with one thread, all that came before an error is given first
            yield from (future.result() for future in pending)
            raise
        yield from (future.result() for future in pending)
