"""Labels as a table's cells hold them: one or several in a cell, or a column of 0 and 1 each."""

import json
import re
from ast import literal_eval
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from calitune.core.errors import CalituneError, abridge
from calitune.core.tables import column, title_of
from calitune.core.task import JOINER, UNKNOWN
from calitune.dataset.entries import Labels, labels_in_flags, one_label
from calitune.dataset.params import DataParams

_FLAG_WORDS = {
    **dict.fromkeys(["true", "yes"], 1),
    **dict.fromkeys(["false", "no"], 0),
    **dict.fromkeys(["", "na", "nan", "n/a", "#n/a", "?"], UNKNOWN),
}
_LIST = re.compile(r"\[(.*)\]")  # as Python and JSON write
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_NUMBER = re.compile(r"-?\d+\.?\d*(e[+-]?\d+)?|nan|true|false|", re.IGNORECASE)
# Not `[0, 10]` or `[other]`, which may be the names of classes.
_PLAINLY_LIST = re.compile(r"""\[(\s*["'].*["']\s*|\d*)\]""")
_SKIPPED = ("", "skip", "skipped")  # in a labelling tool's export
TASK_COLUMN = "annotation_id"  # which marks Label Studio's exports


def labels_in_table(
    table: pd.DataFrame, params: DataParams
) -> tuple[list[Labels], list[str] | None]:
    """Each row's labels, and all labels' names if the table has a 0 or 1 for each."""
    if params.label_columns:
        named = list(dict.fromkeys(params.label_columns))
        flags = flags_in_columns(table, named)
        names = [str(title_of(table, name)) for name in named]
    elif vectors := _vectors(column(table, params.label_column), params.label_separator):
        spread = pd.DataFrame(vectors, table.index).add_prefix(f"{params.label_column}, place ")
        spread.attrs = table.attrs
        flags = flags_in_columns(spread, list(spread.columns))
        names = [str(place) for place in range(flags.shape[1])]
    else:
        return _labels_in_column(table, params), None
    return labels_in_flags(flags, names, params), names


def _vectors(cells: Sequence[str], separator: str | None) -> list[list[str]] | None:
    """The cells' items, if each is a vector such as `[0, 1, 0]`, and no list of class numbers."""

    def items(cell: str) -> list[str]:
        if listed := _LIST.fullmatch(cell):
            return [item.strip("\"'") for item in listed[1].replace(",", " ").split()]
        return [item.strip() for item in cell.split(separator)]

    vectors = {cell: items(cell) for cell in set(cells) - {""}}
    lengths = set(map(len, vectors.values()))
    values = {item for vector in vectors.values() for item in vector}
    if len(lengths) != 1 or lengths == {1} or not all(map(_NUMBER.fullmatch, values)):
        return None
    if any(flag(item) is None and float(item).is_integer() for item in values):
        return None
    unknown = [""] * lengths.pop()
    return [vectors.get(cell, unknown) for cell in cells]


def _labels_in_column(table: pd.DataFrame, params: DataParams) -> list[Labels]:
    answers = _answers(table, params.label_column)
    rows = _labels_in_cells(table, [answer or "" for answer in answers], params)
    no_answer = Labels((), is_answered=False)
    return [no_answer if answer is None else row for answer, row in zip(answers, rows, strict=True)]


def _answers(table: pd.DataFrame, title: str) -> list[str | None]:
    """The column's cells, without the JSON that labelling tools put around an answer.

    None is a task with no answer. A table's own empty cell stays, and says that no label applies.
    """
    cells = column(table, title)
    objects = {cell: found for cell in set(cells) if (found := _as_object(cell)) is not None}
    if not objects and not title_of(table, TASK_COLUMN):
        has_empty_lists = "[]" in cells  # then a blank is something else
        return [None if has_empty_lists and not cell else cell for cell in cells]

    answers = {cell: None if cell.lower() in _SKIPPED else cell for cell in set(cells)}
    questions: set[str] = set()
    for cell in filter(objects.__contains__, dict.fromkeys(cells)):
        answer: object = objects[cell]
        while isinstance(answer, dict):
            is_yes_or_no = answer is objects[cell] and len(answer) == 1  # {"damaged": false}
            if not is_yes_or_no and all(isinstance(tick, bool) for tick in answer.values()):
                answer = [name for name, ticked in answer.items() if ticked]  # VIA's boxes
                break
            questions.update(answer if answer is objects[cell] else [])
            answer = next(iter(answer.values())) if len(answer) == 1 else [answer]
        items = [
            x for x in (answer if isinstance(answer, list) else [answer]) if x not in ("", None)
        ]
        if len(questions) > 1 or any(isinstance(item, dict | list) for item in items):
            raise CalituneError(
                f"{table.attrs['name']}, line {table.index[cells.index(cell)]}: {title!r} holds "
                f"more than the answer to one question ({abridge(map(repr, sorted(questions)))}). "
                "Make a column with only each image's class, and name it in data.label_column."
            )
        answers[cell] = json.dumps(list(map(str, items)), ensure_ascii=False) if items else None
    return [answers[cell] for cell in cells]


