"""Decode every image once into a spool file, then deal the pictures out to the stores.

The spool is there because the splits and the white level are known only after the last image.
Both files get ordinary writes: under a writable memory map, a full disk kills the process.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from calitune.core.errors import CalituneError
from calitune.core.files import atomic
from calitune.dataset.entries import Entry, Skipped
from calitune.dataset.images import Decoded, decode, to_uint8
from calitune.dataset.store import IMAGES, ROWS, DatasetInfo
from calitune.dataset.threads import threaded_map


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
        shown = tqdm(results, "decoding", len(entries), leave=False, disable=None, unit="image")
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

    def write_store(self, folder: Path, entries: Sequence[Entry], info: DatasetInfo) -> None:
        with atomic(folder) as scratch:
            scratch.mkdir()
            self._write_images(scratch / IMAGES, entries, info.preprocessing.white)
            np.savez(scratch / ROWS, allow_pickle=False, **_rows(entries, info.classes))

    def _write_images(self, path: Path, entries: Sequence[Entry], white: int) -> None:
        shape = (len(entries), self.size, self.size, 3)
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        with self.path.open("rb") as spool, path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for entry in entries:
                offset, length, dtype = self._places[entry.id]
                spool.seek(offset)
                pixels = np.frombuffer(spool.read(length), dtype).reshape(self.size, self.size, -1)
                file.write(to_uint8(pixels, white).tobytes())


def _rows(entries: Sequence[Entry], classes: Sequence[str]) -> dict[str, np.ndarray]:
    indices = {name: index for index, name in enumerate(classes)}
    rows = {
        "labels": np.array([indices[entry.label] for entry in entries], dtype=np.int64),
        "ids": np.array([entry.id for entry in entries]),
    }
    if any(entry.group for entry in entries):
        # An image without a group is a group of its own.
        names = [f"group {entry.group}" if entry.group else f"id {entry.id}" for entry in entries]
        rows["groups"] = np.unique(names, return_inverse=True)[1].astype(np.int64)
    return rows
