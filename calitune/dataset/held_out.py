"""A held-out set that stays held out: each image is drawn by a hash of its own content or group.

Three constraints override the draw, each moving as few images as it can: copies stay together,
every class keeps a training image, and no split is empty. A finding lists the moved images.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from calitune.core.facts import Facts
from calitune.dataset import facts
from calitune.dataset.entries import by_key, labels_among
from calitune.dataset.params import DataParams
from calitune.dataset.units import Unit, is_drawn


def is_held_out(unit: Unit, params: DataParams) -> bool:
    """The majority vote of the draws of the unit's files. In a tie it is held out.

    Files with the same bytes vote once, so adding an exact copy moves nothing.
    """
    files = {(entry.key, entry.content) for entry in unit}
    drawn = sum(is_drawn(key, params) for key, _ in files)
    return 2 * drawn >= len(files)


class Placement:
    """The split of each ranked, corrected unit, while the constraints are enforced."""

    def __init__(self, units: Sequence[Unit], splits: Sequence[str]) -> None:
        self.units, self.splits = units, list(splits)
        self.labels = [labels_among(unit) for unit in units]
        self.causes: dict[int, tuple[str, list[str]]] = {}  # cause and because_of, by unit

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
            moved = [e.id for e in unit if is_drawn(e.key, params) != (split == "test")]
            if moved:
                others = [entry.id for entry in unit if entry.id not in moved]
                cause: Any
                cause, because_of = self.causes.get(place, ("copies", others))
                move = facts.Move(
                    ids=moved, is_held_out=split == "test", cause=cause, because_of=because_of
                )
                moves.append(move)
        if moves:
            yield facts.HeldOutMoved(moves=moves)

    def _trained(self) -> Counter[str]:
        """How many training units have each label."""
        pairs = zip(self.labels, self.splits, strict=True)
        return Counter(label for labels, split in pairs if split == "train" for label in labels)

    def _move(self, place: int, split: str, cause: str, *because_of: str) -> None:
        if "test" in (self.splits[place], split):
            self.causes[place] = cause, list(because_of)
        self.splits[place] = split
