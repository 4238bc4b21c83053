"""The user's table of images to relabel or leave out, which spares them editing the source.

Its column is `new_label`, not `label`, so that a copy of the audit's suspects, whose `label` is
the doubted one, cannot pass for corrections.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from calitune.core.errors import CalituneError, abridge
from calitune.core.tables import as_table, column, read_table, spreadsheet_text
from calitune.core.task import JOINER
from calitune.dataset.entries import Entry, Listing, Relabelled, Skipped, tidy
from calitune.dataset.params import DataParams
from calitune.dataset.tasks import NO_LABEL, Labelling

COLUMNS = ("id", "new_label")
LEAVE_OUT = "leave out"


@dataclass(frozen=True)
class Corrections:
    left_out: dict[str, Skipped] = field(default_factory=dict)  # by id
    relabelled: dict[str, Relabelled] = field(default_factory=dict)
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)  # of those, the new ones
    idle: list[str] = field(default_factory=list)  # ids whose new label is their old one

    def apply(self, entries: Sequence[Entry]) -> list[Entry]:
        """A label that was unknown, and that the correction does not name, stays unknown."""
        kept = [entry for entry in entries if entry.id not in self.left_out]
        for place, entry in enumerate(kept):
            if (labels := self.labels.get(entry.id)) is not None:
                unknown = tuple(name for name in entry.unknown if name not in labels)
                kept[place] = replace(entry, labels=labels, unknown=unknown)
        return kept

    def before_splitting(self, entries: Sequence[Entry], labelling: Labelling) -> list[Entry]:
        """Correct only the classes that are too small to split, such as a misspelling makes.

        The rest wait until the splits are made, so that no correction moves another image.
        """
        too_small = labelling.too_small_to_split(entries)
        kept = []
        for entry in entries:
            kept += self.apply([entry]) if entry.label in too_small else [entry]
        return kept

    def remarks(self, entries: Sequence[Entry]) -> list[str]:
        """`entries` have their splits, and are not yet corrected."""
        changed = self.left_out.keys() | self.relabelled.keys()
        remarks = []
        if held_out := [e.id for e in entries if e.split == "test" and e.id in changed]:
            remarks.append(
                f"Corrections touch {len(held_out):,} held-out images ({abridge(held_out, 3)}). "
                "If a model's mistakes pointed you to them, the scores are flattered."
            )
        if self.idle:
            remarks.append(f"Corrections that repeat the source's label: {abridge(self.idle, 5)}.")
        return remarks


def read_corrections(
    given: Path | pd.DataFrame, listing: Listing, labelling: Labelling, params: DataParams
) -> Corrections:
    entries = listing.entries
    form = (
        "Each row holds an id as manifest.csv gives it, and a new_label: "
        f"{labelling.correction_form}, or the words {LEAVE_OUT!r}."
    )
    try:
        if isinstance(given, pd.DataFrame):
            table, title = as_table(given, COLUMNS, "the corrections' DataFrame"), "the corrections"
        else:
            table, title = read_table(given, COLUMNS), given.name
    except CalituneError as error:
        raise CalituneError(f"{error}\nIts header is id,new_label. {form}") from None
    # Our own tables put an apostrophe before text that looks like a formula.
    by_id = {tidy(text): e for e in entries for text in (spreadsheet_text(e.id), e.id)}
    by_id |= {entry.id: entry for entry in entries}
    by_id = {alias: by_id[id] for alias, id in listing.aliases.items() if id in by_id} | by_id
    classes = sorted({label for entry in entries for label in entry.labels + entry.unknown})
    spellings = {text: name for name in classes for text in (spreadsheet_text(name), name)}
    spellings = {name.casefold(): name for name in classes} | spellings

    def labels_in(cell: str) -> tuple[str, ...] | None:
        if name := spellings.get(cell) or spellings.get(cell.casefold()):
            return (name,)
        parts = labelling.correction_parts(cell, params.label_separator)
        names = [spellings.get(part) or spellings.get(part.casefold(), "") for part in parts or []]
        return tuple(sorted(set(names))) if parts is not None and all(names) else None

    corrections, faults = Corrections(), []
    seen: dict[str, tuple[int, tuple[str, ...] | None]] = {}
    rows = zip(table.index, column(table, "id"), map(tidy, column(table, "new_label")), strict=True)
    for line, id, cell in rows:
        entry = by_id.get(id) or by_id.get(tidy(id)) or by_id.get(tidy(id).replace("\\", "/"))
        labels, leaves = labels_in(cell), cell.casefold() == LEAVE_OUT
        if entry is None:
            faults.append(f"line {line}: no labelled image has the id {id!r}")
        elif leaves == (labels is not None):
            faults.append(f"line {line}: {cell!r} is {'also a' if leaves else 'no'} class")
        elif seen.setdefault(entry.id, (line, labels))[1] != labels:
            faults.append(f"line {line}: {id} is corrected differently on line {seen[entry.id][0]}")
        elif labels is None:
            corrections.left_out[entry.id] = Skipped(entry.id, f"left out by {title}")
        elif set(labels) == set(entry.labels):
            corrections.idle.append(entry.id)
        else:
            corrections.labels[entry.id] = labels
            old, new = entry.label or NO_LABEL, JOINER.join(labels) or NO_LABEL
            corrections.relabelled[entry.id] = Relabelled(entry.id, old, new)
    if faults:
        listed = abridge(faults, 50, "\n  ")
        raise CalituneError(
            f"{table.attrs['name']} cannot be applied:\n  {listed}\n"
            f"{form} The classes are {abridge(classes)}."
        )
    return corrections
