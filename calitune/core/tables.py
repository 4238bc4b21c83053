"""Tables as spreadsheets save them: .xlsx, or CSV in any common form, with every cell as text.

A table is a DataFrame of text, indexed by the line on which each row starts. Cells have no outer
spaces, and `table.attrs["name"]` says where it came from, for messages.
"""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from charset_normalizer import from_bytes

from calitune.core.errors import CalituneError, abridge, reason
from calitune.core.files import DECIMALS, atomic

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # rows; titles and notes may come before the header
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
# Only characters of the row's ending get a cell quoted, and a lone carriage return must be.
_ROW_END = "\0\r\n"

Records = Iterable[tuple[int, list[str]]]  # each row's line and cells


def read_table(path: Path, required: Sequence[str]) -> pd.DataFrame:
    """Read the rows below the header, which is the row that names the `required` columns."""
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        header_line, header, records = _read_sheet(path, required)
    else:
        header_line, header, records = _read_csv(path, required)
    require(path, required, header)

    rows = {}
    for line, cells in records:
        if cells != header:  # files that were joined end to end repeat it
            rows[line] = (cells + [""] * len(header))[: len(header)]
    table = pd.DataFrame(list(rows.values()), index=list(rows), columns=header, dtype=object)

    # Spreadsheets pad every row out to the last column that was ever touched.
    while not table.columns[-1] and not table.iloc[:, -1].any():
        table = table.iloc[:, :-1]
    table.attrs.update(name=str(path), header_line=header_line)
    return table


def as_table(
    frame: pd.DataFrame, required: Sequence[str], name: str, first_line: int = 0
) -> pd.DataFrame:
    """A DataFrame of any types as a table, whose lines count its rows."""
    header = [_as_text(title) for title in frame.columns]
    require(name, required, header)
    rows = [[_as_text(cell) for cell in row] for row in frame.itertuples(index=False)]
    table = pd.DataFrame(rows, range(first_line, first_line + len(rows)), header, dtype=object)
    table.attrs["name"] = name
    return table


def optional_column(table: pd.DataFrame, name: str | None) -> list[str]:
    """A column's cells, or blanks if it is absent."""
    return column(table, name) if name and title_of(table, name) else [""] * len(table)


def title_of(table: pd.DataFrame, name: str) -> str | None:
    """The title of the column that matches `name` case-insensitively, or None."""
    found = [title for title in table.columns if _key(title) == _key(name)]
    if len(found) > 1:
        raise CalituneError(
            f"{table.attrs['name']} has {len(found)} columns named {name!r}. Keep one."
        )
    return found[0] if found else None


def column(table: pd.DataFrame, name: str) -> list[str]:
    require(table.attrs["name"], [name], list(table.columns))
    return table[title_of(table, name)].tolist()


def require(name: object, required: Sequence[str], header: Sequence[str]) -> None:
    if absent := [title for title in required if _key(title) not in map(_key, header)]:
        shown = abridge((repr(title[:40]) for title in header if title), 30) or "none"
        raise CalituneError(
            f"{name} has no column {' or '.join(map(repr, absent))}. Its columns are {shown}."
        )


