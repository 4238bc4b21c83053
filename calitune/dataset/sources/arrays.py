"""A source that is one .npz file, as MedMNIST ships them."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from calitune.core.dataset import SPLITS
from calitune.core.errors import CalituneError, abridge, stand_in
from calitune.core.task import as_flags
from calitune.dataset.entries import (
    Entry,
    Listing,
    Skipped,
    choose_task,
    is_unlabelled,
    labels_in_flags,
    one_label,
    split_named,
    why_unusable,
)
from calitune.dataset.params import DataParams
from calitune.dataset.pixels.formats import COLOUR_BANDS, MAX_PIXELS


def list_arrays(source: Path, scratch: Path, params: DataParams) -> Listing:
    """List the file's images. Ids are row numbers, counted through train, val and then test."""
    listing, rows, columns = Listing(), [], set()
    with _opened(source) as archive:
        names = _array_names(archive)
        for split, images_name in _image_arrays(source, names).items():
            labels_name = _labels_of(images_name)
            if labels_name not in names:
                raise CalituneError(f"{source} has {images_name} but no {labels_name}.")
            images = _unpack(archive, images_name, scratch)
            _check_images(images.shape, images.dtype, images_name)
            has_many_bands = images.ndim == 4 and set(images.shape[1::2]).isdisjoint(COLOUR_BANDS)
            if has_many_bands and not params.bands:
                raise CalituneError(
                    f"{images_name} has shape {images.shape}. Volumes are not supported. If these "
                    "are bands, choose one or three with data.bands."
                )
            array = _unpack(archive, labels_name, scratch)
            if array.ndim == 2 and array.shape[1] > 1:
                listing.columns = [str(number) for number in range(array.shape[1])]
                labels = labels_in_flags(as_flags(array, labels_name), listing.columns, params)
            else:
                labels = [one_label(label.strip()) for label in _as_labels(array, labels_name)]
            columns.add(array.shape[1] if array.ndim == 2 else 1)
            if len(images) != len(labels):
                raise CalituneError(
                    f"{images_name} has {len(images)} rows and {labels_name} {len(labels)}."
                )
            rows += [(image, row, split) for image, row in zip(images, labels, strict=True)]
        if len(columns) > 1:
            raise CalituneError(f"the arrays of labels in {source} differ in their columns.")
        if "classes" in names and all(x.isdecimal() for _, row, _ in rows for x in row.present):
            listing.class_names = _as_labels(_unpack(archive, "classes", scratch), "classes")

    ids = [str(number) for number in range(len(rows))]
    places = (f"image {id}" for id in ids)
    listing.task_name = choose_task([row for _, row, _ in rows], places, params)
    for id, (image, row, split) in zip(ids, rows, strict=True):
        if unusable := why_unusable(row, listing.task_name, listing.columns):
            listing.skipped.append(Skipped(id, unusable))
            if split != "test" and is_unlabelled(row, listing.columns):
                listing.unlabelled.append(Entry(id, image, ()))
        else:
            listing.entries.append(Entry(id, image, row.present, split, unknown=row.unknown))
    return listing


def images_in(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """The ids and images that `list_arrays` gives, read one at a time. It needs no labels."""
    with _opened(path) as archive:
        names = _image_arrays(path, _array_names(archive)).values()
        rows = (row for name in names for row in _rows_of(archive, name))
        for number, image in enumerate(rows):
            yield str(number), image


def count_images_in(path: Path) -> int:
    total = 0
    with _opened(path) as archive:
        for name in _image_arrays(path, _array_names(archive)).values():
            with archive.open(f"{name}.npy") as file:
                total += _read_header(file, name)[0][0]
    return total


def _rows_of(archive: ZipFile, name: str) -> Iterator[np.ndarray]:
    with archive.open(f"{name}.npy") as file:
        shape, is_fortran, dtype = _read_header(file, name)

        def read(shape: tuple[int, ...]) -> np.ndarray:
            size = math.prod(shape) * dtype.itemsize
            if len(content := file.read(size)) < size:
                raise EOFError(f"{name} ends early")
            return np.frombuffer(content, dtype).reshape(shape)

        if is_fortran:  # each image is spread over the whole array
            yield from read(shape[::-1]).T
        else:
            yield from (read(shape[1:]) for _ in range(shape[0]))


def _read_header(file: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape of an array of images, whether it is in Fortran's order, and its type."""
    try:
        is_first_version = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(file)
    except ValueError as error:
        raise CalituneError(f"{name} is not an array of numbers: {error}") from None
    _check_images(shape, dtype, name)
    return shape, is_fortran, dtype


@contextmanager
def _opened(source: Path) -> Iterator[ZipFile]:
    try:
        with ZipFile(source) as archive:
            yield archive
    except (BadZipFile, EOFError, zlib.error) as error:
        with source.open("rb") as file:
            what = stand_in(file.read(100)) or f"not a whole .npz file: {error}"
        raise CalituneError(f"{source} is {what}.") from None


def _array_names(archive: ZipFile) -> list[str]:
    return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def _image_arrays(source: Path, names: list[str]) -> dict[str | None, str]:
    """The name of each split's images, in the splits' order."""
    found = [name for name in names if name.endswith("images") or name.lower().split("_")[0] == "x"]
    if not found:
        raise CalituneError(
            f"{source} must hold train_images and train_labels (val_ and test_ likewise), or "
            f"just images and labels. It holds {abridge(names) or 'no arrays'}."
        )
    by_split = {split_named(name): name for name in found}
    if len(by_split) < len(found) or (None in by_split and len(found) > 1):
        raise CalituneError(
            f"{source} holds {abridge(found)}, which are not one array each for train, val and "
            "test. Join the arrays of one split, or save the others in a file of their own."
        )
    return {split: by_split[split] for split in (None, *SPLITS) if split in by_split}


def _labels_of(images_name: str) -> str:
    if "images" in images_name:
        return images_name.replace("images", "labels")
    return "y" + images_name[1:]


def _unpack(archive: ZipFile, name: str, scratch: Path) -> np.ndarray:
    """Extract and memory-map an array, which `np.load` would read whole into memory."""
    try:
        return np.asarray(np.load(archive.extract(f"{name}.npy", scratch), mmap_mode="r"))
    except ValueError as error:
        raise CalituneError(f"{name} is not an array of numbers or text: {error}") from None


def _check_images(shape: tuple[int, ...], dtype: np.dtype, name: str) -> None:
    if len(shape) not in (3, 4) or dtype.kind not in "buif" or 0 in shape[1:]:
        raise CalituneError(
            f"{name} is {dtype} of shape {shape}; it must hold numbers, as (N, H, W) "
            "or with channels first or last. Volumes are not supported."
        )
    width, height = sorted(shape[1:])[-2:]
    if width * height > MAX_PIXELS:
        raise CalituneError(f"the images of {name} are past the limit of {MAX_PIXELS:,} pixels.")


def _as_labels(array: np.ndarray, name: str) -> list[str]:
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise CalituneError(
            f"{name} has shape {array.shape}; it must hold one class per image, as (N,) or (N, 1), "
            "or a column of 0 and 1 for each label, as (N, K)."
        )
    labels = array.ravel()
    if labels.dtype.kind == "f":
        if not (whole := np.isfinite(labels) & (labels == np.rint(labels))).all():
            row = whole.argmin()
            raise CalituneError(f"row {row} of {name} is {labels[row]}, which is not a class.")
        labels = labels.astype(np.int64)
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "backslashreplace")
    return [str(label) for label in labels.tolist()]
