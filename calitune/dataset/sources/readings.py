"""The tables that name a source's images, and the parameters under which each can be read."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import pandas as pd

from calitune.core.errors import CalituneError
from calitune.core.tables import column, title_of
from calitune.dataset.entries import split_in_path
from calitune.dataset.facts import Options
from calitune.dataset.params import DataParams
from calitune.dataset.sources.columns import (
    ROWS_TRIED,
    group_columns,
    split_columns,
    splits_in_paths,
    unused_titles,
)
from calitune.dataset.sources.label_cells import (
    flags_in_columns,
    holds_flags,
    labels_in_table,
    separator_in,
)
from calitune.dataset.sources.path_matching import FileFinder
from calitune.dataset.sources.table_files import Find, read_label_table
from calitune.dataset.sources.tables import Reference
from calitune.dataset.walk import is_excluded, tables_among

TABLES_TRIED, CHOICES_SHOWN = 12, 8
LARGEST_TABLE_TRIED = 50_000_000  # bytes, of a table that data.table does not name
_LABEL = re.compile(
    r"label|class|categor|diagnos|dx$|choice|target|finding|tags?$|grade|level|file_attr", re.I
)


@dataclass(frozen=True)
class Candidate:
    """A table that names some of the source's images."""

    name: str
    table: pd.DataFrame
    path_column: str
    find: Find


def candidates_in(finder: FileFinder, params: DataParams) -> Iterator[Candidate]:
    others = [
        name
        for name in tables_among(finder.files)
        if "submission" not in name.lower() and not is_excluded(name, params.exclude)
    ]
    for name in dict.fromkeys([*params.table_names, *others[:TABLES_TRIED]]):
        file, find = finder.source / name, partial(finder.find, table=name)
        with suppress(CalituneError, OSError):  # `prepare` says what is wrong with its own
            if name in params.table_names or file.stat().st_size <= LARGEST_TABLE_TRIED:
                table = read_label_table(file, [], find)
                if path := _path_column(table, find, params):
                    yield Candidate(name, table, path, find)


def _path_column(table: pd.DataFrame, find: Find, params: DataParams) -> str | None:
    def score(title: str) -> tuple[int, int]:
        """How many cells match files, then their length: row numbers match 1.png by chance."""
        cells = set(table[title][:ROWS_TRIED])
        are_names = len(cells) > min(len(table), ROWS_TRIED) / 4  # and no labels
        return sum(bool(find(cell)) for cell in cells) if are_names else 0, len("".join(cells))

    titles = filter(None, table.columns.drop_duplicates(keep=False))
    path = title_of(table, params.path_column) or max(titles, key=score, default=None)
    return path if path and score(path)[0] else None


def table_choices(candidates: Sequence[Candidate], params: DataParams) -> list[Options]:
    """Each way to read each table. Tables that are one split each are read together."""
    choices = []
    joined: set[str] = set()
    for candidate in sorted(candidates, key=lambda each: split_in_path(each.name) != "train"):
        if candidate.name in joined:
            continue
        for options in readings_of(candidate, params):
            names = _with_other_splits(candidate, candidates, params.model_copy(update=options))
            joined.update(names, params.table_names if candidate.name in params.table_names else [])
            if set(names) <= set(params.table_names):
                choices.append(options)
            elif set(params.table_names) <= set(names):
                choices.append({"table": names if len(names) > 1 else names[0]} | options)
    return choices


def _with_other_splits(
    train: Candidate, candidates: Sequence[Candidate], params: DataParams
) -> list[str]:
    """A training table's name, with those of the tables that label the other splits alike."""
    if split_in_path(train.name) != "train":
        return [train.name]
    labelled = [each.name for each in candidates if has_labels(each.table, params)]
    by_split = [[n for n in labelled if split_in_path(n) == split] for split in ("val", "test")]
    return [train.name, *(names[0] for names in by_split if len(names) == 1)]  # else it is unsure


def readings_of(candidate: Candidate, params: DataParams) -> list[Options]:
    """What to change in `params` for each way to read the table; none if it has no labels."""
    table, options = candidate.table, {}
    if not title_of(table, params.path_column):
        options["path_column"] = candidate.path_column
    titles = unused_titles(table, params.model_copy(update=options))
    splits, groups = split_columns(table, titles), group_columns(table, titles)
    splits.pop("train", None)  # a class of vehicles, among columns of 0 and 1

    labels: list[Options] = [{}]
    if not all(title_of(table, name) for name in params.label_titles):
        labels = _label_choices(table, [t for t in titles if t not in [*splits, *groups]])
    kept: list[Options] = [{}]
    if params.split_column and not title_of(table, params.split_column):
        readable = [title for title in splits if splits[title]] or _split_paths(candidate)
        kept = [{"split_column": title} for title in readable] or kept

    readings = []
    for label in labels:
        separator = _separator_option(table, params.model_copy(update=label))
        readings += [options | label | separator | split for split in kept]
    return [each for each in readings if has_labels(table, params.model_copy(update=each))]


def has_labels(table: pd.DataFrame, params: DataParams) -> bool:
    """Whether the labels can be read, and vary. A competition's test table may hold a constant."""
    with suppress(CalituneError):
        rows, _ = labels_in_table(table, params)
        return bool(title_of(table, params.path_column)) and len(set(rows)) > 1
    return False


def _split_paths(candidate: Candidate) -> list[str]:
    """The column of paths, if each is under the folder of a split."""
    cells = candidate.table[candidate.path_column]
    splits = set(splits_in_paths([Reference(cell, candidate.find(cell)).path for cell in cells]))
    return [candidate.path_column] if len(splits) > 1 and None not in splits else []


def _label_choices(table: pd.DataFrame, titles: Sequence[str]) -> list[Options]:
    flags = [title for title in titles if holds_flags(table[title])]
    repeating = [title for title in titles if 1 < table[title].nunique() < len(table)]
    named = [title for title in repeating if _LABEL.search(title.rpartition(".")[2])]
    is_one_hot = ((flags_in_columns(table, flags) == 1).sum(axis=1) == 1).all()
    if len(flags) > 1 and {*flags} & {*repeating} and (set(named) <= set(flags) or is_one_hot):
        # Pascal VOC writes -1 for absent, and 0 for hard to see.
        minus, zero = ((table[flags] == cell).sum().sum() for cell in ("-1", "0"))
        return [{"label_columns": flags, **({"unknown_labels": "absent"} if minus > zero else {})}]
    return [{"label_column": title} for title in named or repeating]


def _separator_option(table: pd.DataFrame, params: DataParams) -> Options:
    if params.label_columns or params.label_separator or params.task != "auto":
        return {}
    found = separator_in(column(table, params.label_column))
    return {"label_separator": found[0]} if found else {}
