"""The subsets behind the headline figures, made from public sets by a fixed rule.

Each class's file names are sorted and then shuffled with the seed 0, and each split takes the next
names in turn. The figures were first measured with two of NumPy's generators, so both are here.
"""

import pickle
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from benchmarks.harness import REPOSITORY, write_rows
from calitune.core.user_files import new_folder
from calitune.dataset.public import write_eurosat

DOWNLOADS = REPOSITORY / "data/public"
FLOWERS = "https://storage.googleapis.com/download.tensorflow.org/example_images/flower_photos.tgz"

Row = tuple[Path, str, str]  # the file, its class and its split
Shuffle = Callable[[int], np.ndarray]


def subset_table(name: str) -> Path:
    """The path,label,split table of one of `SUBSETS`. The set is downloaded the first time."""
    folder, (download, rule) = DOWNLOADS / name, SUBSETS[name]
    if not folder.exists():
        with new_folder(folder) as scratch:
            download(scratch)
    rows = [(file.relative_to(folder).as_posix(), *rest) for file, *rest in rule(folder)]
    write_rows(folder / "table.csv", sorted(rows))
    return folder / "table.csv"


def eurosat(folder: Path) -> list[Row]:
    return list(_assign(folder, {"train": 200, "val": 50, "test": 200}, _alike_for_each_class))


def cifar10(folder: Path) -> list[Row]:
    return [
        *_assign(folder / "train", {"train": 200, "val": 50}, _alike_for_each_class),
        *_assign(folder / "test", {"test": 200}, _alike_for_each_class),
    ]


def flowers(folder: Path) -> list[Row]:
    counts = {"test": 100, "unused": 130, "train": 50}
    rows = _assign(folder, counts, np.random.default_rng(0).permutation)
    return [(file, label, split) for file, label, split in rows if split != "unused"]


def _alike_for_each_class(count: int) -> np.ndarray:
    return np.random.RandomState(0).permutation(count)


def _assign(folder: Path, counts: Mapping[str, int], shuffle: Shuffle) -> Iterator[Row]:
    splits = [split for split, count in counts.items() for _ in range(count)]
    for label in sorted(path.name for path in folder.iterdir() if path.is_dir()):
        names = sorted(path.name for path in (folder / label).iterdir())
        for place, split in zip(shuffle(len(names))[: len(splits)], splits, strict=True):
            yield folder / label / names[place], label, split


def _download_cifar10(folder: Path) -> None:
    """Write CIFAR-10 under its own file names, which `calitune fetch` replaces by numbers."""
    from torchvision.datasets import CIFAR10

    batches = {"train": CIFAR10.train_list, "test": CIFAR10.test_list}
    with TemporaryDirectory() as downloads:
        classes = CIFAR10(downloads, download=True).classes  # this checks each batch's digest
        for split, listed in batches.items():
            for name, _ in listed:
                _write_batch(Path(downloads, CIFAR10.base_folder, name), classes, folder / split)


def _write_batch(file: Path, classes: Sequence[str], folder: Path) -> None:
    batch = pickle.loads(file.read_bytes(), encoding="latin1")
    pictures = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    for name, label, pixels in zip(batch["filenames"], batch["labels"], pictures, strict=True):
        (folder / classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / classes[label] / name)


def _download_flowers(folder: Path) -> None:
    from torchvision.datasets.utils import download_and_extract_archive

    with TemporaryDirectory() as downloads:
        download_and_extract_archive(FLOWERS, downloads)
        shutil.copytree(Path(downloads, "flower_photos"), folder, dirs_exist_ok=True)


SUBSETS = {
    "eurosat": (write_eurosat, eurosat),
    "cifar10": (_download_cifar10, cifar10),
    "flowers": (_download_flowers, flowers),
}
