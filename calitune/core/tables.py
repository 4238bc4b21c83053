"""Tables as people save them: .xlsx, Parquet or CSV in any common form, with every cell as text.

A table is a DataFrame of text, indexed by the line on which each row starts. Cells have no outer
spaces, and `table.attrs["name"]` says where it came from, for messages. `table.attrs["is_guessed"]`
is true for a file that is not Unicode, whose letters may have been misread.
"""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from charset_normalizer import from_bytes

from calitune.core.errors import CalituneError, abridge, missing_extra, reason, stand_in
from calitune.core.files import DECIMALS, atomic

PARQUET = ".parquet"
SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # rows; titles and notes may come before the header
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
# Western languages mix their other letters with a to z. Words in other scripts never do.
_OTHER_SCRIPT = re.compile(r"(?<![A-Za-z])[^\0-\x7f\xa0]{2}(?![A-Za-z])")
# Only characters of the row's ending get a cell quoted, and a lone carriage return must be.
_ROW_END = "\0\r\n"

Records = Iterable[tuple[int, list[str]]]  # each row's line and cells


class MissingColumns(CalituneError):
    pass


def read_table(path: Path, required: Sequence[str]) -> pd.DataFrame:
    """Read the rows below the header, which is the row that names the `required` columns."""
    if path.suffix.lower() == PARQUET:
        return as_table(read_parquet(path), required, str(path), first_line=1)
    is_guessed = False
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        header_line, header, records = _read_sheet(path, required)
    else:
        text, is_guessed = _read_text(path)
        header_line, header, records = _read_csv(path, text, required)
    require(path, required, header)

    rows = {}
    for line, cells in records:
        if cells != header:  # files that were joined end to end repeat it
            rows[line] = (cells + [""] * len(header))[: len(header)]
    table = pd.DataFrame(list(rows.values()), index=list(rows), columns=header, dtype=object)

    # Spreadsheets pad every row out to the last column that was ever touched.
    while not table.columns[-1] and not table.iloc[:, -1].any():
        table = table.iloc[:, :-1]
    table.attrs.update(name=str(path), header_line=header_line, is_guessed=is_guessed)
    return table


def read_parquet(path: Path) -> pd.DataFrame:
    with reading_parquet(path):
        frame = pd.read_parquet(path, engine="pyarrow")
    return frame.reset_index(drop=not any(frame.index.names))  # a named index is a column


@contextmanager
def reading_parquet(path: Path) -> Iterator[None]:
    """Inside the block PyArrow can be imported, and its errors name the file."""
    if not find_spec("pyarrow"):
        raise missing_extra(str(path), "parquet", "pyarrow")
    refuse_stand_in(path)
    try:
        yield
    except Exception as error:  # a damaged file raises all kinds
        raise CalituneError(f"cannot read {path} as Parquet: {reason(error)}.") from None


def refuse_stand_in(path: Path) -> None:
    """Refuse a file that cannot be opened, or that only stands in for a table."""
    try:
        with path.open("rb") as file:
            what = stand_in(file.read(100))
    except OSError as error:
        raise CalituneError(f"cannot read {path}: {error.strerror}.") from None
    if what:
        raise CalituneError(f"{path} is {what}.")


def as_table(
    frame: pd.DataFrame, required: Sequence[str], name: str, first_line: int = 0
) -> pd.DataFrame:
    """A DataFrame of any types as a table, whose lines count its rows."""
    header = [_as_text(title) for title in frame.columns]
    require(name, required, header)
    rows = [[_as_text(cell) for cell in row] for row in frame.itertuples(index=False, name=None)]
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
        raise MissingColumns(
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
            cells = {place: _as_cells(values) for place, (_, values) in enumerate(part.items())}
            text = pd.DataFrame(cells).to_csv(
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


def _as_cells(values: pd.Series) -> pd.Series:
    """Text stays in Python's strings, since PyArrow's cannot hold a file name's stray bytes."""
    cells = [_as_cell(value) for value in values]
    return pd.Series(cells, dtype=object if any(isinstance(c, str) for c in cells) else None)


def _as_cell(value: object) -> object:
    if pd.api.types.is_bool(value):
        return "true" if value else "false"
    return spreadsheet_text(value) if isinstance(value, str) else value


def _as_text(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value  # an array or a tensor
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False, default=_as_plain, skipkeys=True)
    if pd.api.types.is_list_like(value):  # multi-label
        items = sorted(value, key=str) if isinstance(value, AbstractSet) else value
        return json.dumps([_as_text(item) for item in items], ensure_ascii=False)
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if pd.api.types.is_float(value) and float(value).is_integer():
        return str(int(value))  # one empty cell turns a column's 1 into 1.0
    return str(value).strip()


def _as_plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _read_text(path: Path) -> tuple[str, bool]:
    """The file's text, and whether it was taken for Windows-1252 because it is not Unicode."""
    refuse_stand_in(path)
    # A few labels are too little text for the library's statistics, which refuse ação and take 狗
    # for ¹·. With no sample to judge by, the first of these encodings that fits the file wins.
    match = from_bytes(
        path.read_bytes(),
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        steps=1,
        chunk_size=1,
        threshold=1,
        preemptive_behaviour=False,  # a cell may hold the words charset=windows-1252
    ).best()
    text, is_guessed = str(match), match is not None and match.encoding == "cp1252"
    if match is None or "\0" in text or (is_guessed and _OTHER_SCRIPT.search(text)):
        raise CalituneError(
            f"{path} is not a text table in UTF-8, UTF-16 or Windows-1252. Open it in a "
            "spreadsheet, and save as CSV UTF-8 or as .xlsx."
        )
    return text, is_guessed


def _read_sheet(path: Path, required: Sequence[str]) -> tuple[int, list[str], Records]:
    """The header and rows of the one sheet that has the `required` columns."""
    refuse_stand_in(path)
    try:
        sheets = pd.read_excel(
            path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
        )
    except Exception as error:  # a damaged workbook raises all kinds
        raise CalituneError(f"cannot read {path} as a workbook: {reason(error)}.") from None
    candidates = {}
    for name, sheet in sheets.items():
        rows = [
            [_as_text(cell) for cell in row] for row in sheet.itertuples(index=False, name=None)
        ]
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


def _read_csv(path: Path, text: str, required: Sequence[str]) -> tuple[int, list[str], Records]:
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
