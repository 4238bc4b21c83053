"""Findings on a source's files that are not read, and may hold labels, splits or groups."""

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from calitune.core.facts import Facts
from calitune.dataset import facts
from calitune.dataset.entries import Listing, split_in_path
from calitune.dataset.facts import Options
from calitune.dataset.params import DataParams
from calitune.dataset.sources.columns import group_columns, split_columns
from calitune.dataset.sources.label_cells import labels_in_table
from calitune.dataset.sources.path_matching import FileFinder
from calitune.dataset.sources.readings import (
    CHOICES_SHOWN,
    Candidate,
    candidates_in,
    has_labels,
    readings_of,
    table_choices,
)
from calitune.dataset.walk import is_excluded, is_note, is_paperwork, tables_among

FILES_SEARCHED, BYTES_SEARCHED = 100, 1_000_000  # for the images' names
_BINARY_TABLES = (".xls", ".xlsx", ".xlsm", ".ods", ".numbers", ".parquet", ".mat", ".sqlite")
_OF_LABELS = re.compile(r"label|annot|ground.?truth", re.IGNORECASE)
# Text for people, programs, checksums, and what cameras and maps keep beside an image.
_NO_DATA = re.compile(
    r"(\.(md|rst|html|py|ipynb|sh|dvc|log|xmp|aux\.xml)|(md5|sha\d+)(sums?)?)$", re.I
)


def unread_files(finder: FileFinder, listing: Listing, params: DataParams) -> Iterator[Facts]:
    """Findings on the files that data.table does not name."""
    has_others = set(tables_among(finder.files)) - set(params.table_names)
    candidates = list(candidates_in(finder, params)) if has_others else []
    others = [each for each in candidates if each.name not in params.table_names]
    labels = {entry.id: entry.label for entry in listing.entries}
    given = {entry.split for entry in listing.entries}
    own_splits = {None, *given, *map(split_in_path, params.table_names)}

    def lists_used(each: Candidate) -> bool:
        cells = each.table[each.path_column]
        return any(id in labels for cell in cells for id in each.find(cell))

    def titles(each: Candidate) -> list[str]:
        return [t for t in each.table.columns.drop_duplicates(keep=False) if t != each.path_column]

    def has_splits(each: Candidate) -> bool:
        if split_in_path(each.name) not in own_splits:
            return lists_used(each) or bool(readings_of(each, params))
        return (
            given == {None} and bool(split_columns(each.table, titles(each))) and lists_used(each)
        )

    def options(names: Collection[str]) -> list[Options]:
        every = table_choices(candidates, params.model_copy(update={"table": None}))
        tables = ({*DataParams(table=each["table"]).table_names} for each in every)
        return [c for c, t in zip(every, tables, strict=True) if t & {*names}][:CHOICES_SHOWN]

    splits = [each.name for each in others if params.split_column and has_splits(each)]
    if splits:
        yield facts.UnusedSplits(tables=splits, options=options(splits))
    grouping = [e.name for e in others if group_columns(e.table, titles(e)) and lists_used(e)]
    if grouping and not _has_groups(listing, params):
        yield facts.UnusedGroups(tables=grouping, options=options(grouping))

    if params.table:  # another batch of images may have a table of its own
        alike = (e for e in others if e.name not in splits and has_labels(e.table, params))
        if more := [each.name for each in alike if not lists_used(each)]:
            yield facts.UnreadLabels(files=more, options=[{"table": [*params.table_names, *more]}])
    elif params.layout == "auto":  # or else the user has said what the classes are
        names = [each.name for each in others if _differs(each, labels, params)]
        names += possible_label_files(finder, params, {each.name for each in others})
        if names:
            yield facts.UnreadLabels(files=names, options=options(names))


def possible_label_files(
    finder: FileFinder, params: DataParams, known: Collection[str] = ()
) -> list[str]:
    """The files of any format that lie beside an image, name images, or are named as labels are."""
    images = set(finder.images)
    names = {posixpath.basename(id) for id in images}
    stems = {posixpath.splitext(name)[0] for name in names}
    words = names | {stem for stem in stems if len(stem) > 3}  # shorter ones occur by chance
    found, searched = [], 0
    for id, path in finder.files.items():
        if id in images or id in known or is_note(id) or _NO_DATA.search(id):
            continue
        suffix = path.suffix.lower()
        is_sidecar = is_paperwork(path) and (path.stem in stems or path.stem in names)
        is_named = _OF_LABELS.search(path.stem) and suffix != ".txt"  # which may list the classes
        if is_sidecar or is_named or suffix in _BINARY_TABLES:
            found.append(id)
        elif (is_paperwork(path) or "/" not in id) and searched < FILES_SEARCHED:
            searched += 1
            found += [id] if len(words & _words_in(path)) > 1 else []
    return [id for id in found if not is_excluded(id, params.exclude)]


def _words_in(path: Path) -> set[str]:
    with suppress(OSError), path.open("rb") as file:
        text = file.read(BYTES_SEARCHED).replace(b"\0", b"").decode(errors="replace")
        fields = re.split(r"""["'<>/\\,;|\t\r\n]""", text)
        return {word.strip(": ") for field in fields for word in (field, *field.split())}
    return set()


def _differs(candidate: Candidate, labels: Mapping[str, str], params: DataParams) -> bool:
    """Whether the table has labels that divide the images otherwise than `labels` do."""
    ids = [candidate.find(cell) for cell in candidate.table[candidate.path_column]]
    for options in readings_of(candidate, params):
        rows, _ = labels_in_table(candidate.table, params.model_copy(update=options))
        found = zip(rows, ids, strict=True)
        pairs = {(row, labels[id[0]]) for row, id in found if len(id) == 1 and id[0] in labels}
        if not len(pairs) == len(dict(pairs)) == len({label for _, label in pairs}) > 1:
            return True
    return False


def _has_groups(listing: Listing, params: DataParams) -> bool:
    """Whether a parameter, a folder or a column of the label table already settles the groups."""
    is_set = params.group_column or params.group_by != "auto" or "group" in params.layout
    return bool(is_set) or any(column.names_subjects for column in listing.hints)
