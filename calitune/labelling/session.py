"""A labelling session: the next batch, the suspect labels, and the progress so far."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from filelock import FileLock

from calitune.core import paths
from calitune.core.errors import CalituneError
from calitune.core.files import scratch_folder
from calitune.core.tables import column, from_spreadsheet, read_table
from calitune.core.task import JOINER, task_named
from calitune.dataset.classes import within
from calitune.dataset.corrections import RANDOM, SUSPECT, Corrections
from calitune.dataset.entries import Entry, Listing, by_key, labels_among
from calitune.dataset.pixels.formats import Source
from calitune.dataset.pixels.images import shape_of
from calitune.dataset.sources.unlabelled import list_images
from calitune.dataset.tasks import NO_LABEL, labelling_for
from calitune.dataset.units import rank
from calitune.dataset.unlabelled import place_answers, still_unlabelled, validating_proportion
from calitune.labelling import memory, pictures
from calitune.labelling.answers import Answers
from calitune.labelling.catalogue import catalogue_of
from calitune.labelling.picking import RANDOM_PROPORTION, pick_batch
from calitune.pipeline.params import Params, load_params
from calitune.proportions import rows_without_a_mistake

LARGEST_BATCH = 2000
# The images next in line to be drawn are never chosen. Otherwise the hard ones would be taken
# from among them, and the random answers would flatter the model.
MOST_RESERVED, RESERVED_PROPORTION = 500, 0.25
# Clones cannot agree on who labels what, so each chooses from a sample of its own: this proportion
# of the images, but at least so many for each one that it chooses.
CLONE_PROPORTION, LEAST_PER_CHOICE = 0.2, 3
LOCK = paths.LABELLING / "batch.lock"


@dataclass(frozen=True)
class Pick:
    id: str
    path: str  # absolute; empty for a row of an .npz file
    suggested: str | None  # as a new_label cell. None for a random pick, not to bias its label
    is_random: bool
    label: str | None = None  # a suspect's present label
    is_shared: bool = False  # another tab or file has it too, since no other image was left


@dataclass(frozen=True)
class LabellingProgress:
    answers: int
    random: int  # of those
    unlabelled: int  # different pictures that have no answer yet
    random_needed: int  # further random answers before validation can support the target
    target: float
    folder: str = paths.UNLABELLED.as_posix()
    copies: int = 0  # images that are never offered, since another has their pixels
    unreadable: int = 0

    def describe(self) -> str:
        state = (
            f"{self.answers:,} answers so far, {self.random:,} of them for images picked at "
            f"random; {self.unlabelled:,} images have no label."
        )
        if self.copies:
            state += f" {self.copies:,} exact copies of other images are not offered."
        if self.unreadable:
            state += f" {self.unreadable:,} files cannot be read; `dvc repro` names them."
        if not self.unlabelled:
            return f"{state} To label more, put new images in {self.folder}."
        target = f"the target of {100 * self.target:g}% accuracy"
        if not self.random_needed:
            return f"{state} Validation is large enough to show {target}, if the model meets it."
        return (
            f"{state} To show {target} takes at least {self.random_needed:,} more random answers."
        )


@contextmanager
def open_listing() -> Iterator[tuple[Listing, Params]]:
    """The images of the project that is the working directory, and its parameters."""
    params = load_params(paths.PARAMS, needs_images=True)
    with scratch_folder() as scratch:  # an .npz file's arrays are mapped from it
        listing = list_images(params.data, scratch)
        data = params.data.model_copy(update={"task": listing.task_name})
        yield listing, params.model_copy(update={"data": data})


@contextmanager
def open_session() -> Iterator["Session"]:
    with open_listing() as (listing, params):
        yield Session(listing, params)


class Session:
    """Picks images and records answers. The first session extracts features; later ones reuse."""

    def __init__(self, listing: Listing, params: Params) -> None:
        self.task_name, self._params = listing.task_name, params
        self.file = Answers(listing, params.data)
        self._catalogue = catalogue_of(listing, self.file.read(), params)
        self._entries = {e.id: e for e in self._catalogue.source + self._catalogue.unlabelled}
        queue = _in_order_of_drawing(self._catalogue.unlabelled, params.data.split_seed)
        count = min(MOST_RESERVED, int(RESERVED_PROPORTION * len(queue)))
        self._reserved = {entry.id for entry in queue[:count]}
        self._clone = memory.clone_seed()
        if self._clone:  # all clones reserve the same images, and draw them in different orders
            parts = queue[:count], queue[count:]
            queue = [entry for part in parts for entry in _in_order_of_drawing(part, self._clone)]
        self._queue = queue

    @property
    def classes(self) -> list[str]:
        return sorted({*self.file.reader.classes, *self.file.counts(self.file.read())})

    def answers(self) -> dict[str, str]:
        return self.file.read().cells

    def record(self, answers: Mapping[str, str]) -> list[str]:
        """Save new_label cells, given by id: all of them, or none. Returns notes for the user."""
        return self.file.record(answers)

    def labels_in(self, cell: str | None) -> list[str] | None:
        """A new_label cell as a list, in which words such as "cannot tell" stand as a label."""
        if cell is None:
            return None
        if self.task_name == "single":
            return [cell]
        return [] if cell == NO_LABEL else cell.split(JOINER)

    @cached_property
    def aspect(self) -> float:
        """The median width over height of a few images."""
        entries, ratios = list(self._entries.values()), []
        for entry in entries[:: max(1, len(entries) // 9)]:
            with suppress(CalituneError):
                height, width = shape_of(entry.image)
                ratios.append(width / height)
        return float(np.median(ratios or [1]))

    def picture(
        self, id: str, side: int | None = None, window: tuple[float, float] | None = None
    ) -> np.ndarray:
        """The image as `pictures.shown` gives it."""
        with self._source_of(id) as source:
            return pictures.shown(source, self._catalogue.preprocessing, side, window)

    def value_range(self, id: str, part: pictures.Region) -> tuple[float, float]:
        with self._source_of(id) as source:
            return pictures.value_range(source, self._catalogue.preprocessing, part)

    @contextmanager
    def _source_of(self, id: str) -> Iterator[Source]:
        if id not in self._entries:
            raise CalituneError(f"the project has no image {id!r}.")
        try:
            yield self._entries[id].image
        except CalituneError as error:
            raise CalituneError(f"{id} cannot be read: {error}.") from None

    def progress(self, corrections: Corrections | None = None) -> LabellingProgress:
        corrections, target = corrections or self.file.read(), self._params.decision.target_accuracy
        picks = [p for id, p in corrections.picked.items() if id in self.file.reader.unlabelled]
        waiting = self._waiting(corrections)
        unanswered = self.file.reader.unlabelled - corrections.cells.keys()
        unreadable = len(unanswered - self._entries.keys())
        return LabellingProgress(
            answers=len(picks),
            random=picks.count(RANDOM),
            unlabelled=len(waiting),
            random_needed=self._random_needed(corrections, waiting, target),
            target=target,
            folder=self._params.data.unlabelled or paths.UNLABELLED.as_posix(),
            copies=len(unanswered) - unreadable - len(waiting),
            unreadable=unreadable,
        )

    def next_batch(self, count: int, holder: memory.Holder | None = None) -> list[Pick]:
        """The chosen images, grouped by suggestion, and then the random ones.

        They are kept for `holder`. Those kept for others are offered only if no more are left.
        """
        with FileLock(LOCK):
            corrections, held = self.file.read(), memory.held_by_others(holder)
            waiting = self._waiting(corrections)
            picks = self._batch(
                [e for e in waiting if e.id not in held] or waiting, count, corrections
            )
            if holder:
                memory.hold(holder, (pick.id for pick in picks))
        return [replace(pick, is_shared=pick.id in held) for pick in picks]

    def _batch(self, waiting: Sequence[Entry], count: int, corrections: Corrections) -> list[Pick]:
        if (count := min(count, len(waiting))) > LARGEST_BATCH:
            raise CalituneError(f"a batch has at most {LARGEST_BATCH:,} images. Ask for fewer.")
        first = round(RANDOM_PROPORTION * count)
        choosable = [
            e
            for e in waiting[first:]
            if e.id in self._catalogue.rows and e.id not in self._reserved
        ]
        if self._clone:
            choosable.sort(key=lambda e: rank(f"{len(corrections.cells)} {e.content}", self._clone))
            share = max(int(CLONE_PROPORTION * len(choosable)), LEAST_PER_CHOICE * (count - first))
            choosable = choosable[:share]
        chosen = self._choose(choosable, count - first, waiting[:first], corrections)
        taken = {pick.id for pick in chosen}
        drawn = [entry for entry in waiting if entry.id not in taken][: count - len(chosen)]
        self.file.note_offer([entry.id for entry in drawn], taken)
        return chosen + [Pick(entry.id, _path(entry), None, is_random=True) for entry in drawn]

    def suspects(self, count: int) -> list[Pick]:
        """The labels that the last audit disputed and that nobody has looked at since."""
        if not paths.SUSPECTS.exists():
            return []
        corrections, titles = self.file.read(), ("id", "label", "suggested")
        seen = {id for id, picked in corrections.picked.items() if picked == SUSPECT}
        seen = seen.union(corrections.left_out, self.file.checked())
        table, picks = read_table(paths.SUSPECTS, titles), []
        for id, label, suggested in zip(*(column(table, title) for title in titles), strict=True):
            entry = self.file.reader.images.by_id(id)
            if not entry or entry.id in seen or label == suggested:
                continue
            label, suggested = from_spreadsheet(label), from_spreadsheet(suggested)
            now = JOINER.join(corrections.labels.get(entry.id, entry.labels))
            if set(now.split(JOINER)) == set(label.split(JOINER)):
                cells = suggested or NO_LABEL, False, label or NO_LABEL
                picks.append(Pick(entry.id, _path(entry), *cells))
        return picks[:count]

    def _waiting(self, corrections: Corrections) -> list[Entry]:
        """The images without an answer, in the order in which they are drawn."""
        catalogue = self._catalogue
        return still_unlabelled(self._queue, catalogue.source, corrections)

    def _choose(
        self, among: Sequence[Entry], count: int, drawn: Sequence[Entry], corrections: Corrections
    ) -> list[Pick]:
        if not among or not count:
            return []
        catalogue, rows = self._catalogue, self._catalogue.rows
        labelled = corrections.apply(catalogue.source) + corrections.answered(catalogue.unlabelled)
        labelled = [entry for entry in labelled if entry.id in rows]  # not the held-out ones
        task = task_named(self.task_name, sorted(labels_among(labelled)))
        indices = {name: index for index, name in enumerate(task.classes)}
        by_row = {rows[entry.id]: entry for entry in among}
        subjects = np.array([self._entries[id].group or id for id in rows], object)
        picks = pick_batch(
            catalogue.embedding,
            labelled=np.array([rows[entry.id] for entry in labelled], int),
            labels=labelling_for(task.name).targets(within(task.classes, labelled), indices),
            task=task,
            choosable=np.array(list(by_row)),
            count=count,
            seed=self._params.seed,
            subjects=pd.factorize(subjects)[0],
            drawn=[rows[entry.id] for entry in drawn if entry.id in rows],
        )
        chosen = []
        for pick in picks:
            entry, suggested = by_row[pick.index], None
            if pick.suggested is not None and len(task.classes) > 1:
                suggested = JOINER.join(pick.suggested) or NO_LABEL
            chosen.append(Pick(entry.id, _path(entry), suggested, is_random=False))
        return chosen

    def _random_needed(
        self, corrections: Corrections, waiting: Sequence[Entry], target: float
    ) -> int:
        """How many more random answers a model with no mistakes needs to show `target` accuracy."""
        catalogue, data = self._catalogue, self._params.data
        source, own_val = catalogue.source, catalogue.own_val
        placed = place_answers(source, catalogue.unlabelled, corrections, data, own_val)
        has_folds = data.folds != 0 and not (data.folds == "auto" and own_val)
        splits = ("train", "val") if has_folds else ("val",)
        independent = {
            e.group or e.id for e in placed.entries if e.split in splits and not e.chosen
        }
        lacking = max(0, rows_without_a_mistake(target) - len(independent))
        validating = 1.0 if has_folds else validating_proportion(data, bool(source), own_val)
        not_held_out = sum(entry.split != "test" for entry in waiting) / max(1, len(waiting))
        return math.ceil(lacking / (validating * (not_held_out or 1.0)))


def _in_order_of_drawing(entries: Sequence[Entry], seed: int) -> list[Entry]:
    """A seeded shuffle, stratified by being held out, so that even the first few include some.

    A group's images are evenly spaced from a random start, as in systematic sampling. So a batch
    spreads over subjects, and each image is still as likely to come early as any other.
    """
    shuffled = sorted(entries, key=lambda entry: rank(f"drawn {entry.content}", seed))
    groups = by_key((entry.group or entry.content, entry) for entry in shuffled)
    names = sorted(groups, key=lambda name: rank(f"drawn {name}", seed))
    spaced = {
        entry.id: (row + (start + 0.5) / len(names)) / len(groups[name])
        for start, name in enumerate(names)
        for row, entry in enumerate(groups[name])
    }
    shuffled.sort(key=lambda entry: spaced[entry.id])
    places: dict[str, float] = {}
    for part in by_key((entry.split == "test", entry) for entry in shuffled).values():
        places |= {entry.id: (row + 0.5) / len(part) for row, entry in enumerate(part)}
    return sorted(shuffled, key=lambda entry: places[entry.id])


def _path(entry: Entry) -> str:
    return str(entry.image.absolute()) if isinstance(entry.image, Path) else ""
