"""Whatever a caller hands to `predict`, as one named image after another."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, ValuesView
from contextlib import suppress
from io import IOBase
from itertools import chain, count
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from calitune.core import progress
from calitune.core.errors import CalituneError, abridge
from calitune.dataset.pixels.formats import (
    COLOUR_BANDS,
    Buffer,
    Source,
    is_one_image,
    is_tensor,
    take_image,
)
from calitune.dataset.sources.arrays import count_images_in, images_in
from calitune.dataset.walk import find_images, other_files
from calitune.prediction.live import runs_of

AnyPath: TypeAlias = str | os.PathLike[str]
One: TypeAlias = AnyPath | Buffer | BinaryIO | np.ndarray | Image.Image | Mapping[str, object]
Images: TypeAlias = One | Iterable[One]

MOST_BANDS = 15  # an array's last side counts bands up to here, and pixels beyond


class Named(NamedTuple):
    name: str
    source: Source


def gather(images: Images, band_counts: Sequence[int] = ()) -> Iterator[Named]:
    """Iterate over named images: a file by its path as given, one in memory by index (#0, #1).

    One image, or a list of them, is copied by this call. An iterator's image is copied, and its
    file read, before the next is asked for. A list's files, a folder, an .npz file and a
    memory-mapped batch are read lazily, so that memory stays flat. `band_counts` are those of the
    training images, which tell one array of many bands from a batch.
    """
    return chain.from_iterable(gather_runs(images, band_counts))


def gather_runs(images: Images, band_counts: Sequence[int] = ()) -> Iterator[Iterator[Named]]:
    """As `gather`, in runs of images that may be batched. Only an iterator gives several runs."""
    # An array of text or objects is a list of paths or images, as a DataFrame's column gives.
    if isinstance(images, np.ndarray) and images.dtype.kind in "UO":
        images = images.ravel().tolist()
    if hasattr(images, "columns") and hasattr(images, "iloc"):  # prediction does without pandas
        images = _column_of_images(images)
    is_series = hasattr(images, "iloc")
    runs: Iterable[Iterable[Iterable[Named]]]
    is_one = is_one_image(images) or is_tensor(images) or isinstance(images, IOBase)
    if is_one or not isinstance(images, Iterable):
        runs = [[_images_of(images, band_counts, read_files=not _is_folder(images))]]
    elif isinstance(images, list | tuple | set | deque | ValuesView) or is_series:
        runs = [[_images_of(item, band_counts, read_files=False) for item in images]]
    else:
        runs = (
            (_images_of(item, band_counts, read_files=True) for item in run)
            for run in runs_of(images)
        )
    places = count()

    def named(image: Named) -> Named:
        place = next(places)
        return Named(image.name or f"#{place}", image.source)

    return (map(named, chain.from_iterable(run)) for run in runs)


def _column_of_images(table: Any) -> Any:
    titles = {str(title).strip().casefold(): title for title in table.columns}
    for name in ("path", "image"):
        if name in titles:
            return table[titles[name]]
    raise CalituneError(
        f"the DataFrame has no column `path` or `image`, but {abridge(map(repr, table.columns))}. "
        "Pass the column that holds the images."
    )


def count_images(paths: Sequence[AnyPath]) -> int:
    """How many images `gather` gives, from names and headers alone."""

    def count_in(path: AnyPath) -> int:
        if _is_folder(path):
            return sum(1 for _ in find_images(Path(path)))
        with suppress(CalituneError):  # which is one unreadable row
            return count_images_in(Path(path)) if _is_archive(path) else 1
        return 1

    return sum(map(count_in, paths))


def _images_of(item: object, band_counts: Sequence[int], read_files: bool) -> Iterable[Named]:
    if isinstance(item, np.ndarray):
        pictures = _pictures_in(item, band_counts)
        copies = (Named("", take_image(picture)) for picture in pictures)
        is_mapped_batch = len(pictures) > 1 and getattr(item, "filename", None)
        return copies if is_mapped_batch else list(copies)
    if not isinstance(item, str | os.PathLike):
        return [Named("", take_image(item, read_file=read_files))]
    given = os.fspath(item)
    if _is_folder(given):
        return _in_folder(given, Path(given).absolute(), read_files)
    if _is_archive(given):
        return _in_archive(given, Path(given).absolute())
    return [Named(given, take_image(given, read_file=read_files))]


def _in_archive(given: str, archive: Path) -> Iterator[Named]:
    try:
        yield from (Named(f"{given}#{id}", row) for id, row in images_in(archive))
    except CalituneError as error:  # one bad file does not stop the others
        yield Named(given, CalituneError(str(error)))


def _in_folder(given: str, folder: Path, read_files: bool) -> Iterator[Named]:
    def name(file: Path) -> str:
        return os.path.join(given, file.relative_to(folder))  # noqa: PTH118

    if others := [name(file) for file in other_files(folder)]:
        progress.say(f"left out, as no known kind of image ({len(others):,}): {abridge(others)}")
    for file in find_images(folder):
        yield Named(name(file), take_image(file, read_file=read_files))


# Both use `os.path`, since `Path.is_dir` raises on a name that is too long for the file system.
def _is_folder(item: object) -> bool:
    return isinstance(item, str | os.PathLike) and os.path.isdir(item)  # noqa: PTH112


def _is_archive(path: AnyPath) -> bool:
    return Path(path).suffix.lower() == ".npz" and os.path.isfile(path)  # noqa: PTH113


def _pictures_in(array: np.ndarray, band_counts: Sequence[int]) -> np.ndarray:
    """A batch, (N, H, W) or (N, H, W, C), from one picture or several."""
    shape = array.shape
    if array.dtype.kind not in "buif" or array.ndim not in (2, 3, 4) or 0 in shape[-2:]:
        raise CalituneError(
            f"an array of {array.dtype} and shape {shape} is no image. Give numbers as (H, W) or "
            "(H, W, channels), or a batch of those."
        )
    many = [count for count in band_counts if count > max(COLOUR_BANDS)]
    is_one = array.ndim == 2 or shape[-1] <= MOST_BANDS or shape[-1] in many or shape[0] in many
    if array.ndim == 3 and not is_one and shape[0] in (3, 4):
        raise CalituneError(
            f"an array of shape {shape} may be one colour picture or {shape[0]} grey ones. "
            "For one, pass array.transpose(1, 2, 0); for several, list(array)."
        )
    if array.ndim == 3 and not is_one and shape[0] == shape[1] != shape[2] and 1 not in band_counts:
        raise CalituneError(
            f"an array of shape {shape} may be one picture of {shape[2]} bands or {shape[0]} grey "
            "ones. For one, pass array[None]; for several, list(array)."
        )
    if array.ndim < 4 and is_one:
        array = array[None]
    elif array.ndim == 4 and shape[3] not in COLOUR_BANDS and shape[1] in COLOUR_BANDS:
        array = array.transpose(0, 2, 3, 1)
    return array[..., 0] if array.shape[3:] == (1,) else array
