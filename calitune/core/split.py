"""What is known about each image besides its pixels, and how it is kept in an .npz file.

`rows` is a DataFrame with one row per image. Only `id` is always there.

    id             text that names the image in its source
    content        a digest of its picture, whatever its file's name and tags
    group          text; rows of one group are not independent
    fold           the cross-validation fold, from 0; held-out rows have none
    chosen         true if picked for labelling, not at random; it only trains, its fold is NO_FOLD
    subgroup:NAME  text from the user's column NAME
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from calitune.core.files import reading
from calitune.core.task import UNKNOWN, strata

SUBGROUP = "subgroup:"
NO_FOLD = -1

IMAGES = "images.npy"
ROWS = "rows.npz"

# Each is (height, width, 3) uint8. Prepared ones are views of a mapped file, read only when used.
Pictures = Sequence[np.ndarray] | np.ndarray


class Labelled:
    """What a split and a model's outputs on it have in common."""

    targets: np.ndarray  # as the task defines them
    rows: pd.DataFrame

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def ids(self) -> np.ndarray:
        return self.rows["id"].to_numpy(str)

    @property
    def groups(self) -> np.ndarray | None:
        """(N,) each row's group, numbered from 0; None where there are no groups."""
        if "group" not in self.rows:
            return None
        return np.unique(self.rows["group"].to_numpy(str), return_inverse=True)[1]

    @property
    def subjects(self) -> np.ndarray:
        """(N,) the name of each row's group. An image without one is a group of its own."""
        return self.rows["group" if "group" in self.rows else "id"].to_numpy(str)

    @property
    def chosen(self) -> np.ndarray:
        """(N,) whether a row was picked for labelling, not at random, and so may only train."""
        if "chosen" not in self.rows:
            return np.zeros(len(self), bool)
        return self.rows["chosen"].eq(True).to_numpy(bool)  # a joined split leaves gaps

    def row_arrays(self) -> dict[str, np.ndarray]:
        arrays = {"labels": self.targets, "ids": self.ids}
        if "content" in self.rows:
            arrays["contents"] = self.rows["content"].to_numpy(str)
        if self.groups is not None:
            arrays |= {"groups": self.groups, "group_names": self.rows["group"].to_numpy(str)}
        if "fold" in self.rows:
            arrays["folds"] = self.rows["fold"].to_numpy(np.int64)
        if self.chosen.any():
            arrays["chosen"] = self.chosen
        for name in self.rows.columns:
            if name.startswith(SUBGROUP):
                arrays[name] = self.rows[name].to_numpy(str)
        return arrays


def digest_of(labelled: Labelled, classes: Sequence[str]) -> str:
    """A digest of the images and their labels, which ignores their names and order."""
    names = np.array(list(classes))
    labels: list[tuple[list[str], list[str]]]  # those that an image has, and those unknown
    if labelled.targets.ndim == 1:
        labels = [([name], []) for name in names[labelled.targets]]
    else:
        labels = [(sorted(names[y == 1]), sorted(names[y == UNKNOWN])) for y in labelled.targets]
    rows = sorted(zip(labelled.rows["content"].tolist(), labels, strict=True))
    # The word in front also keeps YAML from reading a digest such as 1234e567 as a number.
    return f"pictures-{hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]}"


def rows_from(arrays: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """The reverse of `row_arrays`."""
    columns = {"id": arrays["ids"]}
    if "contents" in arrays:
        columns["content"] = arrays["contents"]
    if "group_names" in arrays:
        columns["group"] = arrays["group_names"]
    if "folds" in arrays:
        columns["fold"] = arrays["folds"]
    columns |= {name: arrays[name] for name in arrays if name.startswith((SUBGROUP, "chosen"))}
    if len(arrays["labels"]) != len(columns["id"]):
        raise ValueError("it has more labels than ids, or fewer")
    return pd.DataFrame(columns)


def numbered_rows(count: int) -> pd.DataFrame:
    """Rows whose only column is an `id` that counts from 0."""
    return pd.DataFrame({"id": np.arange(count).astype(str)})


def join_rows(parts: Sequence[pd.DataFrame]) -> pd.DataFrame:
    rows = pd.concat(parts, ignore_index=True)
    if "group" in rows:  # a row without a group is a group of its own
        rows["group"] = rows["group"].fillna(rows["id"])
    return rows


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
        """The pictures of these rows, or of all, in memory: (n, height, width, 3)."""
        rows = range(len(self)) if indices is None else indices
        return np.stack([self.images[index] for index in rows])

    def sample(self, count: int) -> "Split":
        """A stratified sample of at most `count` rows, with a fixed seed."""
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
