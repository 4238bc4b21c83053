"""Decode every image once into a spool file, then deal the pictures out to the stores.

The spool is there because the splits and the white level are known only after the last image.
Both files get ordinary writes: under a writable memory map, a full disk kills the process.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from calitune.core import progress
from calitune.core.errors import CalituneError
from calitune.core.files import atomic
from calitune.dataset.entries import Entry
from calitune.dataset.images import Decoded, decode, to_uint8
from calitune.dataset.threads import threaded_map
from calitune.records.dataset import Preprocessing, Skipped
from calitune.records.rows import SUBGROUP
from calitune.records.split import IMAGES, ROWS, Split


class Spool:
    """The decoded pictures of `entries` on disk, and what decoding found out about them, by id."""

    def __init__(self, path: Path, entries: Sequence[Entry], size: int, fit: str) -> None:
        self.path, self.size = path, size
        self.digests: dict[str, bytes] = {}
        self.peaks: dict[str, float] = {}
        self.unreadable: list[Skipped] = []
        self._places: dict[str, tuple[int, int, np.dtype]] = {}  # offset, bytes, type

        def attempt(entry: Entry) -> Decoded | Skipped:
            try:
                return decode(entry.image, size, fit)
            except CalituneError as error:
                return Skipped(entry.id, str(error))

        results = threaded_map(attempt, entries)
        shown = progress.track(results, "decoding", len(entries))
        with path.open("wb") as file:
            for entry, result in zip(entries, shown, strict=True):
                if isinstance(result, Skipped):
                    self.unreadable.append(result)
                    continue
                self._places[entry.id] = (file.tell(), result.pixels.nbytes, result.pixels.dtype)
                file.write(result.pixels.tobytes())
                self.digests[entry.id] = result.digest
                if result.peak is not None:
                    self.peaks[entry.id] = result.peak

    def pictures(self, entries: Sequence[Entry], how: Preprocessing) -> Iterator[np.ndarray]:
        with self.path.open("rb") as spool:
            for entry in entries:
                offset, length, dtype = self._places[entry.id]
                spool.seek(offset)
                pixels = np.frombuffer(spool.read(length), dtype).reshape(self.size, self.size, -1)
                yield to_uint8(pixels, how.white)


def write_store(
    folder: Path, pictures: Iterable[np.ndarray], size: int, targets: np.ndarray, rows: pd.DataFrame
) -> Split:
    header = {"descr": "|u1", "fortran_order": False, "shape": (len(rows), size, size, 3)}
    arrays: Any = Split([], targets, rows).row_arrays()
    with atomic(folder) as scratch:
        scratch.mkdir()
        np.savez(scratch / ROWS, allow_pickle=False, **arrays)
        with (scratch / IMAGES).open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for pixels in pictures:
                file.write(pixels.tobytes())
    return Split.load(folder)


def targets_of(entries: Sequence[Entry], classes: Sequence[str]) -> np.ndarray:
    indices = {name: index for index, name in enumerate(classes)}
    return np.array([indices[entry.label] for entry in entries], dtype=np.int64)


def rows_of(entries: Sequence[Entry], subgroup_columns: Sequence[str]) -> pd.DataFrame:
    rows = pd.DataFrame({"id": [entry.id for entry in entries]})
    if any(entry.group for entry in entries):
        # An image without a group is a group of its own.
        rows["group"] = [f"group {e.group}" if e.group else f"id {e.id}" for e in entries]
    if entries[0].fold is not None:
        rows["fold"] = [entry.fold for entry in entries]
    for place, name in enumerate(subgroup_columns):
        rows[SUBGROUP + name] = [entry.subgroups[place] for entry in entries]
    return rows
