"""The steps of preparing a data set that differ between single-label and multi-label data.

The listing of a source settles its task. `labelling_for` then picks one of these two classes.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from calitune.core.dataset import SPLITS
from calitune.core.errors import CalituneError, abridge
from calitune.core.facts import Facts
from calitune.core.task import JOINER, UNKNOWN, TaskName
from calitune.dataset import facts
from calitune.dataset.entries import Entry, Listing, labels_among, of_split, tidy
from calitune.dataset.params import DataParams
from calitune.dataset.sources.label_cells import split_cell

NO_LABEL = "no label"  # as a correction, and wherever an image without labels is described


class SingleLabelling:
    correction_form = "a class"

    def check(self, entries: Sequence[Entry], classes: Sequence[str], source: str) -> None:
        """Refuse labels that cannot be trained on. `classes` are those of the training images."""
        if unseen := sorted(labels_among(entries).difference(classes)):
            others = ", or take those out" if len(classes) > 1 else ""
            raise CalituneError(
                f"no training image has the class {abridge(map(repr, unseen))}, which validation "
                f"or held-out images have. Add training images of it{others}."
            )

    def too_small_to_split(self, entries: Sequence[Entry]) -> set[str]:
        units = {(entry.label, entry.group or entry.id) for entry in entries}
        sizes = Counter(label for label, _ in units)
        return {label for label, size in sizes.items() if size < len(SPLITS)}

    def correction_parts(self, cell: str, separator: str | None) -> Sequence[str] | None:
        """The labels that a correction names, as they were typed. None if it names nothing."""
        return None if JOINER in cell or cell.casefold() == NO_LABEL else [cell]

    def for_model(self, listing: Listing, classes: Sequence[str]) -> Listing:
        """Another source's listing, completed for a model that has these `classes`."""
        return listing

    def findings(
        self, entries: Sequence[Entry], classes: Sequence[str], listing: Listing
    ) -> Iterator[Facts]:
        """Findings on the labels. `entries` are split, and still have labels beyond `classes`."""
        yield from ()

    def choices(
        self, entries: Sequence[Entry], classes: Sequence[str], params: DataParams
    ) -> Iterator[str]:
        """What the parameters' `auto` and defaults came to, in words."""
        yield from ()

    def targets(self, entries: Sequence[Entry], indices: Mapping[str, int]) -> np.ndarray:
        """(N,) indices of classes."""
        return np.array([indices[entry.label] for entry in entries], dtype=np.int64)


class MultiLabelling:
    correction_form = f"all the image's labels with {JOINER} between them, the words {NO_LABEL!r}"

    def check(self, entries: Sequence[Entry], classes: Sequence[str], source: str) -> None:
        if barred := [repr(name) for name in classes if JOINER in name]:
            raise CalituneError(
                f"the label {abridge(barred, 3)} holds {JOINER!r}, which calitune writes between "
                "an image's labels. Rename it, or check data.label_separator."
            )
        trainable = [entry for entry in entries if entry.is_trainable]
        if len(classes) > 1 and _never_absent(trainable, classes) == classes:
            raise CalituneError(
                f"{source} never says that a label is absent. If that is what a blank cell or -1 "
                "means, set data.unknown_labels to absent."
            )

    def too_small_to_split(self, entries: Sequence[Entry]) -> set[str]:
        return set()  # a rare label may be missing from a split

    def correction_parts(self, cell: str, separator: str | None) -> Sequence[str] | None:
        if cell.casefold() == NO_LABEL:
            return []
        return split_cell(cell, JOINER if JOINER in cell else separator or JOINER) or None

    def for_model(self, listing: Listing, classes: Sequence[str]) -> Listing:
        given = {tidy(title).casefold() for title in listing.columns or classes}
        lacking = tuple(name for name in classes if name.casefold() not in given)
        if not lacking:
            return listing
        return replace(
            listing,
            entries=[replace(entry, unknown=entry.unknown + lacking) for entry in listing.entries],
            choices=[
                *listing.choices,
                f"{abridge(lacking)}: no column, so unknown for every image.",
            ],
        )

    def findings(
        self, entries: Sequence[Entry], classes: Sequence[str], listing: Listing
    ) -> Iterator[Facts]:
        every = labels_among(entries).union(map(tidy, listing.columns or []))
        if dropped := sorted(every.difference(classes)):
            yield facts.UnlearnableLabels(never="present", labels=dropped)
        if never_absent := _never_absent(of_split("train", entries), classes):
            yield facts.UnlearnableLabels(never="absent", labels=never_absent)

    def choices(
        self, entries: Sequence[Entry], classes: Sequence[str], params: DataParams
    ) -> Iterator[str]:
        auto = " (auto)" if params.task == "auto" else ""
        average = sum(len(entry.labels) for entry in entries) / len(entries)
        without = sum(not entry.labels for entry in entries)
        yield f"task: multi{auto}; {average:.1f} labels per image, and {without:,} images have none"
        if unknown := sum(len(entry.unknown) for entry in entries):
            proportion = unknown / (len(entries) * len(classes))
            yield f"unknown_labels: left_out; {unknown:,} cells ({proportion:.0%}) are blank or -1"
        elif params.unknown_labels != "left_out":
            yield f"unknown_labels: {params.unknown_labels}"

    def targets(self, entries: Sequence[Entry], indices: Mapping[str, int]) -> np.ndarray:
        """(N, K) of 1, 0 and UNKNOWN."""
        targets = np.zeros((len(entries), len(indices)), np.int8)
        for row, entry in zip(targets, entries, strict=True):
            row[[indices[name] for name in entry.unknown]] = UNKNOWN
            row[[indices[name] for name in entry.labels]] = 1
        return targets


Labelling = SingleLabelling | MultiLabelling


def labelling_for(task_name: TaskName) -> Labelling:
    return MultiLabelling() if task_name == "multi" else SingleLabelling()


def _never_absent(entries: Sequence[Entry], classes: Sequence[str]) -> list[str]:
    counts = Counter(label for entry in entries for label in entry.labels + entry.unknown)
    return [name for name in classes if counts[name] == len(entries)]
