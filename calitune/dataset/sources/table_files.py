"""A label table's file: a table with or without a header, JSON Lines, or a list in JSON."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from calitune.core.errors import CalituneError, reason
from calitune.core.files import read_json
from calitune.core.tables import as_table, read_table, refuse_stand_in, title_of
from calitune.dataset.sources.columns import ROWS_TRIED, holds_splits
from calitune.dataset.sources.label_cells import TASK_COLUMN
from calitune.dataset.walk import JSON_LINES

Find = Callable[[str], list[str]]  # from a cell to the files that it may mean
MAKE_A_TABLE = (
    "Make a CSV file with a row for each image and the columns path and label, put it in the "
    "source, and name it in data.table."
)

# A name may hold spaces, and so may a label, so the line is cut after the file's extension.
_SPACED = re.compile(r"(.*?\.[a-z]\w{1,4}|\S+)(?:\s+(.*))?", re.IGNORECASE | re.DOTALL)


def read_label_table(path: Path, required: Sequence[str], find: Find) -> pd.DataFrame:
    if path.suffix.lower() in (".xml", ".yaml", ".yml"):
        raise CalituneError(f"calitune reads no labels from a file such as {path}. {MAKE_A_TABLE}")
    if path.suffix.lower() in (".json", *JSON_LINES):
        return as_table(_read_records(path), required, str(path), first_line=1)
    try:
        table = read_table(path, required)
    except CalituneError:
        repaired = _with_header(read_table(path, []), find)
        if repaired is None or not all(title_of(repaired, name) for name in required):
            raise
        return repaired
    repaired = None if len(required) > 1 else _with_header(table, find)
    return table if repaired is None else repaired


def _with_header(table: pd.DataFrame, find: Find) -> pd.DataFrame | None:
    """Repair a table that has no header, or only spaces between two columns. Else None."""
    rows = [list(table.columns), *table.head(ROWS_TRIED).to_numpy().tolist()]
    is_spaced = table.shape[1] == 1 and not any(find(cell) for [cell] in rows)
    columns = list(zip(*(map(_cut_at_spaces, rows) if is_spaced else rows), strict=True))
    files = [sum(bool(find(cell)) for cell in set(cells)) for cells in columns]
    paths = files.index(max(files))
    first, last = columns[paths][0], columns[paths][-1]
    lacks_header = bool(find(first) or (find(last) and _look_alike(first, last)))
    if not is_spaced and not lacks_header:
        return None

    rows = [list(table.columns), *table.to_numpy().tolist()]
    rows = list(map(_cut_at_spaces, rows)) if is_spaced else rows
    if lacks_header:
        lines = [table.attrs["header_line"], *table.index]
        titles = _titles(table.attrs["name"], list(zip(*rows, strict=True)), paths)
        repaired = pd.DataFrame(rows, lines, titles, dtype=object)
    else:
        repaired = pd.DataFrame(rows[1:], table.index, rows[0], dtype=object)
    repaired.attrs = table.attrs
    return repaired


def _cut_at_spaces(row: list[str]) -> list[str]:
    match = _SPACED.fullmatch(row[0])
    return list(match.groups("")) if match else ["", ""]


def _look_alike(first: str, last: str) -> bool:
    """Whether the first row names a file as the last does, although that file is missing."""
    return "." in first and Path(first).suffix == Path(last).suffix


def _titles(name: str, columns: Sequence[Sequence[str]], paths: int) -> list[str]:
    """Infer the header that a table lacks. `paths` is the index of the column that names files."""
    titles = ["split" if holds_splits(cells) else "label" for cells in columns]
    titles[paths] = "path"
    titles = [title if any(cells) else "" for title, cells in zip(titles, columns, strict=True)]
    if titles.count("label") > 1:
        raise CalituneError(
            f"{name} has no header, and several of its columns may hold the label. Put a row above "
            f"it that names all {len(titles)}: path for column {paths + 1}, and label for another."
        )
    return titles


def _read_records(path: Path) -> pd.DataFrame:
    refuse_stand_in(path)
    if path.suffix.lower() == ".json":
        try:
            rows = [row for task in read_json(path) for row in _annotations(task)]
        except (AttributeError, KeyError, TypeError):
            raise CalituneError(
                f"{path} is no list with an object for each image, such as Label Studio exports. "
                + MAKE_A_TABLE
            ) from None
        return pd.DataFrame(rows, dtype=object)
    try:
        frame = pd.read_json(path, lines=True, dtype=False, encoding="utf-8-sig")
    except (ValueError, TypeError, AttributeError) as error:
        raise CalituneError(f"{path} is not one JSON object per line: {reason(error)}.") from None
    # SageMaker has the class inside an object, which gives the column `job-metadata.class-name`.
    nested = pd.json_normalize(frame.to_dict("records"))
    return frame.join(nested.drop(columns=frame.columns, errors="ignore"))


def _annotations(task: Any) -> Iterator[dict[str, object]]:
    """A row for each person's answer, so that their disagreements come to light."""
    if "data" not in task or "annotations" not in task:  # the form JSON-MIN, or any other list
        yield {name: _choices(value) for name, value in task.items()}
        return
    finished = (each["result"] for each in task["annotations"] if not each.get("was_cancelled"))
    answers = (
        {r["from_name"]: _choices(r["value"]) for r in results if "choices" in r.get("value", {})}
        for results in finished
    )
    for answer in list(filter(None, answers)) or [{}]:
        yield task["data"] | answer | {TASK_COLUMN: ""}


def _choices(value: Any) -> object:
    if isinstance(value, dict) and "choices" in value:
        return value["choices"][0] if len(value["choices"]) == 1 else value["choices"] or ""
    return value