def write_table(path: Path, parts: Iterable[pd.DataFrame]) -> None:
    """One CSV file of all `parts`, as they come. The first gives the header."""
    with (
        atomic(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        for number, part in enumerate(parts):
            header = [spreadsheet_text(str(title)) for title in part.columns]
            text = part.map(_as_cell).to_csv(
                header=header if number == 0 else False,
                index=False,
                float_format=f"%.{DECIMALS}f",
                lineterminator=_ROW_END,
            )
            file.write(text.replace(_ROW_END, "\n"))


def spreadsheet_text(cell: str) -> str:
    """`cell`, behind an apostrophe if a spreadsheet would otherwise run it as a formula."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula and cell not in ("+", "-") else cell


def from_spreadsheet(cell: str) -> str:
    """The reverse of `spreadsheet_text`."""
    return cell[1:] if spreadsheet_text(cell[1:]) == cell else cell


def _key(name: str) -> str:
    return name.strip().casefold()


def _as_cell(value: object) -> object:
    if pd.api.types.is_bool(value):
        return "true" if value else "false"
    return spreadsheet_text(value) if isinstance(value, str) else value


def _as_text(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value  # an array or a tensor
    if pd.api.types.is_list_like(value) and not isinstance(value, dict):  # multi-label
        items = sorted(value, key=str) if isinstance(value, AbstractSet) else value
        return json.dumps([_as_text(item) for item in items], ensure_ascii=False)
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if pd.api.types.is_float(value) and float(value).is_integer():
        return str(int(value))  # one empty cell turns a column's 1 into 1.0
    return str(value).strip()


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise CalituneError(f"cannot read {path}: {error.strerror}.") from None
    # A few labels are too little text to guess a code page from (niño comes out as Chinese).
    # With no sample to judge by, the first of these encodings that fits the whole file wins.
    encodings = ["utf_8", "utf_16", "cp1252"]
    match = from_bytes(content, cp_isolation=encodings, steps=1, chunk_size=1, threshold=1).best()
    if match is None or "\0" in str(match):
        raise CalituneError(f"{path} is not a text table. Save it as CSV in UTF-8, or as .xlsx.")
    return str(match)


def _read_sheet(path: Path, required: Sequence[str]) -> tuple[int, list[str], Records]:
    """The header and rows of the one sheet that has the `required` columns."""
    try:
        sheets = pd.read_excel(
            path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
        )
    except Exception as error:  # a damaged workbook raises all kinds
        raise CalituneError(f"cannot read {path} as a workbook: {reason(error)}.") from None
    candidates = {}
    for name, sheet in sheets.items():
        rows = [[_as_text(cell) for cell in row] for row in sheet.itertuples(index=False)]
        if records := [(line, cells) for line, cells in enumerate(rows, 1) if any(cells)]:
            scores = [_score(cells, line, required) for line, cells in records[:HEADER_WITHIN]]
            candidates[name] = (max(scores), records[scores.index(max(scores)) :])
    if not candidates:
        raise CalituneError(f"{path} holds no table.")
    complete = [name for name, (score, _) in candidates.items() if score[0] == len(set(required))]
    if required and len(complete) > 1:
        raise CalituneError(
            f"{path} has these columns on the sheets {abridge(map(repr, complete))}. Put all rows "
            "on one sheet, or save the right one as CSV."
        )
    # Between sheets, the header's line and width do not count: the first sheet wins a tie.
    _, [(line, header), *records] = max(candidates.values(), key=lambda found: found[0][:2])
    return line, header, records


def _read_csv(path: Path, required: Sequence[str]) -> tuple[int, list[str], Records]:
    text = _read_text(path)
    candidates = []
    for separator in SEPARATORS:
        reader = csv.reader(_lines(text), delimiter=separator, skipinitialspace=True)
        try:
            for row in islice(reader, HEADER_WITHIN):
                if any(cells := [cell.strip() for cell in row]):
                    line = reader.line_num
                    candidates.append((_score(cells, line, required), separator, line, cells))
        except csv.Error:
            continue  # under a wrong separator, a wide row is one cell past csv's limit
    if not candidates:
        raise CalituneError(f"{path} holds no table.")
    _, separator, header_line, header = max(candidates, key=lambda candidate: candidate[0])
    return header_line, header, _records(path, text, separator, header_line, len(header))


def _score(cells: list[str], line: int, required: Sequence[str]) -> tuple[int, ...]:
    """How much a row looks like the header. The required columns that it names count first."""
    named = len(set(map(_key, required)).intersection(map(_key, cells)))
    filled = sum(map(bool, cells))
    return named, filled > 1, -line, filled


def _records(path: Path, text: str, separator: str, after: int, width: int) -> Records:
    """The first line and the cells of each row below line `after` that is not empty.

    pandas' own reader does not say on which line a row starts, and forgives a stray quote.
    """
    body = islice(_lines(text), after, None)
    # Strict, because a quote that is never closed would silently swallow the rows after it.
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    line = after + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[width:]):
                raise CalituneError(
                    f"{path}, line {line}: {len(cells)} cells under a header of {width}. "
                    f"Put quotes around a cell that holds {separator!r}."
                )
            if any(cells):
                yield line, cells
            line = after + reader.line_num + 1
    except csv.Error as error:
        raise CalituneError(f"{path}, line {line}: check the quotes there ({error}).") from None


def _lines(text: str) -> Iterator[str]:
    return io.StringIO(text, newline="")
