"""A source that is one .npz file, as MedMNIST ships them."""

import zlib
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import numpy as np

from calitune.core.errors import CalituneError
from calitune.dataset.entries import Entry, Listing, some, split_named
from calitune.dataset.images import MAX_PIXELS

_CHANNELS = (1, 3, 4)


def list_arrays(source: Path, scratch: Path) -> Listing:
    """Ids count through the training, validation and held-out arrays, in that order."""
    listing = Listing()
    try:
        with ZipFile(source) as archive:
            for split, (images_name, labels_name) in _pairs(source, archive).items():
                images = _as_images(_unpack(archive, images_name, scratch), images_name)
                labels = _as_labels(_unpack(archive, labels_name, scratch), labels_name)
                if len(images) != len(labels):
                    raise CalituneError(
                        f"{images_name} has {len(images)} rows and {labels_name} {len(labels)}."
                    )
                for image, label in zip(images, labels, strict=True):
                    listing.entries.append(Entry(str(len(listing.entries)), image, label, split))
    except (BadZipFile, EOFError, zlib.error) as error:
        raise CalituneError(f"{source} is not a whole .npz file: {error}.") from None
    return listing


def _pairs(source: Path, archive: ZipFile) -> dict[str | None, tuple[str, str]]:
    """The names of each split's images and labels."""
    names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    pairs = {}
    for name in names:
        if name.endswith("images") or name.lower().split("_")[0] == "x":
            labels = name.replace("images", "labels") if "images" in name else "y" + name[1:]
            if labels not in names:
                raise CalituneError(f"{source} has {name} but no {labels}.")
            pairs[split_named(name)] = (name, labels)
    if "train" not in pairs and list(pairs) != [None]:
        raise CalituneError(
            f"{source} must hold train_images and train_labels (val_ and test_ likewise), or "
            f"just images and labels. It holds {some(names) or 'no arrays'}."
        )
    order = ["train", "val", "test"] if "train" in pairs else [None]
    return {split: pairs[split] for split in order if split in pairs}


def _unpack(archive: ZipFile, name: str, scratch: Path) -> np.ndarray:
    """Through a file, because `np.load` would read a whole array of an archive into memory."""
    try:
        return np.asarray(np.load(archive.extract(f"{name}.npy", scratch), mmap_mode="r"))
    except ValueError as error:
        raise CalituneError(f"{name} is not an array of numbers or text: {error}") from None


def _as_images(array: np.ndarray, name: str) -> np.ndarray:
    """As (N, H, W) or (N, H, W, 3 or 4)."""
    images = array
    if images.ndim == 4 and images.shape[3] not in _CHANNELS and images.shape[1] in _CHANNELS:
        images = images.transpose(0, 2, 3, 1)
    if images.ndim == 4 and images.shape[3] == 1:
        images = images[..., 0]
    is_flat = images.ndim == 3 or (images.ndim == 4 and images.shape[3] in _CHANNELS)
    if not is_flat or images.dtype.kind not in "buif" or 0 in images.shape[1:]:
        raise CalituneError(
            f"{name} is {array.dtype} of shape {array.shape}; it must hold numbers, as (N, H, W) "
            "or with 1, 3 or 4 channels. Volumes are not supported."
        )
    if images.shape[1] * images.shape[2] > MAX_PIXELS:
        raise CalituneError(f"the images of {name} are past the limit of {MAX_PIXELS:,} pixels.")
    return images


def _as_labels(array: np.ndarray, name: str) -> list[str]:
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise CalituneError(
            f"{name} has shape {array.shape}; it must hold one class an image, as (N,) or (N, 1). "
            "For one-hot rows, save their argmax."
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
