"""What `prepare` leaves for the other stages: a store a split, and a description of the images."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from calitune.core.files import check_format, read_json, write_json

FORMAT = 1
IMAGES = "images.npy"
ROWS = "rows.npz"


@dataclass(frozen=True)
class Preprocessing:
    """How a file becomes a square uint8 picture, in training and in prediction alike."""

    size: int
    fit: Literal["squash", "pad", "crop"]
    white: int = 65535  # the value that becomes 255 in a file of more than 8 bits


@dataclass(frozen=True)
class DatasetInfo:
    """Taken from the training images alone, so stages that train may depend on it."""

    classes: list[str]
    preprocessing: Preprocessing

    def save(self, path: Path) -> None:
        write_json(path, {"format": FORMAT, **asdict(self)})

    @classmethod
    def load(cls, path: Path) -> "DatasetInfo":
        values = read_json(path)
        check_format(values["format"], FORMAT, path)
        return cls(values["classes"], Preprocessing(**values["preprocessing"]))


@dataclass(frozen=True)
class Store:
    """One split. The images are mapped from disk, never read whole."""

    images: np.ndarray  # (N, size, size, 3) uint8
    labels: np.ndarray  # (N,) int64 indices into the classes
    ids: np.ndarray  # (N,) text
    groups: np.ndarray | None = None  # (N,) int64, numbered within this split

    @classmethod
    def open(cls, folder: Path) -> "Store":
        with np.load(folder / ROWS) as rows:
            return cls(np.load(folder / IMAGES, mmap_mode="r"), **rows)

    def __len__(self) -> int:
        return len(self.labels)

    def sample(self, count: int) -> "Store":
        """At most `count` images in memory, in the classes' proportions; always the same ones."""
        if count >= len(self):
            return self
        order = np.random.default_rng(0).permutation(len(self))
        position = np.empty(len(self))
        for label in np.unique(self.labels):
            members = order[self.labels[order] == label]
            position[members] = np.arange(len(members)) / len(members)
        rows = np.sort(np.argsort(position, kind="stable")[:count])
        groups = None if self.groups is None else self.groups[rows]
        return Store(self.images[rows], self.labels[rows], self.ids[rows], groups)
