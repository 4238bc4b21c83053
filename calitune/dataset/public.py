"""Public data sets, written as class folders."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from calitune.core.errors import CalituneError


def write_digits(folder: Path) -> None:
    """The 1,797 handwritten digits that ship with scikit-learn, of 8 × 8 pixels."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.rint(digits.images * 255 / 16).astype(np.uint8)  # ink is counted from 0 to 16
    samples = zip(map(Image.fromarray, pixels), digits.target, strict=True)
    write_class_folders(folder, [str(name) for name in digits.target_names], samples)


def write_cifar10(folder: Path) -> None:
    """CIFAR-10, under its official train and test folders."""
    from torchvision.datasets import CIFAR10

    with TemporaryDirectory() as downloads:
        for split in ("train", "test"):
            dataset = download(CIFAR10, root=downloads, train=split == "train")
            write_class_folders(folder / split, dataset.classes, dataset)


def write_eurosat(folder: Path) -> None:
    """EuroSAT's RGB patches, which have no official split."""
    from torchvision.datasets import EuroSAT

    with TemporaryDirectory() as downloads:
        dataset = download(EuroSAT, root=downloads)
        write_class_folders(folder, dataset.classes, dataset.samples)


def download(dataset: Callable[..., Any], **options: Any) -> Any:
    try:
        return dataset(download=True, **options)
    except (OSError, HTTPException, RuntimeError) as error:  # RuntimeError: a wrong checksum
        raise CalituneError(
            f"could not download {dataset.__name__}: {error}. Check the connection, or get the "
            "images another way and put them in one folder per class."
        ) from None


def write_class_folders(
    folder: Path, classes: Sequence[str], samples: Iterable[tuple[Image.Image | str, int]]
) -> None:
    """Write each picture as a lossless PNG, and copy each file as it is."""
    for name in classes:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number, (image, label) in enumerate(samples):
        if isinstance(image, str):
            shutil.copyfile(image, folder / classes[label] / Path(image).name)
        else:
            image.save(folder / classes[label] / f"{number:05d}.png")
