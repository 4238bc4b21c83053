"""A project's corrections.csv, read and added to. Each change is saved at once, atomically."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

import pandas as pd
from dvc.lock import LockError
from dvc.repo import Repo
from filelock import FileLock

from calitune.core import paths, progress
from calitune.core.errors import CalituneError, abridge
from calitune.core.files import read_json, write_json
from calitune.core.tables import column, optional_column, read_table, title_of, write_table
from calitune.dataset.corrections import (
    CHOSEN,
    COLUMNS,
    PICKED,
    PICTURE,
    RANDOM,
    SUSPECT,
    Corrections,
    CorrectionsReader,
    misspellings,
)
from calitune.dataset.entries import Listing
from calitune.dataset.params import DataParams
from calitune.dataset.pixels.cache import DecodedCache

# The pictures that this copy of the project offered as random picks, and as chosen ones.
DRAWN, OFFERED = paths.LABELLING / "drawn.json", paths.LABELLING / "chosen.json"
# The suspects that someone has looked at. A confirmed answer leaves no trace in corrections.csv.
CHECKED = paths.LABELLING / "checked.json"
LOCK = paths.LABELLING / "answers.lock"

Cells = Mapping[str, tuple[str, str] | None]  # by id, its new_label and picked; None for no row


class Answers:
    def __init__(self, listing: Listing, params: DataParams) -> None:
        self.listing = listing
        self.reader = CorrectionsReader(listing, params, DecodedCache(paths.DECODED))
        paths.LABELLING.mkdir(exist_ok=True)
        self._lock = FileLock(LOCK)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Inside the block, nothing else of calitune's or of DVC's changes corrections.csv.

        DVC stashes and resets the workspace for a moment when it queues or starts an experiment,
        which would erase an answer. It holds its own lock then, so that is taken too.
        """
        with self._lock, ExitStack() as locks:
            needs_dvc_lock = self._lock.lock_counter == 1 and Path(".dvc").is_dir()
            while needs_dvc_lock:
                try:
                    locks.enter_context(self._dvc.lock)
                    needs_dvc_lock = False
                except LockError:  # after a few seconds
                    progress.say("Waiting for DVC, which is busy in this project.")
            yield

    @cached_property
    def _dvc(self) -> Repo:
        return Repo()

    def read(self) -> Corrections:
        """Read the file afresh, since a user or another command may have edited it."""
        return self.reader.read(self._table())

    def counts(self, corrections: Corrections) -> Counter[str]:
        """The number of labelled images per class, including the source's."""
        of_source = {entry.id: entry.labels for entry in self.listing.entries}
        return Counter(
            name for labels in (of_source | corrections.labels).values() for name in labels
        )

    def picture(self, id: str) -> str:
        entry = self.reader.images.by_id(id)
        return self.reader.images.picture(entry) if entry else ""

    def note_offer(self, random: Collection[str], chosen: Collection[str]) -> None:
        with self._lock:
            for path, ids in ((DRAWN, random), (OFFERED, chosen)):
                write_json(path, sorted(_ids_in(path).union(map(self.picture, ids))))

    def checked(self) -> set[str]:
        return _ids_in(CHECKED)

    def note_checked(self, are_checked: Mapping[str, bool]) -> None:
        with self._lock:
            before = self.checked()
            after = {id for id in before.union(are_checked) if are_checked.get(id, True)}
            if after != before:
                write_json(CHECKED, sorted(after))

    def take_back(self, ids: Collection[str]) -> None:
        """Delete these images' rows."""
        if ids:
            with self.locked():
                self._save(dict.fromkeys(ids))

    def record(self, answers: Mapping[str, str]) -> list[str]:
        """Save new_label cells, given by id. Returns notes for the user."""
        table = pd.DataFrame(list(answers.items()), range(1, len(answers) + 1), list(COLUMNS))
        table.attrs["name"] = "the answers"
        return self._record(table)[1]

    def record_file(self, path: Path) -> list[str]:
        """Record the new_label cells that are filled in, and say what became of them."""
        table = self._filled_rows(path)
        if table.empty:
            raise CalituneError(f"no new_label cell of {path} is filled in. Was it saved?")
        return self.record_table(table)

    def record_table(self, table: pd.DataFrame) -> list[str]:
        changed, notes = self._record(table)
        picks = Counter(picked for _, picked in changed.values())
        said = f"Recorded {len(changed):,} answers in {paths.CORRECTIONS}"
        said += (
            f", {picks[RANDOM]:,} of them for images picked at random." if picks[RANDOM] else "."
        )
        if known := sum(map(bool, self.reader.entries(table))) - len(changed):
            said += f" {known:,} were there already."
        return [said, *notes]

    def unrecorded(self, path: Path) -> int:
        """How many of a table's answers the file lacks."""
        given = self._given(self._filled_rows(path), before := self.read())
        return sum(cell != before.cells.get(id) for id, cell in given.cells.items())

    def _given(self, table: pd.DataFrame, before: Corrections) -> Corrections:
        given = pd.DataFrame({name: column(table, name) for name in COLUMNS}, table.index)
        # Any value here lets a row add a class.
        given[PICKED] = [cell or SUSPECT for cell in optional_column(table, PICKED)]
        given[PICTURE] = optional_column(table, PICTURE)
        given.attrs = table.attrs
        return self.reader.read(given, self.counts(before))

    def _filled_rows(self, path: Path) -> pd.DataFrame:
        try:
            table = read_table(path, ["new_label"])
        except CalituneError as error:
            hint = "\nThe labels go in a column named new_label." if path.is_file() else ""
            raise CalituneError(f"{error}{hint}") from None
        if not title_of(table, "id") and title_of(table, "path"):
            entries = self.listing.entries + self.listing.unlabelled
            ids = {str(e.image.absolute()): e.id for e in entries if isinstance(e.image, Path)}
            table["id"] = [ids.get(cell, cell) for cell in column(table, "path")]
        column(table, "id")
        return table.loc[[bool(cell) for cell in column(table, "new_label")]]

    def _record(self, table: pd.DataFrame) -> tuple[dict[str, tuple[str, str]], list[str]]:
        with self.locked():
            before, drawn, chosen = self.read(), _ids_in(DRAWN), _ids_in(OFFERED)
            given = self._given(table, before)
            rows = zip(self.reader.entries(table), optional_column(table, PICKED), strict=True)
            claimed = {entry.id for entry, cell in rows if entry and cell.casefold() == RANDOM}

            def picked(id: str) -> str:
                """A batch says which picks were random, unless this copy knows better."""
                if id not in self.reader.unlabelled:
                    return before.picked.get(id) or SUSPECT
                names = {id, self.picture(id)}
                is_random = names & drawn or (id in claimed and not names & chosen)
                return before.picked.get(id) or (RANDOM if is_random else CHOSEN)

            cells = given.cells.items()
            changed = {id: (cell, picked(id)) for id, cell in cells if cell != before.cells.get(id)}
            after = self._save(changed) if changed else before

        counts, notes = self.counts(after), []
        if new_classes := sorted(counts.keys() - self.counts(before).keys()):
            notes.append(f"New classes: {abridge(map(repr, new_classes), 30)}.")
        if replaced := [id for id in changed if id in before.cells]:
            notes.append(f"Replaced {len(replaced):,} earlier answers: {abridge(replaced, 5)}.")
        notes += misspellings(counts, new_classes)
        if ids := given.stale:
            notes.append(
                f"{len(ids):,} answers are not recorded, since the pictures that they were given "
                f"for are gone: {abridge(ids, 3)}."
            )
        if ids := sorted(id for id in claimed if after.picked.get(id) == CHOSEN):
            notes.append(
                f"{len(ids):,} rows say {RANDOM}, but those images were offered as {CHOSEN}, and "
                f"count so: {abridge(ids, 3)}."
            )
        return changed, notes

    def _save(self, cells: Cells) -> Corrections:
        """Write or delete these rows. Other rows, their order and the user's columns are kept."""
        table = self._table()
        for name in (PICKED, PICTURE):
            if not title_of(table, name):
                table[name] = ""
        titles = list(table.columns)
        *places, picture = (titles.index(title_of(table, n)) for n in (*COLUMNS, PICKED, PICTURE))
        ids = [entry.id if entry else "" for entry in self.reader.entries(table)]
        rows = list(zip(ids, table.to_numpy().tolist(), strict=True))
        present = {id for id, _ in rows}
        rows += [(id, [""] * len(titles)) for id in cells if id not in present]
        rows = [(id, row) for id, row in rows if id not in cells or cells[id]]
        for id, row in rows:
            row[picture] = row[picture] or self.picture(id)
            if answer := cells.get(id):
                for place, cell in zip(places, (id, *answer), strict=True):
                    row[place] = cell
        saved = pd.DataFrame([row for _, row in rows], range(2, len(rows) + 2), titles)
        saved.attrs["name"] = str(paths.CORRECTIONS)
        corrections = self.reader.read(saved)  # never write what could not be read back
        write_table(paths.CORRECTIONS.resolve(), [saved])
        return corrections

    def _table(self) -> pd.DataFrame:
        exists = paths.CORRECTIONS.exists()
        return self.reader.table(paths.CORRECTIONS if exists else pd.DataFrame(columns=COLUMNS))


def _ids_in(path: Path) -> set[str]:
    return set(read_json(path)) if path.exists() else set()
