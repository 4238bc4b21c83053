"""What a table says about splits and groups, whatever its columns are called."""

import posixpath
import re
from collections.abc import Collection, Iterator, Sequence

import pandas as pd

from calitune.core.facts import Facts
from calitune.core.tables import title_of
from calitune.dataset import facts
from calitune.dataset.entries import Column, split_in_path, split_named
from calitune.dataset.params import DataParams
from calitune.dataset.sources.label_cells import flag, holds_flags

ROWS_TRIED = 50  # to tell what a column holds
FEWEST_GROUPS = 3  # one for each split

_SPLIT_TITLE = re.compile(r"(.* )?(split|(sub|data)?set|partition|usage)( name| type)?")
_ID = r"( ?(id|uid|uuid|instance uid|no|nr|num|number|name|code|key|index))"
_GROUP_TITLE = re.compile(
    r"(.* )?(patient|lesion|subject|scene|case|study|series|person|participant|donor|slide|"
    rf"specimen|video|exam|session|animal|individual){_ID}?|group{_ID}?"
)
_ID_TITLE = re.compile(r"(?!.*(class|label|categor|annotat|updated))(.* (id|uid|uuid)|pid)")


def splits_in_paths(paths: Sequence[str]) -> list[str | None]:
    """The split that each path names, ignoring the folders that all paths share."""
    shared = len(posixpath.commonprefix([path.split("/")[:-1] for path in paths]))
    return [split_in_path("/".join(path.split("/")[shared:])) for path in paths]


def splits_in_column(title: str, cells: Sequence[str]) -> list[str | None]:
    """Each cell's split, from its name or from true and false under a title such as `is_valid`."""
    if (marked := split_named(_words(title))) and holds_flags(cells):
        other = "test" if marked == "train" else "train"
        by_flag: dict[int | None, str] = {1: marked, 0: other}
        splits = {cell: by_flag.get(flag(cell)) for cell in set(cells)}
    else:
        splits = {cell: split_named(cell) or split_named(_words(cell)) for cell in set(cells)}
    return [splits[cell] for cell in cells]


def holds_splits(cells: Sequence[str]) -> bool:
    """Whether the cells name splits, and not classes such as `train` and `bus`."""
    splits = splits_in_column("", cells)
    return _are_splits(splits) or all(splits)


def split_columns(table: pd.DataFrame, titles: Collection[str]) -> dict[str, bool]:
    """Those of `titles` that look like splits, and whether data.split_column can read each."""
    found = {}
    for title in titles:
        cells = table[title].tolist()
        is_titled = _SPLIT_TITLE.fullmatch(_words(title)) and 1 < len(set(cells)) <= 5
        splits = splits_in_column(title, cells) if len(set(cells)) <= ROWS_TRIED else []
        if is_titled or _are_splits(splits):
            found[title] = all(splits)
    flags = [title for title in found if holds_flags(table[title])]
    # Each of several columns such as is_val and is_test tells only a part.
    return found | dict.fromkeys(flags if len(flags) > 1 else [], False)


def group_columns(table: pd.DataFrame, titles: Collection[str]) -> list[str]:
    """The columns titled as a patient, a scene or the like, with the largest groups first."""
    found = [title for title in titles if _GROUP_TITLE.fullmatch(_words(title))]
    repeating = [title for title in found if _could_group(table[title])]
    return sorted(repeating, key=lambda title: table[title].nunique())


def unused_titles(table: pd.DataFrame, params: DataParams) -> list[str]:
    """The columns that no parameter names."""
    named = [params.path_column, params.split_column, params.group_column, *params.subgroup_columns]
    used = {title_of(table, name) for name in [*named, *params.label_titles] if name}
    return [
        title for title in table.columns.drop_duplicates(keep=False) if title and title not in used
    ]


def unused_splits(table: pd.DataFrame, ids: Sequence[str], params: DataParams) -> Iterator[Facts]:
    """Findings on columns, or on the paths `ids`, that name splits which calitune did not use."""
    found = split_columns(table, unused_titles(table, params))
    if not any(found.values()) and _are_splits(splits := splits_in_paths(ids)):
        found[params.path_column] = all(splits)
    for title, is_readable in found.items():
        yield facts.UnusedSplits(
            tables=[table.attrs["name"]],
            column=title,
            is_in_paths=title == params.path_column,
            is_readable=is_readable,
        )


def group_hints(
    table: pd.DataFrame, ids: Sequence[str], labels: Sequence[object], params: DataParams
) -> Iterator[Column]:
    """The unused columns that may name subjects. `ids` and `labels` are those of the rows."""

    def may_name_subjects(title: str) -> bool:
        """Whether it holds ids, or values whose rows always share their labels."""
        pairs = {(cell, row) for cell, row in zip(table[title], labels, strict=True) if cell}
        is_pure = len(pairs) == len({cell for cell, _ in pairs})
        return _could_group(table[title]) and (is_pure or bool(_ID_TITLE.fullmatch(_words(title))))

    titles = unused_titles(table, params)
    titled = group_columns(table, titles)
    for title in titles:
        if title in titled or may_name_subjects(title):
            yield Column(title, dict(zip(ids, table[title], strict=True)), title in titled)


def _are_splits(splits: Sequence[str | None]) -> bool:
    named = [split for split in splits if split]
    return len(set(named)) > 1 and len(named) > len(splits) / 2


def _could_group(cells: pd.Series) -> bool:
    filled = cells[cells != ""]
    # A label such as `person` may have three values: 1, 0 and -1.
    return FEWEST_GROUPS <= filled.nunique() < len(filled) and not holds_flags(filled)


def _words(name: str) -> str:
    """`PatientID` and `patient_id` both become `patient id`."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall("[a-z]+", spaced.lower()))
