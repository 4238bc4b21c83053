"""What is known about each image besides its pixels, and how it is kept in an .npz file.

`rows` is a DataFrame with one row an image. Only `id` is always there.

    id             text that names the image in its source
    group          text; rows of one group are not independent
    fold           the cross-validation fold, from 0; held-out rows have none
    subgroup:NAME  text from the user's column NAME
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from calitune.core.errors import CalituneError, reason

SUBGROUP = "subgroup:"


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

    def row_arrays(self) -> dict[str, np.ndarray]:
        arrays = {"labels": self.targets, "ids": self.ids}
        if self.groups is not None:
            arrays |= {"groups": self.groups, "group_names": self.rows["group"].to_numpy(str)}
        if "fold" in self.rows:
            arrays["folds"] = self.rows["fold"].to_numpy(np.int64)
        for name in self.rows.columns:
            if name.startswith(SUBGROUP):
                arrays[name] = self.rows[name].to_numpy(str)
        return arrays


def rows_from(arrays: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """The reverse of `row_arrays`."""
    columns = {"id": arrays["ids"]}
    if "group_names" in arrays:
        columns["group"] = arrays["group_names"]
    elif "groups" in arrays:
        # Format 1 has only numbers, which start again in each split. An id tells the splits apart.
        first_id = columns["id"][0]
        columns["group"] = np.array([f"{number:09d} {first_id}" for number in arrays["groups"]])
    if "folds" in arrays:
        columns["fold"] = arrays["folds"]
    columns |= {name: arrays[name] for name in arrays if name.startswith(SUBGROUP)}
    if len(arrays["labels"]) != len(columns["id"]):
        raise ValueError("it has more labels than ids, or fewer")
    return pd.DataFrame(columns)


def numbered_rows(count: int) -> pd.DataFrame:
    """Rows of which nothing is known but their order."""
    return pd.DataFrame({"id": np.arange(count).astype(str)})


def join_rows(parts: Sequence[pd.DataFrame]) -> pd.DataFrame:
    rows = pd.concat(parts, ignore_index=True)
    if "group" in rows:  # a row without a group is a group of its own
        rows["group"] = rows["group"].fillna("id " + rows["id"])
    return rows


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name `path` as damaged if the block cannot make sense of its arrays."""
    try:
        yield
    except (ValueError, KeyError, EOFError, BadZipFile, zlib.error) as error:
        raise CalituneError(f"{path} is damaged: {reason(error)}.") from None
