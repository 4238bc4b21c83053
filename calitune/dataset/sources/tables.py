"""A source whose labels, and perhaps splits and groups, are in tables or in a DataFrame."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd

from calitune.core.callers import as_typed
from calitune.core.errors import CalituneError, abridge
from calitune.core.facts import Facts
from calitune.core.tables import (
    MissingColumns,
    column,
    optional_column,
    read_table,
    require,
    title_of,
)
from calitune.dataset import facts
from calitune.dataset.entries import (
    PATIENT_ID,
    SPLIT_WORDS,
    Entry,
    Listing,
    Skipped,
    by_key,
    choose_task,
    is_unlabelled,
    labels_among,
    split_in_path,
    split_named,
    why_unusable,
)
from calitune.dataset.params import DataParams
from calitune.dataset.pixels.formats import Source
from calitune.dataset.sources.columns import (
    group_hints,
    splits_in_column,
    splits_in_paths,
    unused_splits,
)
from calitune.dataset.sources.folders import MASKS
from calitune.dataset.sources.label_cells import labels_in_table
from calitune.dataset.sources.path_matching import FileFinder, preferring, splits_that_share_names
from calitune.dataset.sources.table_files import read_label_table
from calitune.dataset.walk import EXCLUDED, is_excluded, is_image, tables_among

ROBOFLOW_TABLE = "_classes.csv"
HUGGING_FACE_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
NAME_THE_COLUMNS = (
    "data.path_column names the column of images, and data.label_column that of their labels. For "
    "a column of 0 and 1 per label, list those in data.label_columns."
)
LONGEST_CELL_SHOWN = 120  # characters


@dataclass(frozen=True)
class Reference:
    """The images that one row may mean."""

    cell: str
    ids: list[str]
    split: str | None = None  # the one that the table's own name or folder stands for

    @property
    def path(self) -> str:
        return self.ids[0] if len(self.ids) == 1 else self.cell


def with_known_export(files: Mapping[str, Path], params: DataParams) -> DataParams:
    """The parameters for Roboflow's or Hugging Face's layout: a table in each split's folder."""
    for name in (ROBOFLOW_TABLE, *HUGGING_FACE_TABLES):
        if params.table is not None and (params.table != name or name in files):
            continue
        tables = [id for id in files if _is_split_table(id, name, files, params)]
        if tables and name == ROBOFLOW_TABLE:
            titles = [title for id in tables for title in read_table(files[id], ["filename"])]
            labels = [t for t in titles if t.lower() not in ("", "filename", "unlabeled")]
            columns = {"path_column": "filename", "label_columns": params.label_columns or labels}
            return params.model_copy(update={"table": tables, **columns})
        if "train" in splits_in_paths(["", *tables]):
            path = params.path_column if params.path_column != "path" else "file_name"
            with suppress(CalituneError):  # tables with other columns get the usual advice
                for id in tables:
                    read_label_table(files[id], [path, *params.label_titles], find=lambda _: [])
                return params.model_copy(update={"table": tables, "path_column": path})
    return params


def _is_split_table(id: str, name: str, files: Mapping[str, Path], params: DataParams) -> bool:
    folder, own_name = posixpath.split(id)
    if own_name != name or is_excluded(id, params.exclude):
        return False
    beside = (path for other, path in files.items() if posixpath.dirname(other) == folder)
    return bool(split_named(posixpath.basename(folder))) and any(map(is_image, beside))


def list_tables(finder: FileFinder, params: DataParams) -> Listing:
    names, parts, references = params.table_names, [], []
    are_joined = isinstance(params.table, list)
    required = required_columns(params)
    if are_joined:
        # Other columns may be in some tables only. Roboflow omits the labels that a split lacks.
        is_roboflow = all(posixpath.basename(name) == ROBOFLOW_TABLE for name in names)
        required = [params.path_column, *([] if is_roboflow else params.label_titles)]
    named_splits = splits_in_paths(names) if len(names) > 1 else [split_in_path(names[0])]
    for name, split in zip(names, named_splits, strict=True):
        find = partial(finder.find, table=name)
        try:
            parts.append(read_label_table(_table_path(finder, name), required, find))
        except MissingColumns as error:
            raise CalituneError(f"{error} {NAME_THE_COLUMNS}") from None
        cells = column(parts[-1], params.path_column)
        references += [Reference(cell, find(cell), split) for cell in cells]

    guessed = [name for name, t in zip(names, parts, strict=True) if t.attrs.get("is_guessed")]
    table = _join(dict(zip(names, parts, strict=True)), params) if are_joined else parts[0]
    table.attrs["name"] = abridge(names)
    listing = list_rows(table, references, finder.files, params)
    if are_joined:
        has_splits = any(entry.split for entry in listing.entries)
        if has_splits and not title_of(table, str(params.split_column)):
            # The training table may still mark its validation rows.
            listing.unused += [each for part in parts for each in unused_splits(part, [], params)]
        kept = "labels and splits" if has_splits else "labels"
        listing.choices.append(f"Took the {kept} from {abridge(names)}.")
    listed = {id for reference in references for id in reference.ids}
    others = [
        id for id in finder.images if id not in listed and not is_excluded(id, params.exclude)
    ]
    if others:
        listing.choices.append(
            f"{len(others):,} of the source's images are in no row of {abridge(names)}, and are "
            f"not used: {abridge(others, 3)}. A row with an empty label makes one unlabelled."
        )
    listing.findings += folders_without_rows(others, listed)
    if not params.class_names and (folders := _folders_of_numbers(listing.entries)):
        listing.choices.append(
            "The labels are numbers. To name the classes after their folders, set "
            f"data.class_names to {as_typed(folders)}."
        )
    if guessed:
        doubtful = sorted(name for name in labels_among(listing.entries) if not name.isascii())
        listing.choices.append(f"{abridge(guessed)} is not Unicode, and was read as Windows-1252.")
        if doubtful:
            listing.findings.append(facts.GuessedEncoding(tables=guessed, labels=doubtful))
    return listing


