"""A look at a source before anything is decoded: which parameters would fit it."""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path

import pandas as pd

from calitune.core.errors import CalituneError
from calitune.core.tables import column, title_of
from calitune.dataset.entries import split_named
from calitune.dataset.params import DataParams
from calitune.dataset.sources.folders import list_folders
from calitune.dataset.sources.label_cells import flags_in_columns, holds_flags, separator_in
from calitune.dataset.sources.label_studio import read_label_table
from calitune.dataset.sources.path_matching import FileFinder
from calitune.dataset.sources.tables import required_columns, roboflow_tables
from calitune.dataset.walk import files_by_id, is_excluded, tables_among

ROWS_TRIED, TABLES_TRIED = 50, 5
_LABEL = re.compile(
    r"label|class|categor|diagnos|dx$|choice|target|finding|tags?$|grade|level", re.I
)
_GROUP = re.compile(r"patient|lesion|subject|scene|case|study|group", re.I)


def suggest_options(source: Path, params: DataParams) -> list[str]:
    """Lines for a person; none where the source and the parameters fit each other."""
    if not source.is_dir():
        return []
    files = files_by_id(source)
    if params.table:
        return table_options(source, files, [params.table], params)
    if roboflow_tables(files, params):
        return []
    kept = {id: path for id, path in files.items() if not is_excluded(id, params.exclude)}
    try:
        listing = list_folders(source, kept, params.layout)
    except CalituneError as error:
        return table_options(source, files, tables_among(files), params) or [str(error)]
    lines = [finding.message for finding in listing.findings]
    labels = {entry.label for entry in listing.entries}
    if all(re.search("image|img|photo|part", label, re.I) for label in labels) or len(labels) < 2:
        lines += table_options(source, files, tables_among(files), params)
    return lines


def table_options(
    source: Path, files: Mapping[str, Path], names: list[str], params: DataParams
) -> list[str]:
    """The `-S` options for the first of these tables that lists the images, if it needs any."""
    for name in names[:TABLES_TRIED]:
        find = FileFinder(files, source, name).find
        try:
            table = read_label_table(source / name, [])
            options = _fitting_columns(table, find, params)
        except (CalituneError, OSError):
            continue  # `prepare` says what is wrong with it
        if options is None:
            continue
        if find(str(options.get("path_column", ""))):
            return [f"{name} starts with an image's row. Put a header above it: path,label"]
        if name != params.table:
            options = {"table": name} | options
        if options:
            flags = (f"-S {shlex.quote(f'data.{key}={_typed(options[key])}')}" for key in options)
            advice = "Set them in params.yaml, or give them to `dvc exp run`"
            return [f"These options seem to fit {name}. {advice}:", "  " + " ".join(flags)]
    return []


def _fitting_columns(
    table: pd.DataFrame, find: Callable[[str], list[str]], params: DataParams
) -> dict[str, str | list[str]] | None:
    """What to change in `params`. None for a table that lists no images."""
    if all(title_of(table, name) for name in required_columns(params)):
        return (
            {}
            if params.label_columns
            else {**_separator_option(table, params.label_column, params)}
        )
    cells = {title: table[title].tolist() for title in table if title and title_of(table, title)}
    found = {
        title: sum(bool(find(cell)) for cell in set(cells[title][:ROWS_TRIED])) for title in cells
    }
    # Numbers such as a tool's row ids match 1.png by chance, so whole names win a tie.
    path = max(found, key=lambda title: (found[title], len("".join(cells[title]))), default="")
    path = title_of(table, params.path_column) or (path if found.get(path) else "")
    if not path:
        return None
    options: dict[str, str | list[str]] = {}
    if not title_of(table, params.path_column):
        options["path_column"] = path
    del cells[path]

    splits = [t for t in cells if any(cells[t]) and all(map(split_named, set(cells[t]) - {""}))]
    repeating = [t for t in cells if 1 < len(set(cells[t])) < len(table) and t not in splits]
    groups = [title for title in repeating if _GROUP.search(title) and "id" in title.lower()]
    if not params.label_columns and not title_of(table, params.label_column):
        options |= _label_option(table, [title for title in repeating if title not in groups])
    if not params.label_columns and "label_columns" not in options:
        options |= _separator_option(
            table, options.get("label_column", params.label_column), params
        )
    if splits and params.split_column and not title_of(table, params.split_column):
        options["split_column"] = splits[0]
    if groups and not params.group_column:
        options["group_column"] = groups[0]
    return options


def _label_option(table: pd.DataFrame, candidates: list[str]) -> dict[str, str | list[str]]:
    titles = [title for title in table if title and title_of(table, title)]
    flags = [title for title in titles if holds_flags(table[title].tolist())]
    named = [title for title in candidates if _LABEL.search(title) and title not in flags]
    is_one_hot = ((flags_in_columns(table, flags) == 1).sum(axis=1) == 1).all()
    if len(flags) > 1 and (not named or is_one_hot):
        return {"label_columns": flags}
    named = named or list(filter(_LABEL.search, candidates))
    by_classes = sorted(candidates, key=lambda title: table[title].nunique())
    return {"label_column": (named or by_classes)[0]} if candidates else {}


def _separator_option(table: pd.DataFrame, name: object, params: DataParams) -> dict[str, str]:
    if params.label_separator or params.task != "auto" or not title_of(table, str(name)):
        return {}
    found = separator_in(column(table, str(name)))
    return {"label_separator": found[0]} if found else {}


def _typed(value: str | list[str]) -> str:
    """As both YAML and DVC's own `-S` read it."""
    if isinstance(value, list):
        return f"[{','.join(map(_typed, value))}]"
    is_word = re.fullmatch(r"(?!(null|true|false)$)[a-z_][\w./-]*", value, re.I | re.ASCII)
    if "\\" in value and "'" not in value:  # between double quotes, only YAML unescapes it
        return f"'{value}'"
    return value if is_word else json.dumps(value, ensure_ascii=False)
