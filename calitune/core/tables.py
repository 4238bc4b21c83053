"""Tables as spreadsheets save them: any common separator or encoding, with every cell as text."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from charset_normalizer import from_bytes

from calitune.core.errors import CalituneError

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # rows; titles and notes may come before the header
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


@dataclass(frozen=True)
class Table:
    """Cells have no outer spaces, and every row is as wide as the header."""

    path: Path
    header: list[str]
    rows: list[list[str]]
    lines: list[int]  # where each row starts in the file, from 1

    def index(self, name: str) -> int | None:
        found = [i for i, title in enumerate(self.header) if _key(title) == _key(name)]
        if len(found) > 1:
            raise CalituneError(f"{self.path} has {len(found)} columns named {name!r}. Keep one.")
        return found[0] if found else None

    def column(self, name: str) -> list[str]:
        index = self.index(name)
        if index is None:
            raise _missing(self.path, [name], self.header)
        return [row[index] for row in self.rows]


def read_table(path: Path, required: Sequence[str]) -> Table:
    """Read the rows below the header, which is the row that names the `required` columns."""
    text = _read_text(path)
    separator, header_line, header = _find_header(path, text, required)
    if absent := [name for name in required if _key(name) not in map(_key, header)]:
        raise _missing(path, absent, header)

    rows, lines = [], []
    for line, cells in _records(path, text, separator, after=header_line):
        if any(cells[len(header) :]):
            raise CalituneError(
                f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}. "
                f"Put quotes around a cell that holds {separator!r}."
            )
        if cells != header:  # files that were joined end to end repeat it
            rows.append((cells + [""] * len(header))[: len(header)])
            lines.append(line)

    # Spreadsheets pad every row out to the last column that was ever touched.
    while not header[-1] and not any(row[-1] for row in rows):
        for row in (header, *rows):
            row.pop()
    return Table(path, header, rows, lines)


def spreadsheet_text(cell: str) -> str:
    """`cell`, behind an apostrophe if a spreadsheet would otherwise run it as a formula."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula and cell not in ("+", "-") else cell


def _key(name: str) -> str:
    return name.strip().casefold()


def _missing(path: Path, names: Sequence[str], header: Sequence[str]) -> CalituneError:
    shown = [repr(title[:40]) for title in header if title]
    more = f" and {len(shown) - 30} more" if len(shown) > 30 else ""
    return CalituneError(
        f"{path} has no column {' or '.join(map(repr, names))}. "
        f"Its columns are {', '.join(shown[:30])}{more}."
    )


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
        raise CalituneError(f"{path} is not a text table. Save it as CSV in UTF-8.")
    return str(match)


def _find_header(path: Path, text: str, required: Sequence[str]) -> tuple[str, int, list[str]]:
    """The separator, last line and cells of the row that looks most like the header."""
    wanted = set(map(_key, required))
    candidates = []
    for separator in SEPARATORS:
        reader = csv.reader(_lines(text), delimiter=separator, skipinitialspace=True)
        try:
            for row in islice(reader, HEADER_WITHIN):
                cells = [cell.strip() for cell in row]
                if filled := sum(map(bool, cells)):
                    named = len(wanted.intersection(map(_key, cells)))
                    likeness = (named, filled > 1, -reader.line_num, filled)
                    candidates.append((likeness, (separator, reader.line_num, cells)))
        except csv.Error:
            continue  # under a wrong separator, a wide row is one cell past csv's limit
    if not candidates:
        raise CalituneError(f"{path} holds no table.")
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _records(path: Path, text: str, separator: str, after: int) -> Iterator[tuple[int, list[str]]]:
    """The first line and the cells of each row below line `after` that is not empty."""
    body = islice(_lines(text), after, None)
    # Strict, because a quote that is never closed would silently swallow the rows after it.
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    line = after + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield line, cells
            line = after + reader.line_num + 1
    except csv.Error as error:
        raise CalituneError(f"{path}, line {line}: check the quotes there ({error}).") from None


def _lines(text: str) -> Iterator[str]:
    return io.StringIO(text, newline="")
