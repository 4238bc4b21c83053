"""Finds the files that a table's cell may mean: an exact path first, then ever looser readings."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from calitune.dataset.entries import by_key, split_in_path
from calitune.dataset.walk import is_image, walk

_LOCAL_FILES = re.compile(r"/data/local-files/?\?d=(.+)")  # Label Studio's
_URL = re.compile(r"\w+://[^/]*(/[^?#]+).*")
_UPLOAD = re.compile(r"(?:.*/)?upload/(?:\d+/)?([0-9a-f]{8}-(.+))")  # it renames what is uploaded


class FileFinder:
    """The files below `source`, by id."""

    def __init__(self, source: Path) -> None:
        self.source, self.source_name = source, source.resolve().name
        self.files = dict(walk(source))
        self.unreadable_folders = [id for id in self.files if id.endswith("/")]
        for id in self.unreadable_folders:
            del self.files[id]

    @cached_property
    def images(self) -> list[str]:
        return [id for id, path in self.files.items() if is_image(path)]

    @cached_property
    def names(self) -> set[str]:
        """File names with and without extension: a quick test before `by_ending` is built."""
        names = {_loose(id.rpartition("/")[2]) for id in self.images}
        return names | {name.rpartition(".")[0] for name in names}

    @cached_property
    def by_ending(self) -> dict[str, list[str]]:
        """`/a/b.png`, `a/b.png` and `b.png` all lead to a/b.png, with or without the extension."""
        index = defaultdict(list)
        for id in self.images:
            for name in dict.fromkeys([id, posixpath.splitext(id)[0]]):
                parts = ["", *_loose(name).split("/")]
                for start in range(len(parts)):
                    index["/".join(parts[start:])].append(id)
        return index

    @cached_property
    def by_upload_name(self) -> dict[str, list[str]]:
        return by_key((_upload_name(posixpath.basename(id)), id) for id in self.images)

    @cached_property
    def folders(self) -> set[str]:
        return {_loose(folder) for id in self.images for folder in id.split("/")[:-1]}

    def find(self, reference: str, table: str) -> list[str]:
        """The ids that a cell may mean. `table` is its table's path below the source."""
        for spelling in self._spellings(reference):
            if matches := self._find_path(spelling, posixpath.dirname(table)):
                return matches if len(matches) == 1 else preferring(split_in_path(table), matches)
        if upload := _UPLOAD.fullmatch(unquote(reference)):
            # An export with images keeps the stored name, in any folder.
            stored, original = upload.groups()
            exported = self.by_ending.get(_loose(stored))
            return exported or self.by_upload_name.get(_upload_name(original), [])
        return []

    def _spellings(self, reference: str) -> Iterator[str]:
        """The cell as it is, and then as the address that a labelling tool gave the file."""
        yield reference
        address = _LOCAL_FILES.search(reference) or _URL.fullmatch(reference)
        path = unquote(address[1] if address else reference)
        if address:
            yield "/" + path.lstrip("/")
            # A bucket's copy may lie in any folder, and without folders that the source lacks.
            folders = path.strip("/").split("/")
            while len(folders) > 1 and _loose(folders[0]) not in self.folders:
                del folders[0]
            yield "/".join(folders)
        elif path != reference:
            yield path

    def _find_path(self, reference: str, table_folder: str) -> list[str]:
        path = posixpath.normpath(reference.replace("\\", "/"))
        beside_table = posixpath.normpath(posixpath.join(table_folder, path))
        for exact in (beside_table, path):
            if exact in self.files:
                return [exact]
        parts = path.split("/")
        if _loose(parts[-1]) not in self.names:
            return []
        readings = [f"/{beside_table}", f"/{path}", path]
        # A path that starts above the source, perhaps on another computer, loses its start.
        is_absolute = bool(PureWindowsPath(path).root)
        for start in range(1, len(parts)):
            if is_absolute or parts[start - 1] == self.source_name:
                readings.append("/" + "/".join(parts[start:]))
        for reading in readings:
            if matches := self.by_ending.get(_loose(reading)):
                return matches
        return []


def preferring(split: str | None, ids: list[str]) -> list[str]:
    """The ids under the folder of `split`, or else all: train/0.png, not test/0.png, for train."""
    if split and len(ids) > 1:
        return [id for id in ids if split_in_path(id) == split] or ids
    return ids


def splits_that_share_names(ids: Iterable[str]) -> set[str | None]:
    """The splits whose folders hold files of the same name, such as train/0.png and test/0.png."""
    by_name = by_key((name, folder) for folder, _, name in (id.rpartition("/") for id in ids))
    places = {frozenset(folders) for folders in by_name.values() if len(folders) > 1}
    splits = (set(map(split_in_path, folders)) - {None} for folders in places)
    return {split for sharing in splits if len(sharing) > 1 for split in sharing}


def _upload_name(name: str) -> str:
    """The name as Label Studio stores it: `IMG 001 (1).jpg` becomes `IMG_001_1.jpg`."""
    return re.sub(r"[^-\w.]", "", _loose(name).strip().replace(" ", "_"))


def _loose(name: str) -> str:
    """Case-folded and NFC, since Windows ignores case and macOS stores é as two characters."""
    return unicodedata.normalize("NFC", name).casefold()
