"""A held-out set that stays held out: each unit is drawn by a hash of its picture or its name.

Three constraints override the draw, each moving as few images as it can: about the right number of
images is held out, every class keeps a training image, and no split is empty. A finding lists the
moved images.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from calitune.core.cache import Cache
from calitune.core.errors import abridge
from calitune.core.facts import Facts
from calitune.dataset import facts
from calitune.dataset.entries import Entry, by_key, labels_among
from calitune.dataset.params import DataParams
from calitune.dataset.units import Unit, is_drawn

LAST_RUN = "held out in the last run"
TOLERANCE = 0.4  # of data.test_fraction, by which large groups may make the draw miss it


def draw_held_out(units: Sequence[Unit], params: DataParams) -> set[str]:
    """The keys of the held-out units, which are ranked by the hash that draws them.

    If that is far too many images or too few, the groups that are nearest to the other side change
    sides. Single images never do, so that a set without groups is always drawn alike.
    """
    sizes = {unit[0].key: len({entry.content for entry in unit}) for unit in units}
    drawn = {key for key in sizes if is_drawn(key, params)}
    wanted = params.test_fraction * sum(sizes.values())
    excess = sum(sizes[key] for key in drawn) - wanted
    for sign, order in ((1, -1), (-1, 1)):  # a large group that leaves may leave too few behind
        movable = [key for key in sizes if sizes[key] > 1 and (key in drawn) == (sign > 0)]
        # A group that is larger than the whole held-out set should be the first to leave it.
        for key in sorted(movable[::order], key=lambda key: sign * sizes[key] <= wanted):
            if sign * excess > TOLERANCE * wanted and sizes[key] < 2 * abs(excess):
                drawn ^= {key}
                excess -= sign * sizes[key]
    return drawn


class Placement:
    """The split of each ranked, corrected unit, while the constraints are enforced."""

    def __init__(self, units: Sequence[Unit], splits: Sequence[str]) -> None:
        self.units, self.splits = units, list(splits)
        self.labels = [labels_among(unit) for unit in units]
        self.causes: dict[int, tuple[str, str | None]] = {}  # with the class, by unit

    def keep_each_class_in_train(self) -> None:
        """Give train a unit of each class it lacks: from val, or else the smallest held out."""
        holders = by_key((label, i) for i, labels in enumerate(self.labels) for label in labels)
        untrained = holders.keys() - self._trained().keys()

        def cost(place: int) -> tuple[int, int, int]:
            held_out = len(self.units[place]) if self.splits[place] == "test" else 0
            return held_out, -len(self.labels[place] & untrained), -place

        for label in sorted(untrained, key=lambda label: (len(holders[label]), label)):
            if label in untrained:
                place = min(holders[label], key=cost)
                self._move(place, "train", "untrained class", label)
                untrained -= self.labels[place]

    def fill(self, split: str) -> None:
        """If `split` is empty, as with tiny data, give it the smallest unit that can be spared."""
        sizes = Counter(now for now, unit in zip(self.splits, self.units, strict=True) if unit)
        if sizes[split]:
            return
        trained = self._trained()

        def is_spare(place: int) -> bool:
            if self.splits[place] == "train":
                return all(trained[label] > 1 for label in self.labels[place])
            # Validation is filled last, so it can give up its only unit.
            return self.splits[place] == "val" or sizes["test"] > 1

        spare = [place for place, unit in enumerate(self.units) if unit and is_spare(place)]
        if spare:
            place = min(spare, key=lambda p: (self.splits[p] == "test", len(self.units[p])))
            self._move(place, split, f"empty {split}")

    def findings(self, params: DataParams) -> Iterator[Facts]:
        """Name the images that were moved into or out of the held-out set, against their draw."""
        moves = []
        for place, (unit, split) in enumerate(zip(self.units, self.splits, strict=True)):
            if unit and is_drawn(unit[0].key, params) != (split == "test"):
                cause: Any
                cause, label = self.causes.get(place, ("proportion", None))
                ids = [entry.id for entry in unit]
                moves.append(
                    facts.Move(ids=ids, is_held_out=split == "test", cause=cause, label=label)
                )
        if moves:
            yield facts.HeldOutMoved(moves=moves)

    def _trained(self) -> Counter[str]:
        """How many training units have each label."""
        pairs = zip(self.labels, self.splits, strict=True)
        return Counter(label for labels, split in pairs if split == "train" for label in labels)

    def _move(self, place: int, split: str, cause: str, label: str | None = None) -> None:
        if "test" in (self.splits[place], split):
            self.causes[place] = cause, label
        self.splits[place] = split


def moved_since_last_run(entries: Sequence[Entry], cache: Cache) -> Iterator[str]:
    """Lines that name the pictures which have left or joined the held-out set.

    The cache only remembers them. No split depends on it.
    """
    before = json.loads(cache.load(LAST_RUN) or "{}")
    now = {entry.content: entry.split == "test" for entry in entries}
    cache.save(LAST_RUN, json.dumps(now).encode())
    moved = (e for e in entries if before.get(e.content, now[e.content]) != now[e.content])
    for is_held_out, some in by_key((now[entry.content], entry) for entry in moved).items():
        with_relatives = sum(entry.group is not None for entry in some)
        yield (
            f"Since the last run, {len(some):,} images moved {'into' if is_held_out else 'out of'} "
            f"the held-out set: {abridge([entry.id for entry in some], 5)}."
            + f" {with_relatives:,} of them follow their relatives."
            * bool(with_relatives)
        )
