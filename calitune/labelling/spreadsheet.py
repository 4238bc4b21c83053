"""A batch to label as a table, which a person fills in with a spreadsheet program."""

import hashlib
from codecs import BOM_UTF8
from collections.abc import Sequence
from pathlib import Path
from shlex import quote

import pandas as pd

from calitune.core import paths
from calitune.core.errors import CalituneError
from calitune.core.tables import from_spreadsheet, read_table, write_table
from calitune.dataset.corrections import CHOSEN, PICTURE, RANDOM
from calitune.dataset.identities import digest_in
from calitune.labelling.answers import Answers
from calitune.labelling.session import Pick

COLUMNS = ["id", "path", "suggested", "new_label", "picked", "picture"]


def write_batch(answers: Answers, picks: Sequence[Pick], path: Path) -> None:
    rows = [
        (
            p.id,
            p.path,
            p.suggested or "",
            "",
            RANDOM if p.is_random else CHOSEN,
            answers.picture(p.id),
        )
        for p in picks
    ]
    write_table(path, [pd.DataFrame(rows, columns=COLUMNS, dtype=object)])
    # Without this mark, Excel reads and saves the file in the computer's own code page.
    path.write_bytes(BOM_UTF8 + path.read_bytes().removeprefix(BOM_UTF8))


def batch_digest(answers: Answers, path: Path) -> str:
    """A digest of the suggestions and of whatever was typed outside `new_label`; "" if none.

    It stays the same when the table is sorted or saved in another form. Answers that are not
    recorded yet raise an error, since replacing the file would lose them.
    """
    try:
        table, unrecorded = read_table(path, ["new_label"]), answers.unrecorded(path)
    except CalituneError:
        return "no batch"
    if unrecorded:
        raise CalituneError(
            f"{path.name} has {unrecorded:,} answers that are not in {paths.CORRECTIONS}, so it is "
            f"not overwritten. Run `calitune label --from {quote(str(path))}`, or name another "
            f"file. If {paths.CORRECTIONS} has the later answers, delete {path.name}."
        )
    entries = answers.listing.entries + answers.listing.unlabelled
    files = (str(entry.image.absolute()) for entry in entries if isinstance(entry.image, Path))
    usual = {"id": {entry.id for entry in entries}, "path": set(files), "picked": {RANDOM, CHOSEN}}
    titles, others = table.columns.str.casefold(), []
    for row in table.map(from_spreadsheet).to_numpy().tolist():
        cells = sorted(c for c in zip(titles, row, strict=True) if not _is_digest(*c))
        if any(c and t != "new_label" and c not in usual.get(t, ()) for t, c in cells):
            others.append([cell for cell in cells if cell[0] != "new_label"])
    if table.attrs["header_line"] > 1:
        return "notes above the header"
    return hashlib.sha256(ascii(sorted(others)).encode()).hexdigest() if others else ""


def _is_digest(title: str, cell: str) -> bool:
    return title == PICTURE and bool(digest_in(cell))
