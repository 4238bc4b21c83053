"""Decode every image into a scratch file, then write one array file per split.

It takes two steps because the splits and the window are known only after the last image. A file of
more than 8 bits leaves only a sample of its values in the scratch file, and is decoded again later.
Both files get ordinary writes: under a writable memory map, a full disk kills the process.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from calitune.core import progress
from calitune.core.dataset import Preprocessing
from calitune.core.digests import CONTENT_DIGITS, content_of
from calitune.core.errors import CalituneError
from calitune.core.files import atomic, sha256
from calitune.core.shape import Shape
from calitune.core.split import IMAGES, ROWS, SUBGROUP, Split
from calitune.dataset.entries import Entry, Skipped, by_key
from calitune.dataset.pixels.cache import DecodedCache
from calitune.dataset.pixels.formats import Source
from calitune.dataset.pixels.images import (
    FileProperties,
    checked_picture,
    decode_file,
    load_images,
    threaded_map,
)
from calitune.dataset.pixels.window import measure_levels
from calitune.dataset.units import rank

WINDOW_SAMPLE = 1000  # training images of each kind


class DecodedImages:
    """Decodes `entries` into the scratch file `path`, and keeps each one's properties by id."""

    def __init__(
        self,
        path: Path,
        entries: Sequence[Entry],
        draft: Preprocessing,
        cache: DecodedCache | None = None,
    ) -> None:
        self.path, self.draft = path, draft
        self.properties: dict[str, FileProperties] = {}
        self.unreadable: list[Skipped] = []
        self._places: dict[str, tuple[int, tuple[int, ...], np.dtype]] = {}  # offset, shape, type
        # `pictures` fills these three.
        self.faults: dict[str, str] = {}
        self.unlike: dict[str, str] = {}
        self.converted: dict[str, str] = {}

        def attempt(entry: Entry) -> tuple[FileProperties, np.ndarray] | Skipped:
            try:
                return (cache.decode_file if cache else decode_file)(entry.image, draft)
            except CalituneError as error:
                return Skipped(entry.id, str(error))

        results = progress.track(threaded_map(attempt, entries), "decoding", len(entries))
        with path.open("wb") as file:
            for entry, result in zip(entries, results, strict=True):
                if isinstance(result, Skipped):
                    self.unreadable.append(result)
                    continue
                self.properties[entry.id], array = result
                self._places[entry.id] = (file.tell(), array.shape, array.dtype)
                file.write(array.tobytes())
        if cache:
            cache.trim()

    def readable(self, entries: Sequence[Entry], by_bytes: bool = False) -> list[Entry]:
        """Those that could be read, with `content` and their own `key`."""
        entries = [entry for entry in entries if entry.id in self.properties]
        contents = [self.properties[entry.id].content for entry in entries]
        keys = threaded_map(_digest_of_bytes, (e.image for e in entries)) if by_bytes else contents
        rows = zip(entries, contents, keys, strict=True)
        return [replace(entry, content=content, key=key) for entry, content, key in rows]

    def preprocessing(self, train: Sequence[Entry]) -> Preprocessing:
        """The draft, with the windows, depths and band counts measured on the training files."""
        shuffled = sorted((entry.id for entry in train), key=lambda id: rank(id, 0))
        by_kind = by_key((kind, id) for id in shuffled if (kind := self.properties[id].kind))
        deep = [id for ids in by_kind.values() for id in ids]
        levels = {}
        for kind in sorted(by_kind, key=lambda kind: -len(by_kind[kind])):
            ids = by_kind[kind][:WINDOW_SAMPLE]
            mirrors = [self.properties[id].mirror for id in ids]
            levels[kind] = measure_levels([self._array(id) for id in ids], mirrors)
        if self.draft.window == "bits":
            # The top of the fewest bits that hold every peak: 4095 for 12 bits, 1 for floats.
            peak = max((self.properties[id].peak for id in deep), default=65535)
            white = 2 ** max(1, round(peak)).bit_length() - 1
            return self.draft.replace(levels=levels, white=white)
        return self.draft.replace(
            levels=levels,
            has_8_bits=len(deep) < len(train),
            band_counts=sorted({self.properties[entry.id].band_count for entry in train}),
        )

    def pictures(
        self, entries: Sequence[Entry], preprocessing: Preprocessing
    ) -> Iterator[np.ndarray]:
        deep = [entry.image for entry in entries if self.properties[entry.id].kind]
        windowed = progress.track(load_images(deep, preprocessing), "scaling", len(deep))
        for entry in entries:
            if (properties := self.properties[entry.id]).kind:
                picture = next(windowed)
            else:
                picture = checked_picture(properties, self._array(entry.id), preprocessing)
            if isinstance(picture, CalituneError):
                raise CalituneError(f"{entry.id} changed while it was being read: {picture}.")
            if picture.fault:
                self.faults[entry.id] = picture.fault
            if picture.unlike:
                self.unlike[entry.id] = picture.unlike
            if picture.converted:
                self.converted[entry.id] = picture.converted
            yield picture.pixels

    def _array(self, id: str) -> np.ndarray:
        offset, shape, dtype = self._places[id]
        return np.fromfile(self.path, dtype, math.prod(shape), offset=offset).reshape(shape)


def _digest_of_bytes(image: Source) -> str:
    """What `data.split_by: content` draws by: a digest of the file, or of the array."""
    if isinstance(image, Image.Image):  # a palette's indices are not its colours
        return content_of(np.asarray(image.convert("RGBA") if image.palette else image))
    if isinstance(image, Path):
        return sha256(image)[:CONTENT_DIGITS]
    assert isinstance(image, bytes | np.ndarray)
    return content_of(image)


def write_store(
    folder: Path,
    pictures: Iterable[np.ndarray],
    size: Shape,
    targets: np.ndarray,
    rows: pd.DataFrame,
) -> Split:
    header = {"descr": "|u1", "fortran_order": False, "shape": (len(rows), *size, 3)}
    arrays: Any = Split([], targets, rows).row_arrays()
    with atomic(folder) as scratch:
        scratch.mkdir()
        np.savez(scratch / ROWS, allow_pickle=False, **arrays)
        with (scratch / IMAGES).open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for pixels in pictures:
                file.write(pixels.tobytes())
    return Split.load(folder)


def rows_of(entries: Sequence[Entry], subgroup_columns: Sequence[str]) -> pd.DataFrame:
    rows = pd.DataFrame({"id": [entry.id for entry in entries]})
    rows["content"] = [entry.content for entry in entries]
    if any(entry.group for entry in entries):
        # An image without a group is a group of its own.
        rows["group"] = [entry.group or entry.id for entry in entries]
    if entries and entries[0].fold is not None:
        rows["fold"] = [entry.fold for entry in entries]
    if any(entry.chosen for entry in entries):
        rows["chosen"] = [entry.chosen for entry in entries]
    for place, name in enumerate(subgroup_columns):
        rows[SUBGROUP + name] = [entry.subgroups[place] for entry in entries]
    return rows
