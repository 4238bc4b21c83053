"""Finds the files that a table's cell may mean: an exact path first, then ever looser readings."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from calitune.dataset.walk import is_image

_LOCAL_FILES = re.compile(r"/data/local-files/?\?d=(.+)")  # Label Studio's
_URL = re.compile(r"\w+://[^/]*(/[^?#]+).*")
_UPLOAD = re.compile(r"/data/upload/(?:\d+/)?[0-9a-f]{8}-(.+)")  # it renames what is uploaded


class FileFinder:
    def __init__(self, files: Mapping[str, Path], source: Path, table: str) -> None:
        """`table` is the table's own path below `source`."""
        self.files, self.source_name = files, source.resolve().name
        self.table_folder = posixpath.dirname(table)

    @cached_property
    def by_ending(self) -> dict[str, list[str]]:
        """`/a/b.png`, `a/b.png` and `b.png` all lead to a/b.png, with or without the extension."""
        index = defaultdict(list)
        for id in (id for id, path in self.files.items() if is_image(path)):
            for name in dict.fromkeys([id, posixpath.splitext(id)[0]]):
                parts = ["", *_loose(name).split("/")]
                for start in range(len(parts)):
                    index["/".join(parts[start:])].append(id)
        return index

    def find(self, reference: str) -> list[str]:
        return next(filter(None, map(self._find_path, _spellings(reference))), [])

    def _find_path(self, reference: str) -> list[str]:
        path = posixpath.normpath(reference.replace("\\", "/"))
        beside_table = posixpath.normpath(posixpath.join(self.table_folder, path))
        for exact in (beside_table, path):
            if exact in self.files:
                return [exact]
        readings = [f"/{beside_table}", f"/{path}", path]
        # A path that starts above the source, perhaps on another computer, loses its start.
        parts = path.split("/")
        is_absolute = bool(PureWindowsPath(path).root)
        for start in range(1, len(parts)):
            if is_absolute or parts[start - 1] == self.source_name:
                readings.append("/" + "/".join(parts[start:]))
        for reading in readings:
            if matches := self.by_ending.get(_loose(reading)):
                return matches
        return []


def _spellings(reference: str) -> Iterator[str]:
    """The cell as it is, and then as the address that a labelling tool gave the file."""
    yield reference
    address = _LOCAL_FILES.search(reference) or _URL.fullmatch(reference)
    path = unquote(address[1] if address else reference)
    if address:
        yield "/" + path.lstrip("/")
    if path != reference:
        yield path
    if upload := _UPLOAD.fullmatch(path):
        yield upload[1]
    if path.startswith("/data/upload/"):  # an export with images keeps that name, in any folder
        yield posixpath.basename(path)


def _loose(name: str) -> str:
    """Windows ignores case, and macOS stores é as two characters."""
    return unicodedata.normalize("NFC", name).casefold()