def _as_object(cell: str) -> dict[str, object] | None:
    for parse in (json.loads, literal_eval) if cell.startswith("{") else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            if isinstance(found := parse(cell), dict):
                return {str(key): value for key, value in found.items()}
    return None


def _labels_in_cells(table: pd.DataFrame, cells: list[str], params: DataParams) -> list[Labels]:
    if params.label_separator or params.task == "multi" or _are_lists(cells):
        return [Labels(split_cell(cell, params.label_separator or JOINER)) for cell in cells]
    if params.task == "auto" and (found := separator_in(cells)):
        separator, cell = found
        raise CalituneError(
            f"{table.attrs['name']} looks multi-label: line {table.index[cells.index(cell)]} has "
            f"{cell!r}. If that is several labels, set data.label_separator to {separator!r}. If "
            "it is one class, set data.task to single."
        )
    return list(map(one_label, cells))


def _are_lists(cells: Sequence[str]) -> bool:
    """Whether cells hold lists, perhaps among bare labels, as Label Studio writes one choice."""
    lists = set(filter(_PLAINLY_LIST.fullmatch, set(cells)))
    return bool(lists) and not separator_in([cell for cell in cells if cell not in lists])


def split_cell(cell: str, separator: str) -> tuple[str, ...]:
    if listed := _LIST.fullmatch(cell):
        parts = [_unquoted(text) for text in _QUOTED.findall(listed[1])] or listed[1].split(",")
    else:
        parts = cell.split(separator)
    return tuple(sorted({part.strip() for part in parts} - {""}))


def separator_in(cells: Sequence[str]) -> tuple[str, str] | None:
    """The separator that multi-label cells seem to use, and the first cell that shows it."""
    distinct = dict.fromkeys(cell for cell in cells if not cell.startswith("{"))
    if _vectors(cells, None):
        return None
    for separator in (JOINER, ";", ",", "+", " "):
        parts = {cell: split_cell(cell, separator) for cell in distinct}
        several = [cell for cell in distinct if len(parts[cell]) > 1]
        # Any separator but | is common inside a class's name, so the parts must look like labels:
        # they also occur alone, or a few of them occur in many combinations.
        alone = [cell for cell in several if all(part in distinct for part in parts[cell])]
        are_few = len(set().union(*parts.values())) < len(distinct) / 2
        are_mixed = are_few and {len(found) for found in parts.values()} >= {1, 2, 3}
        if several and (separator == JOINER or len(alone) >= len(several) / 2 or are_mixed):
            return separator, (alone or several)[0]
    return None


def flags_in_columns(table: pd.DataFrame, names: Sequence[str]) -> np.ndarray:
    """(N, K) of 1, 0 and UNKNOWN."""
    flags = np.empty((len(table), len(names)), np.int8)
    for place, name in enumerate(names):
        cells = column(table, name)
        values = {cell: flag(cell) for cell in dict.fromkeys(cells)}
        if odd := [cell for cell, value in values.items() if value is None]:
            raise CalituneError(
                f"{table.attrs['name']}, line {table.index[cells.index(odd[0])]}: {name!r} holds "
                f"{odd[0]!r}. A label's column holds 1 or 0, and -1 or nothing where it is unknown."
            )
        flags[:, place] = np.array([values[cell] for cell in cells])
    return flags


def holds_flags(cells: Iterable[str]) -> bool:
    values = {flag(cell) for cell in set(cells)}
    return None not in values and not values <= {UNKNOWN}


def flag(cell: str) -> int | None:
    if cell.lower() in _FLAG_WORDS:
        return _FLAG_WORDS[cell.lower()]
    try:
        number = float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        return None
    return int(number) if number in (1, 0, UNKNOWN) else None


def _unquoted(text: str) -> str:
    try:
        return str(literal_eval(text))
    except (SyntaxError, ValueError):  # a backslash that escapes nothing
        return text[1:-1]
