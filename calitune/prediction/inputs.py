"""Whatever a caller hands to `predict`, as one named image after another."""

import os
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from calitune.core import progress
from calitune.core.errors import CalituneError, abridge
from calitune.dataset.pixels.images import Source, find_images, other_files
from calitune.dataset.sources.arrays import images_in

AnyPath: TypeAlias = str | os.PathLike[str]
One: TypeAlias = AnyPath | bytes | bytearray | memoryview | np.ndarray | Image.Image
Images: TypeAlias = One | Iterable[One]

CHANNELS = (1, 3, 4)
MOST_BANDS = 15  # an array's last side counts bands up to here, and pixels beyond


class Named(NamedTuple):
    name: str
    source: Source


def gather(images: Images) -> Iterator[Named]:
    """Files keep their paths as given. What is in memory is named by its place: #0, #1."""
    places = count()
    is_one = isinstance(images, str | os.PathLike | bytes | bytearray | memoryview | np.ndarray)
    has_many = isinstance(images, Iterable) and not is_one
    # An array of text or objects is a list of paths or images, as a DataFrame's column gives.
    if isinstance(images, np.ndarray) and images.dtype.kind in "UO":
        images, has_many = images.ravel().tolist(), True
    for item in images if has_many else [images]:  # type: ignore[union-attr]
        for name, source in _named(item):
            place = next(places)
            yield Named(name or f"#{place}", source)


def _named(item: object) -> Iterable[tuple[str | None, Source]]:
    if isinstance(item, str | os.PathLike):
        return _at(os.fspath(item))
    if isinstance(item, np.ndarray):
        # Copies, since decoding runs ahead and a camera's loop may fill the same array again.
        return ((None, picture.copy()) for picture in _pictures_in(item))
    if isinstance(item, Image.Image):
        return [(None, item)]
    if isinstance(item, bytes | bytearray | memoryview):
        return [(None, bytes(item))]
    raise CalituneError(
        "predict takes paths, Pillow images, NumPy arrays and the bytes of image files, alone or "
        f"in one iterable. It was given a {type(item).__name__}."
    )


def _at(given: str) -> Iterator[Named]:
    path = Path(given)
    if path.is_dir():
        if others := [str(file) for file in other_files(path)]:
            progress.say(
                f"left out, as no known kind of image ({len(others):,}): {abridge(others)}"
            )
        for image in find_images(path):
            yield Named(os.path.join(given, image.relative_to(path)), image)  # noqa: PTH118
    elif path.suffix.lower() == ".npz" and path.is_file():
        with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            for id_, array in images_in(path, Path(scratch)):
                yield Named(f"{given}#{id_}", array)
    else:
        yield Named(given, path)


def _pictures_in(array: np.ndarray) -> np.ndarray:
    """A batch, (N, H, W) or (N, H, W, C), from one picture or several."""
    shape = array.shape
    if array.dtype.kind not in "buif" or array.ndim not in (2, 3, 4) or 0 in shape[-2:]:
        raise CalituneError(
            f"an array of {array.dtype} and shape {shape} is no image. Give numbers as (H, W) or "
            "(H, W, channels), or a batch of those."
        )
    has_channels_last = shape[-1] <= MOST_BANDS
    if array.ndim == 3 and not has_channels_last and shape[0] in (3, 4):
        raise CalituneError(
            f"an array of shape {shape} may be one colour picture or {shape[0]} grey ones. "
            "For one, pass array.transpose(1, 2, 0); for several, list(array)."
        )
    if array.ndim == 2 or (array.ndim == 3 and has_channels_last):
        array = array[None]
    elif array.ndim == 4 and shape[3] not in CHANNELS and shape[1] in CHANNELS:
        array = array.transpose(0, 2, 3, 1)
    return array[..., 0] if array.shape[3:] == (1,) else array
