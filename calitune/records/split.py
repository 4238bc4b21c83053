"""Labelled pictures, as `prepare` stores them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from calitune.records.rows import Labelled, join_rows, reading, rows_from
from calitune.records.task import strata

IMAGES = "images.npy"
ROWS = "rows.npz"

# Each is (size, size, 3) uint8. Those of a store are views of a mapped file, read only when used.
Pictures = Sequence[np.ndarray] | np.ndarray


@dataclass(frozen=True)
class Split(Labelled):
    images: Pictures
    targets: np.ndarray
    rows: pd.DataFrame

    @classmethod
    def load(cls, folder: Path) -> "Split":
        with reading(folder), np.load(folder / ROWS) as arrays:
            images = np.asarray(np.load(folder / IMAGES, mmap_mode="r"))
            if len(images) != len(arrays["labels"]):
                raise ValueError(f"it has {len(images)} images and {len(arrays['labels'])} labels")
            return cls(images, arrays["labels"], rows_from(arrays))

    @classmethod
    def join(cls, *splits: "Split") -> "Split":
        images = [image for split in splits for image in split.images]
        targets = np.concatenate([split.targets for split in splits])
        return cls(images, targets, join_rows([split.rows for split in splits]))

    def take(self, indices: np.ndarray) -> "Split":
        """These rows, in this order. No picture is copied."""
        rows = self.rows.iloc[indices].reset_index(drop=True)
        return Split([self.images[index] for index in indices], self.targets[indices], rows)

    def batch(self, indices: np.ndarray | None = None) -> np.ndarray:
        """The pictures of these rows, or of all, in memory: (n, size, size, 3)."""
        chosen = range(len(self)) if indices is None else indices
        return np.stack([self.images[index] for index in chosen])

    def sample(self, count: int) -> "Split":
        """At most `count` rows, in the classes' proportions; always the same ones."""
        return self if count >= len(self) else self.take(self.sample_indices(count))

    def sample_indices(self, count: int) -> np.ndarray:
        order = np.random.default_rng(0).permutation(len(self))
        # Spread each class evenly over 0 to 1, so that any lowest part has the same proportions.
        position = np.empty(len(self))
        classes = strata(self.targets)
        for label in np.unique(classes):
            members = order[classes[order] == label]
            position[members] = np.arange(len(members)) / len(members)
        return np.sort(np.argsort(position, kind="stable")[:count])