def folders_without_rows(others: Iterable[str], listed: Iterable[str]) -> Iterator[Facts]:
    in_use = {*map(posixpath.dirname, listed), ""}
    unused = (folder for folder in map(posixpath.dirname, others) if folder not in in_use)
    by_kind = by_key((any(map(MASKS.fullmatch, folder.split("/"))), folder) for folder in unused)
    for are_masks, folders in by_kind.items():
        yield facts.UnusedFolders(
            cause="masks" if are_masks else "no row",
            folders=list(dict.fromkeys(folders)),
            files=len(folders),
        )


def _folders_of_numbers(entries: Sequence[Entry]) -> list[str]:
    """Each class's folder, if the labels count from 0 or 1 and each has a folder of its own."""
    pairs = {(e.label, posixpath.basename(posixpath.dirname(e.id))) for e in entries}
    folders, names = dict(pairs), {name for _, name in pairs}
    numbers = [str(number + ("0" not in folders)) for number in range(len(pairs))]
    is_numbered = set(numbers) == folders.keys() and len(names) == len(pairs) > 1
    return [folders[n] for n in numbers] if is_numbered and names.isdisjoint(["", *numbers]) else []


def _table_path(finder: FileFinder, name: str) -> Path:
    path = finder.source / name
    if Path(name).is_absolute() or ".." in Path(name).parts or not os.path.isfile(path):  # noqa: PTH113
        tables = abridge(tables_among(finder.files)) or "none"
        raise CalituneError(
            f"data.table is {name!r}; it must be a file's path below {finder.source}, where DVC "
            f"sees it change. The tables there are: {tables}."
        )
    return path


def _join(tables: Mapping[str, pd.DataFrame], params: DataParams) -> pd.DataFrame:
    """Concatenate the tables' titled columns. The index gives each row's line and table."""
    spellings: dict[str, str] = {}
    parts = []
    for name, table in tables.items():
        titles = filter(None, table.columns)
        cells = {spellings.setdefault(t.casefold(), t): column(table, t) for t in titles}
        lines = [f"{line} of {name}" for line in table.index]
        parts.append(pd.DataFrame(cells, lines, dtype=object))
    joined = pd.concat(parts)
    require(abridge(tables), required_columns(params), list(joined.columns))
    absent = {spellings[name.casefold()]: "0" for name in params.label_columns or []}
    return joined.fillna(absent).fillna("")


def required_columns(params: DataParams) -> list[str]:
    # The default split column may be absent. One that the user has named may not.
    split = params.split_column if params.split_column != DataParams().split_column else None
    group = params.group_column if params.group_column != PATIENT_ID else None
    columns = [params.path_column, *params.label_titles, group, split, *params.subgroup_columns]
    return [name for name in columns if name]


