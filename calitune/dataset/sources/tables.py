"""A source whose labels, and perhaps splits and groups, are in a table beside the images."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from calitune.core.errors import CalituneError, abridge
from calitune.core.tables import as_table, column, read_table, title_of
from calitune.dataset.entries import PATIENT_ID, SPLIT_WORDS, Entry, Listing, Skipped, split_named
from calitune.dataset.params import DataParams
from calitune.dataset.sources.label_cells import flags_in_columns, labels_in_column
from calitune.dataset.sources.label_studio import read_label_table
from calitune.dataset.sources.labels import choose_task, labels_in_flags, why_unusable
from calitune.dataset.sources.path_matching import FileFinder
from calitune.dataset.walk import EXCLUDED, id_of, is_excluded, is_image, tables_among

ROBOFLOW_TABLE = "_classes.csv"
_ROBOFLOW_SPLIT = "the table's split"  # a title that no class has


def list_table(source: Path, files: Mapping[str, Path], name: str, params: DataParams) -> Listing:
    name = name.replace("\\", "/")
    path = source / name
    if Path(name).is_absolute() or ".." in Path(name).parts or not path.is_file():
        raise CalituneError(
            f"data.table is {name!r}; it must be a file's path below {source}, where DVC sees "
            f"it change. The tables there are: {abridge(tables_among(files)) or 'none'}."
        )
    table = read_label_table(path, required_columns(params))
    return _list_rows(table, files, FileFinder(files, source, name).find, params)


def roboflow_tables(files: Mapping[str, Path], params: DataParams) -> dict[str, str]:
    """The table and the split of each split folder, if the source is an export of Roboflow's."""
    if params.table not in (None, ROBOFLOW_TABLE):
        return {}
    tables = {}
    for id in files:
        folder, name = posixpath.split(id)
        if name == ROBOFLOW_TABLE and (split := split_named(posixpath.basename(folder))):
            beside = (path for other, path in files.items() if posixpath.dirname(other) == folder)
            if any(map(is_image, beside)) and not is_excluded(id, params.exclude):
                tables[id] = split
    return tables


def list_roboflow(
    source: Path, files: Mapping[str, Path], tables: Mapping[str, str], params: DataParams
) -> Listing:
    """The splits' tables, joined into one."""
    parts = []
    for name, split in tables.items():
        table = read_table(files[name], ["filename"])
        titles = [title for title in table if title.lower() not in ("", "filename", "unlabeled")]
        paths = [posixpath.join(posixpath.dirname(name), c) for c in column(table, "filename")]
        parts.append(table[titles].assign(filename=paths, **{_ROBOFLOW_SPLIT: split}))
    joined = pd.concat(parts).fillna("0")
    joined.attrs["name"] = f"the {ROBOFLOW_TABLE} files"
    columns = {"path_column": "filename", "split_column": _ROBOFLOW_SPLIT}
    labels = [title for title in joined if title not in columns.values()]
    own = params.model_copy(update=columns | {"label_columns": params.label_columns or labels})
    listing = _list_rows(joined, files, FileFinder(files, source, "").find, own)
    listing.choices.append(f"Took the labels and splits from {abridge(tables)}.")
    return listing


def list_frame(frame: pd.DataFrame, params: DataParams) -> Listing:
    """Ids start below data.source if it holds every file, or else below their common folder."""
    table = as_table(frame, required_columns(params), "the DataFrame")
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


def required_columns(params: DataParams) -> list[str]:
    # The default split column may be absent. One that the user has named may not.
    split = params.split_column if params.split_column != DataParams().split_column else None
    group = params.group_column if params.group_column != PATIENT_ID else None
    labels = params.label_columns or [params.label_column]
    columns = [params.path_column, *labels, group, split, *params.subgroup_columns]
    return [name for name in columns if name]


def _list_rows(
    table: pd.DataFrame,
    files: Mapping[str, Path],
    find: Callable[[str], list[str]],
    params: DataParams,
) -> Listing:
    references = column(table, params.path_column)
    columns = None
    if params.label_columns:
        flags = flags_in_columns(table, named := list(dict.fromkeys(params.label_columns)))
        columns = [str(title_of(table, name)) for name in named]
        labels = labels_in_flags(flags, columns, params)
    else:
        labels = labels_in_column(table, params)
    task = choose_task(labels, (f"line {line}" for line in table.index), params)
    reasons = [why_unusable(row, task, columns) for row in labels]
    groups, split_names = _cells(table, params.group_column), _cells(table, params.split_column)
    splits = _read_splits(table, split_names, reasons)
    subgroups = [column(table, name) for name in params.subgroup_columns]

    listing = Listing(choices=list(_merged_splits(split_names)), task_name=task, columns=columns)
    faults = []
    seen: dict[str, tuple[int, Entry]] = {}
    rows = zip(table.index, references, labels, reasons, splits, groups, *subgroups, strict=True)
    for line, reference, row, unusable, split, group, *cells in rows:
        found = find(reference)
        matches = [id for id in found if not is_excluded(id, params.exclude)]
        if unusable:
            listing.skipped.append(Skipped(reference or f"line {line}", unusable))
        elif found and not matches:
            listing.skipped.append(Skipped(found[0], EXCLUDED))
        elif not matches and params.skip_unreadable:
            listing.skipped.append(Skipped(reference or f"line {line}", "no such file"))
        elif len(matches) != 1:
            faults.append(f"line {line}: {reference!r} matches {abridge(matches, 3) or 'no file'}")
        else:
            [id] = matches
            entry = Entry(
                id, files[id], row.present, split, group or None, tuple(cells), unknown=row.unknown
            )
            first_line, first = seen.setdefault(entry.id, (line, entry))
            if first != entry:
                faults.append(f"line {line}: {entry.id} is listed differently on line {first_line}")
            elif first_line != line:
                listing.skipped.append(Skipped(entry.id, "a repeated row; the first is used"))
    if faults:
        listed = abridge(faults, 50, "\n  ")
        raise CalituneError(
            f"each row of {table.attrs['name']} must name one file of its own:\n  {listed}\n"
            "data.skip_unreadable: true leaves out the rows that match no file."
        )
    # Sorted, so that the order of the rows changes nothing.
    listing.entries = [seen[id][1] for id in sorted(seen, key=lambda id: id.split("/"))]
    return listing


def _cells(table: pd.DataFrame, name: str | None) -> list[str]:
    """A column that may be absent."""
    return column(table, name) if name and title_of(table, name) else [""] * len(table)


def _read_splits(
    table: pd.DataFrame, names: list[str], unusable: list[str | None]
) -> list[str | None]:
    splits = [split_named(name) for name in names]
    if any(names):
        for line, name, split, unused in zip(table.index, names, splits, unusable, strict=True):
            if not split and not unused:
                raise CalituneError(
                    f"{table.attrs['name']}, line {line}: the split is {name!r}; it must be "
                    "train, val or test. To let calitune split, set data.split_column to null."
                )
    return splits


def _merged_splits(names: Sequence[str]) -> Iterator[str]:
    spellings = defaultdict(list)
    for name in sorted({name.lower() for name in names}):
        spellings[split_named(name)].append(name)
    for split, merged in spellings.items():
        if split and len(merged) > 1 and not set(merged) <= SPLIT_WORDS.keys():
            yield f"The splits {abridge(merged)} are joined as {split}."
