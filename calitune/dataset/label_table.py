"""A source whose labels, and perhaps splits and groups, are in a table beside the images."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path, PureWindowsPath

import pandas as pd

from calitune.core.errors import CalituneError
from calitune.core.tables import as_table, column, read_table, title_of
from calitune.core.text import some
from calitune.dataset.entries import Entry, Listing, split_named
from calitune.dataset.walk import files_by_id, id_of, is_image
from calitune.params.data import DataParams
from calitune.records.dataset import Skipped


def list_table(source: Path, name: str, params: DataParams) -> Listing:
    files = files_by_id(source)
    name = name.replace("\\", "/")
    path = source / name
    if Path(name).is_absolute() or ".." in Path(name).parts or not path.is_file():
        tables = [id for id in files if id.lower().endswith((".csv", ".tsv"))]
        raise CalituneError(
            f"data.table is {name!r}; it must be a file's path below {source}, where DVC sees "
            f"it change. The tables there are: {some(tables) or 'none'}."
        )
    finder = FileFinder(files, source.resolve().name, posixpath.dirname(name))
    return _list_rows(read_table(path, _required_columns(params)), files, finder.find, params)


def list_frame(frame: pd.DataFrame, params: DataParams) -> Listing:
    """Ids start below data.source if it holds every file, or else below their common folder."""
    table = as_table(frame, _required_columns(params))
    cells = column(table, params.path_column)
    paths = {cell: _absolute(cell) for cell in cells if Path(cell).is_file()}
    root = _absolute(params.source)
    if not all(path.is_relative_to(root) for path in paths.values()):
        root = Path(os.path.commonpath([path.parent for path in paths.values()]))
    ids = {cell: id_of(path, root) for cell, path in paths.items()}
    files = {ids[cell]: path for cell, path in paths.items()}
    return _list_rows(table, files, lambda cell: [ids[cell]] if cell in ids else [], params)


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100, since `resolve` would follow links


def _required_columns(params: DataParams) -> list[str]:
    # The default split column may be absent. One that the user has named may not.
    named_split = params.split_column if params.split_column != DataParams().split_column else None
    columns = [params.path_column, params.label_column, params.group_column, named_split]
    return [name for name in [*columns, *params.subgroup_columns] if name]


def _list_rows(
    table: pd.DataFrame,
    files: Mapping[str, Path],
    find: Callable[[str], list[str]],
    params: DataParams,
) -> Listing:
    references, labels = column(table, params.path_column), column(table, params.label_column)
    groups = column(table, params.group_column) if params.group_column else [""] * len(labels)
    splits = _read_splits(table, params.split_column, labels)
    subgroups = [column(table, name) for name in params.subgroup_columns]

    listing, faults = Listing(), []
    seen: dict[str, tuple[int, Entry]] = {}
    rows = zip(table.index, references, labels, splits, groups, *subgroups, strict=True)
    for line, reference, label, split, group, *cells in rows:
        matches = find(reference)
        if not label:
            listing.skipped.append(Skipped(reference or f"line {line}", "no label in the table"))
        elif not matches and params.skip_unreadable:
            listing.skipped.append(Skipped(reference or f"line {line}", "no such file"))
        elif len(matches) != 1:
            faults.append(f"line {line}: {reference!r} matches {some(matches, 3) or 'no file'}")
        else:
            entry = Entry(matches[0], files[matches[0]], label, split, group or None, tuple(cells))
            first_line, first = seen.setdefault(entry.id, (line, entry))
            if first != entry:
                faults.append(f"line {line}: {entry.id} is listed differently on line {first_line}")
            elif first_line != line:
                listing.skipped.append(Skipped(entry.id, "a repeated row; the first is used"))
    if faults:
        listed = some(faults, 50, "\n  ")
        raise CalituneError(
            f"each row of {table.attrs['name']} must name one file of its own:\n  {listed}\n"
            "data.skip_unreadable: true leaves out the rows that match no file."
        )
    # Sorted, so that the order of the rows changes nothing.
    listing.entries = [seen[id][1] for id in sorted(seen, key=lambda id: id.split("/"))]
    return listing


def _read_splits(table: pd.DataFrame, name: str | None, labels: list[str]) -> list[str | None]:
    if name is None or title_of(table, name) is None or not any(column(table, name)):
        return [None] * len(labels)
    cells = column(table, name)
    splits = [split_named(cell) for cell in cells]
    for line, cell, split, label in zip(table.index, cells, splits, labels, strict=True):
        if label and not split:
            raise CalituneError(
                f"{table.attrs['name']}, line {line}: the split is {cell!r}; it must be train, "
                "val or test. To let calitune split, set data.split_column to null."
            )
    return splits


class FileFinder:
    """Finds the files that a cell may mean: an exact path first, then ever looser readings."""

    def __init__(self, files: dict[str, Path], source_name: str, table_folder: str) -> None:
        self.files, self.source_name, self.table_folder = files, source_name, table_folder

    @cached_property
    def by_ending(self) -> dict[str, list[str]]:
        """`/a/b.png`, `a/b.png` and `b.png` all lead to a/b.png, with or without the extension."""
        index = defaultdict(list)
        for id in (id for id, path in self.files.items() if is_image(path)):
            for name in (id, posixpath.splitext(id)[0]):
                parts = ["", *_loose(name).split("/")]
                for start in range(len(parts)):
                    index["/".join(parts[start:])].append(id)
        return index

    def find(self, reference: str) -> list[str]:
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


def _loose(name: str) -> str:
    """Windows ignores case, and macOS stores é as two characters."""
    return unicodedata.normalize("NFC", name).casefold()
