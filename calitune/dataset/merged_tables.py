"""A CSV file as a merge in git leaves it: with several headers, or with conflict markers."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from calitune.core.errors import CalituneError
from calitune.core.tables import SEPARATORS

_MARKER = re.compile(r"([<|>])\1{6}( .*)?|={7}")


def read_merged(
    path: Path, required: Sequence[str], is_id: Callable[[str], object]
) -> pd.DataFrame | None:
    """The rows of both sides as one table, or None if the file is an ordinary one.

    Each side may have its own columns and separator. A line above the first header is a row if
    its cell in the first `required` column `is_id`, and otherwise a note.
    """
    try:
        text = path.read_bytes().decode()
    except (OSError, UnicodeDecodeError):
        return None
    written = [line.removeprefix("\ufeff") for line in re.split(r"\r\n|\r|\n", text)]
    lines = list(_without_markers(written))
    headers = {n: found for n, line in enumerate(lines) if (found := _header(line, required))}
    if not headers or (list(headers) == [0] and lines == written):
        return None

    first = min(headers)
    titles = {
        k: title for _, each in headers.values() for k, title in _by_column(each, each).items()
    }
    widest = max((each for _, each in headers.values()), key=len)
    rows = {}
    for start, end in zip([-1, *headers], [*headers, len(lines)], strict=True):
        separator, header = headers[max(start, first)]
        body = (f"{line}\n" for line in lines[start + 1 : end])
        reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=start >= 0)
        number = start + 2
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                own = widest if any(cells[len(header) :]) else header
                named = _by_column(own, cells)
                if any(cells) and (start >= 0 or is_id(named.get((required[0], 0), ""))):
                    if any(cells[len(own) :]):
                        raise csv.Error(f"{len(cells)} cells under a header of {len(own)}")
                    rows[number] = [named.get(title, "") for title in titles]
                number = start + 2 + reader.line_num
        except csv.Error as error:
            raise CalituneError(f"{path}, line {number}: check the quotes ({error}).") from None
    table = pd.DataFrame(list(rows.values()), list(rows), list(titles.values()), dtype=object)
    table.attrs["name"] = str(path)
    return table


def _by_column(header: Sequence[str], cells: Sequence[str]) -> dict[tuple[str, int], str]:
    """The cells by their title and the number of like titles before it, as blank ones repeat."""
    titles = [title.casefold() for title in header]
    keys = ((title, titles[:place].count(title)) for place, title in enumerate(titles))
    return dict(zip(keys, cells, strict=False))


def _without_markers(lines: Sequence[str]) -> Iterator[str]:
    """The lines, with blanks for git's markers and for the common ancestor that diff3 shows."""
    is_ancestor = False
    for line in lines:
        if marker := _MARKER.fullmatch(line):
            is_ancestor = marker[1] == "|"
        yield "" if marker or is_ancestor else line


def _header(line: str, required: Sequence[str]) -> tuple[str, list[str]] | None:
    """The line's separator and titles, if it names the `required` columns."""
    if all(title in line.casefold() for title in required):
        for separator in SEPARATORS:
            titles = [title.strip() for title in next(csv.reader([line], delimiter=separator))]
            if set(required) <= set(map(str.casefold, titles)):
                return separator, titles
    return None