def list_rows(
    table: pd.DataFrame,
    references: Sequence[Reference],
    images: Mapping[str, Source],
    params: DataParams,
) -> Listing:
    """Turn a table's rows into entries. `references` has one per row, and `images` are by id."""
    labels, columns = labels_in_table(table, params)
    task = choose_task(labels, (f"line {line}" for line in table.index), params)
    reasons = [why_unusable(row, task, columns) for row in labels]
    splits = _read_splits(table, references, reasons, params)
    groups = optional_column(table, params.group_column)
    subgroups = [column(table, name) for name in params.subgroup_columns]

    listing = Listing(choices=list(_merged_splits(table, params)), task_name=task, columns=columns)
    sharing = splits_that_share_names(images)
    faults, named = [], []
    seen: dict[str, tuple[object, Entry]] = {}
    unlabelled: dict[str, Entry] = {}
    rows = zip(table.index, references, labels, reasons, splits, groups, *subgroups, strict=True)
    for line, reference, row, unusable, split, group, *cells in rows:
        ids, own_splits = reference.ids, {split, reference.split}
        if own_splits & sharing and not split_in_path(reference.cell):
            # Where train/0.png is missing, test/0.png must not take its label.
            ids = [id for id in ids if split_in_path(id) in {*own_splits, None}]
        matches = preferring(split, [id for id in ids if not is_excluded(id, params.exclude)])
        named.append(matches[0] if matches else "")
        if unusable and len(matches) == 1 and split != "test" and is_unlabelled(row, columns):
            [id] = matches
            listing.skipped.append(Skipped(id, unusable))
            unlabelled[id] = Entry(id, images[id], (), None, group or None, tuple(cells))
        elif unusable:
            listing.skipped.append(Skipped(reference.cell or f"line {line}", unusable))
        elif ids and not matches:
            listing.skipped.append(Skipped(ids[0], EXCLUDED))
        elif not matches and params.skip_unreadable:
            listing.skipped.append(Skipped(reference.cell or f"line {line}", "no such file"))
        elif len(matches) != 1:
            found = abridge(matches, 3) or "no file"
            faults.append(f"line {line}: {_shortened(reference.cell)!r} matches {found}")
        else:
            [id] = matches
            entry = Entry(
                id, images[id], row.present, split, group or None, tuple(cells), unknown=row.unknown
            )
            first_line, first = seen.setdefault(id, (line, entry))
            if first_line != line and first != entry:
                faults.append(f"line {line}: {id} is listed differently on line {first_line}")
            elif first_line != line:
                listing.skipped.append(Skipped(id, "a repeated row; the first is used"))
    if faults:
        gap = "\n  " if len(faults) > 1 else " "
        refusal = f"each row of {table.attrs['name']} must name one file of its own:"
        parts = [refusal, f"{abridge(faults, 50, gap)}."]
        if any(fault.endswith("matches no file") for fault in faults):
            parts.append("data.skip_unreadable: true leaves out the rows that match no file.")
        raise CalituneError(gap.join(parts))
    # Sorted, so that the order of the rows changes nothing.
    listing.entries = [seen[id][1] for id in sorted(seen, key=lambda id: id.split("/"))]
    listing.unlabelled = [unlabelled[id] for id in sorted(unlabelled.keys() - seen.keys())]
    if any(splits):
        listing.pooling = {"split_column": None}
    elif params.split_column:
        listing.unused += unused_splits(table, [each.path for each in references], params)
    listing.hints += group_hints(table, named, labels, params)
    return listing


def _shortened(cell: str) -> str:
    half = LONGEST_CELL_SHOWN // 2
    return cell if len(cell) <= LONGEST_CELL_SHOWN else f"{cell[:half]}...{cell[-half:]}"


def _read_splits(
    table: pd.DataFrame,
    references: Sequence[Reference],
    unusable: Sequence[str | None],
    params: DataParams,
) -> list[str | None]:
    """Each row's split, from the split column (perhaps the paths), or else its table's name."""
    if not params.split_column:
        return [None] * len(table)
    cells = optional_column(table, params.split_column)
    splits = splits_in_column(params.split_column, cells)
    if title_of(table, params.split_column) == title_of(table, params.path_column):
        pairs = zip(splits_in_paths([each.path for each in references]), splits, strict=True)
        splits = [by_folder or by_cell for by_folder, by_cell in pairs]
    if isinstance(params.table, list):
        rows = zip(cells, splits, references, strict=True)
        splits = [split if cell else reference.split for cell, split, reference in rows]
    if any(cells) or any(splits):
        for line, cell, split, unused in zip(table.index, cells, splits, unusable, strict=True):
            if not split and not unused:
                raise CalituneError(
                    f"{table.attrs['name']}, line {line}: the split is {cell!r}; it must be "
                    "train, val or test. To let calitune split, set data.split_column to null."
                )
    return splits


def _merged_splits(table: pd.DataFrame, params: DataParams) -> Iterator[str]:
    if params.split_column and params.split_column.casefold() == params.path_column.casefold():
        return
    names = sorted(
        {cell.lower(): cell for cell in optional_column(table, params.split_column)}.values()
    )
    pairs = zip(splits_in_column("", names), map(str.lower, names), strict=True)
    for split, merged in by_key(pairs).items():
        if split and len(merged) > 1 and not set(merged) <= SPLIT_WORDS.keys():
            yield f"The splits {abridge(sorted(merged))} are joined as {split}."
