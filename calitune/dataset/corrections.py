"""The table of every label given in the project: corrections, and answers for unlabelled images.

Its column is `new_label`, not `label`, so that a copy of the audit's suspects, whose `label` is
the doubted one, cannot pass for corrections. `picked` says how an image came to be labelled, and
`picture` which picture the answer was given for.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from calitune.core.errors import CalituneError, abridge
from calitune.core.facts import Facts
from calitune.core.tables import (
    as_table,
    column,
    from_spreadsheet,
    optional_column,
    read_table,
    spreadsheet_text,
)
from calitune.core.task import JOINER
from calitune.dataset.entries import Entry, Listing, Relabelled, Skipped, tidy
from calitune.dataset.facts import StaleAnswers
from calitune.dataset.identities import Identities, digest_in
from calitune.dataset.merged_tables import read_merged
from calitune.dataset.params import DataParams
from calitune.dataset.pixels.cache import DecodedCache
from calitune.dataset.sources.unlabelled import PREFIX
from calitune.dataset.tasks import NO_LABEL, Labelling, labelling_for

COLUMNS = ("id", "new_label")
PICKED, PICTURE = "picked", "picture"
RANDOM, CHOSEN, SUSPECT = "random", "chosen", "suspect"
PICKS = (
    RANDOM,
    CHOSEN,
    SUSPECT,
    "",
)  # where two rows for an image differ, the earlier one here holds
LEAVE_OUT = "leave out"
CANNOT_TELL = "cannot tell"  # leaves an unlabelled image out, and a labelled one as it is


@dataclass(frozen=True)
class Corrections:
    """What the table changes, by image id."""

    left_out: dict[str, Skipped] = field(default_factory=dict)
    relabelled: dict[str, Relabelled] = field(default_factory=dict)
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)  # corrected or answered
    redundant: list[str] = field(default_factory=list)  # ids whose new label is their old one
    cells: dict[str, str] = field(default_factory=dict)  # every new_label, as calitune spells it
    picked: dict[str, str] = field(default_factory=dict)
    stale: list[str] = field(default_factory=list)  # the ids in rows whose picture is gone
    disputed: dict[str, list[str]] = field(default_factory=dict)  # cells that disagree

    def apply(self, entries: Sequence[Entry]) -> list[Entry]:
        """The entries relabelled, less those left out. Unknown labels stay so unless named."""
        kept = [entry for entry in entries if entry.id not in self.left_out]
        for place, entry in enumerate(kept):
            if (labels := self.labels.get(entry.id)) is not None:
                unknown = tuple(name for name in entry.unknown if name not in labels)
                kept[place] = replace(entry, labels=labels, unknown=unknown)
        return kept

    def answered(self, unlabelled: Sequence[Entry]) -> list[Entry]:
        """The images that now have a label, marked as chosen unless they were picked at random."""
        return [
            replace(entry, labels=self.labels[entry.id], chosen=self.picked[entry.id] != RANDOM)
            for entry in unlabelled
            if entry.id in self.labels
        ]

    def before_splitting(self, entries: Sequence[Entry], labelling: Labelling) -> list[Entry]:
        """Correct only the classes that are too small to split, such as a misspelling makes.

        The rest wait until the splits are made, so that no correction moves another image.
        """
        too_small = labelling.too_small_to_split(entries)
        kept = []
        for entry in entries:
            kept += self.apply([entry]) if entry.label in too_small else [entry]
        return kept

    def findings(self) -> list[Facts]:
        return [StaleAnswers(ids=self.stale)] if self.stale else []

    def remarks(self, entries: Sequence[Entry]) -> list[str]:
        """Notes on held-out and redundant corrections. `entries` are split, but not corrected."""
        changed = self.left_out.keys() | self.relabelled.keys()
        remarks = []
        if held_out := [e.id for e in entries if e.split == "test" and e.id in changed]:
            remarks.append(
                f"Corrections touch {len(held_out):,} held-out images ({abridge(held_out, 3)}). "
                "If a model's mistakes pointed you to them, the scores are flattered."
            )
        if ids := self.redundant:
            remarks.append(f"Corrections that repeat the source's label: {abridge(ids, 5)}.")
        return remarks


class CorrectionsReader:
    """Reads tables of new labels for the images of one listing."""

    def __init__(
        self, listing: Listing, params: DataParams, cache: DecodedCache | None = None
    ) -> None:
        self.params, self.images = params, Identities(listing, cache)
        self.labelling = labelling_for(listing.task_name)
        self.unlabelled = {entry.id for entry in listing.unlabelled}
        self.classes = sorted({name for e in listing.entries for name in e.labels + e.unknown})
        self.form = (
            "Each row holds an id as manifest.csv or `calitune next` gives it, and a new_label: "
            f"{self.labelling.correction_form}, or the words {LEAVE_OUT!r} or {CANNOT_TELL!r}."
        )

    def table(self, given: Path | pd.DataFrame) -> pd.DataFrame:
        try:
            if isinstance(given, pd.DataFrame):
                return as_table(given, COLUMNS, "the corrections' DataFrame")
            merged = read_merged(given, COLUMNS, self.images.by_id)
            return read_table(given, COLUMNS) if merged is None else merged
        except CalituneError as error:
            raise CalituneError(f"{error}\nIts header is id,new_label. {self.form}") from None

    def entries(self, table: pd.DataFrame) -> list[Entry | None]:
        """The image that each row is for."""
        rows = list(zip(column(table, "id"), optional_column(table, PICTURE), strict=True))
        distinct = list(dict.fromkeys(rows))  # a merge may repeat a row
        found = self.images.of_rows([id for id, _ in distinct], [each for _, each in distinct])
        return list(map(dict(zip(distinct, found, strict=True)).__getitem__, rows))

    def read(
        self, table: pd.DataFrame, more_classes: Iterable[str] = (), *, disputes: bool = False
    ) -> Corrections:
        """Parse and check the table. Rows that disagree are a fault, unless `disputes` is set.

        Only a row with `picked`, or for an unlabelled image, may add a class. In any other row
        an unknown class is more likely a typo.
        """
        ids, cells = column(table, "id"), [tidy(cell) for cell in column(table, "new_label")]
        picks = [picked.casefold() for picked in optional_column(table, PICKED)]
        entries = self.entries(table)
        rows = zip(table.index, ids, entries, optional_column(table, PICTURE), strict=True)
        lost = {line: id for line, id, entry, picture in rows if digest_in(picture) and not entry}
        # Where some names now have other pictures, a folder was used again, and nothing is amiss.
        stale = lost if any(map(self.images.by_id, lost.values())) else {}
        spellings = _Spellings([*self.classes, *more_classes])
        for entry, cell, picked in zip(entries, cells, picks, strict=True):
            if entry and (picked or entry.id in self.unlabelled):
                spellings.learn(self._names_in(cell, spellings) or [])

        corrections, faults = Corrections(stale=list(stale.values())), []
        first_lines: dict[str, int] = {}
        for line, id, entry, cell, picked in zip(
            table.index, ids, entries, cells, picks, strict=True
        ):
            if line in stale:
                continue
            is_gone = not entry and (picked in (RANDOM, CHOSEN) or id.startswith(PREFIX))
            try:
                if is_gone and self.params.skip_unreadable:
                    corrections.left_out[id] = Skipped(id, "labelled, and no longer there")
                    continue
                if not entry:
                    raise CalituneError(self._why_missing(id, is_gone))
                if picked not in PICKS:
                    raise CalituneError(f"{PICKED} is {picked!r}; it is {RANDOM} or {CHOSEN}")
                text, labels = self._meaning(cell, spellings)
                first = first_lines.setdefault(entry.id, line)
                earlier = corrections.cells.setdefault(entry.id, text)
                if earlier != text and not disputes:
                    raise CalituneError(
                        f"{id} is corrected differently on line {first}. Delete one of the rows, "
                        "or settle it in `calitune label`"
                    )
                both = corrections.picked.get(entry.id), picked
                corrections.picked[entry.id] = next(filter(both.__contains__, PICKS))
                if earlier == text:
                    self._add(corrections, entry, labels, Path(table.attrs["name"]).name)
                elif text not in (given := corrections.disputed.setdefault(entry.id, [earlier])):
                    given.append(text)
            except CalituneError as fault:
                faults.append(f"line {line}: {fault}")
        if faults:
            listed = abridge(faults, 50, "\n  ")
            classes = f" The classes are {abridge(spellings.classes)}." if spellings.classes else ""
            raise CalituneError(
                f"{table.attrs['name']} cannot be applied:\n  {listed}\n{self.form}{classes}"
            )
        return corrections

    def _why_missing(self, id: str, was_there: bool) -> str:
        if not was_there:
            return f"no labelled image has the id {id!r}" + (
                ", and no unlabelled one" if self.unlabelled else ""
            )
        if moved := self.images.with_file_name(id):
            return f"there is no image {id!r}. If it has moved to {moved!r}, give the row that id"
        return f"there is no image {id!r}. Put it back, or delete the row"

    def _names_in(self, cell: str, spellings: "_Spellings") -> Sequence[str] | None:
        """The cell's labels as they were typed, or None if it names none."""
        if spellings.of(cell):
            return [cell]
        if not cell or cell.casefold() in (LEAVE_OUT, CANNOT_TELL):
            return None
        return self.labelling.correction_parts(cell, self.params.label_separator)

    def _meaning(self, cell: str, spellings: "_Spellings") -> tuple[str, tuple[str, ...] | None]:
        """The cell as calitune spells it, and its labels if it gives any."""
        if cell.casefold() in (LEAVE_OUT, CANNOT_TELL):
            if spellings.of(cell):
                raise CalituneError(f"{cell!r} is also a class")
            return cell.casefold(), None
        typed = self._names_in(cell, spellings)
        names = [spellings.of(name) for name in typed or []]
        if typed is None and (JOINER in cell or cell.casefold() == NO_LABEL):
            raise CalituneError(f"{cell!r} is a multi-label answer: set data.task to multi")
        if typed is None or not all(names):
            raise CalituneError(f"{cell!r} is no class")
        labels = tuple(sorted(set(names)))
        return JOINER.join(labels) or NO_LABEL, labels

    def _add(
        self, corrections: Corrections, entry: Entry, labels: tuple[str, ...] | None, title: str
    ) -> None:
        id, text = entry.id, corrections.cells[entry.id]
        if text == LEAVE_OUT:
            corrections.left_out[id] = Skipped(id, f"left out by {title}")
        elif id in self.unlabelled and labels is None:
            corrections.left_out[id] = Skipped(id, f"answered {CANNOT_TELL!r}")
        elif labels is None:
            return
        elif id in self.unlabelled:
            corrections.labels[id] = labels
        elif set(labels) != set(entry.labels):
            corrections.labels[id] = labels
            corrections.relabelled[id] = Relabelled(id, entry.label or NO_LABEL, text)
        elif not corrections.picked[id]:  # a suspect's label may well be confirmed
            corrections.redundant.append(id)


class _Spellings:
    """Looks up a typed class name, ignoring case and a spreadsheet's leading apostrophe."""

    def __init__(self, classes: Iterable[str]) -> None:
        self.classes: list[str] = []
        self._exact: dict[str, str] = {}
        self._folded: dict[str, str] = {}
        for name in dict.fromkeys(classes):
            self._add(name)

    def of(self, typed: str) -> str:
        """The class's own spelling, or "" if there is no such class."""
        return self._exact.get(typed) or self._folded.get(typed.casefold(), "")

    def learn(self, names: Iterable[str]) -> None:
        for name in names:
            if not self.of(name):
                self._add(from_spreadsheet(name))

    def _add(self, name: str) -> None:
        self.classes.append(name)
        self._exact |= {spreadsheet_text(name): name, name: name}
        self._folded[name.casefold()] = name
