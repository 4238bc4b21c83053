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
from calitune.core.tables import column, optional_column, read_table, title_of, write_table
from calitune.dataset.corrections import (
    CANNOT_TELL,
    CHOSEN,
    COLUMNS,
    PICKED,
    PICTURE,
    RANDOM,
    SUSPECT,
    Corrections,
    CorrectionsReader,
)
from calitune.dataset.entries import Listing
from calitune.dataset.misspellings import misspellings
from calitune.dataset.params import DataParams
from calitune.dataset.pixels.cache import DecodedCache
from calitune.labelling.memory import recall, remember

# The pictures that this copy of the project offered as random picks, and as chosen ones.
DRAWN, OFFERED = "drawn", "chosen"
# The suspects that someone has looked at. A confirmed answer leaves no trace in corrections.csv.
CHECKED = "checked"
# The last cell that a file gave for each picture, so that it cannot undo a later answer.
IMPORTED = "imported"
QUESTION_MARKS = {"?", "\N{ARABIC QUESTION MARK}", "\N{FULLWIDTH QUESTION MARK}"}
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
        return self.reader.read(self._table(), disputes=True)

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
            for name, ids in ((DRAWN, random), (OFFERED, chosen)):
                remember(name, sorted(_ids_in(name).union(map(self.picture, ids))))

    def checked(self) -> set[str]:
        return _ids_in(CHECKED)

    def note_checked(self, are_checked: Mapping[str, bool]) -> None:
        with self._lock:
            before = self.checked()
            after = {id for id in before.union(are_checked) if are_checked.get(id, True)}
            remember(CHECKED, sorted(after))

    def take_back(self, ids: Collection[str]) -> None:
        """Delete these images' rows."""
        if ids:
            with self.locked():
                self._save(dict.fromkeys(ids))

    def record(
        self, answers: Mapping[str, str], picked: Mapping[str, str] | None = None
    ) -> list[str]:
        """Save new_label cells, given by id. Returns notes for the user."""
        rows = [(id, cell, (picked or {}).get(id, "")) for id, cell in answers.items()]
        table = pd.DataFrame(rows, range(1, len(rows) + 1), [*COLUMNS, PICKED])
        table.attrs["name"] = "the answers"
        return self._record(table)[1]

    def record_file(self, path: Path) -> list[str]:
        """Record the new_label cells that are filled in, and say what became of them."""
        table = self._rows(path)
        if _filled(table).empty:
            raise CalituneError(f"no new_label cell of {path} is filled in. Was it saved?")
        return self.record_table(table)

    def record_table(self, table: pd.DataFrame) -> list[str]:
        """Record a file's rows, of which the blank ones are no answers."""
        filled = _filled(table)
        with self.locked():
            before = self.read()
            given = self._given(filled, before).cells
            standing = self._mended(given, before)
            if title_of(table, "label"):  # the audit's suspects, whose labels a doubt leaves alone
                standing += [id for id in before.labels if given.get(id) == CANNOT_TELL]
            changed, notes = self._record(filled, standing)
            cells = {self.picture(id): cell for id, cell in given.items()}
            remember(IMPORTED, recall(IMPORTED, {}) | cells)
        picks = Counter(picked for _, picked in changed.values())
        said = f"Recorded {len(changed):,} answers in {paths.CORRECTIONS}"
        said += (
            f", {picks[RANDOM]:,} of them for images picked at random." if picks[RANDOM] else "."
        )
        if known := len(given.keys() - {*changed, *standing}):
            said += f" {known:,} were there already."
        if standing:
            notes.append(
                f"{len(standing):,} images keep the other answer that {paths.CORRECTIONS} has for "
                f"them now: {abridge(standing, 3)}. Change those there, or in `calitune label`."
            )
        answered = before.cells | given
        if ids := [id for id in self._random_in(table) if id not in answered]:
            notes.append(
                f"{len(ids):,} images that were picked at random have no answer: "
                f"{abridge(ids, 3)}. Skipping the hard ones flatters the model, so answer them, "
                "with ? where you cannot tell."
            )
        return [said, *notes]

    def unrecorded(self, path: Path) -> int:
        """How many of a table's answers were never recorded, or have gone from the file since."""
        given = self._given(_filled(self._rows(path)), before := self.read()).cells
        different = sum(cell != before.cells.get(id) for id, cell in given.items())
        return different - len(self._mended(given, before))

    def _mended(self, given: Mapping[str, str], now: Corrections) -> list[str]:
        """The ids whose `given` cell was recorded once, and has been changed since."""
        imported = recall(IMPORTED, {})
        return [
            id
            for id, cell in given.items()
            if now.cells.get(id, cell) != cell and imported.get(self.picture(id)) == cell
        ]

    def _random_in(self, table: pd.DataFrame) -> list[str]:
        """The random picks among the rows. A batch says which, unless this copy knows better."""
        drawn, chosen, ids = _ids_in(DRAWN), _ids_in(OFFERED), []
        rows = zip(self.reader.entries(table), optional_column(table, PICKED), strict=True)
        for id, picked in ((entry.id, picked) for entry, picked in rows if entry):
            names = {id, self.picture(id)}
            if names & drawn or (picked.casefold() == RANDOM and not names & chosen):
                ids.append(id)
        return ids

    def _given(self, table: pd.DataFrame, before: Corrections) -> Corrections:
        given = pd.DataFrame({name: column(table, name) for name in COLUMNS}, table.index)
        marks = QUESTION_MARKS.difference(self.reader.classes)
        given["new_label"] = [CANNOT_TELL if c in marks else c for c in given["new_label"]]
        # Any value here lets a row add a class.
        given[PICKED] = [cell or SUSPECT for cell in optional_column(table, PICKED)]
        given[PICTURE] = optional_column(table, PICTURE)
        given.attrs = table.attrs
        # A class whose images are all answered anew may change its capitals.
        ids = set(given["id"])
        others = (name for id, names in before.labels.items() if id not in ids for name in names)
        return self.reader.read(given, others)

    def _rows(self, path: Path) -> pd.DataFrame:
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
        return table

    def _record(
        self, table: pd.DataFrame, standing: Collection[str] = ()
    ) -> tuple[dict[str, tuple[str, str]], list[str]]:
        """Save the rows, but for the images whose answers are `standing`."""
        with self.locked():
            before, random = self.read(), set(self._random_in(table))
            given = self._given(table, before)

            def picked(id: str) -> str:
                if id not in self.reader.unlabelled:
                    return before.picked.get(id) or SUSPECT
                return before.picked.get(id) or (RANDOM if id in random else CHOSEN)

            changed = {
                id: (cell, picked(id))
                for id, cell in given.cells.items()
                if (cell != before.cells.get(id) or id in before.disputed) and id not in standing
            }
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
        claimed = (id for id, picked in given.picked.items() if picked == RANDOM)
        if ids := sorted(id for id in claimed if after.picked.get(id) == CHOSEN):
            notes.append(
                f"{len(ids):,} rows say {RANDOM}, but those images were offered as {CHOSEN}, and "
                f"count so: {abridge(ids, 3)}."
            )
        return changed, notes

    def _save(self, cells: Cells) -> Corrections:
        """Write or delete these rows. Other rows, their order and the user's columns are kept.

        Rows that are the same in every cell, as a merge leaves them, become one.
        """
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
        distinct = list(dict.fromkeys(tuple(row) for _, row in rows))
        saved = pd.DataFrame(distinct, range(2, len(distinct) + 2), titles)
        saved.attrs["name"] = str(paths.CORRECTIONS)
        corrections = self.reader.read(saved, disputes=True)  # never write what cannot be read
        write_table(paths.CORRECTIONS.resolve(), [saved])
        return corrections

    def _table(self) -> pd.DataFrame:
        exists = paths.CORRECTIONS.exists()
        return self.reader.table(paths.CORRECTIONS if exists else pd.DataFrame(columns=COLUMNS))


def _filled(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[[bool(cell) for cell in column(table, "new_label")]]


def _ids_in(name: str) -> set[str]:
    return set(recall(name, []))
