"""A held-out set that stays held out: each image is drawn by a hash of its own content or group.

Three things overrule the draw, and each moves as few images as it can: copies stay together,
every class keeps a training image, and no split is empty. A finding names what they moved.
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
    """Where the draws of copies differ, the fewer files yield. In a tie the unit is held out.

    A further copy of the same bytes has no vote, so it moves nothing.
    """
    files = {(entry.key, entry.content) for entry in unit}
    drawn = sum(is_drawn(key, params) for key, _ in files)
    return 2 * drawn >= len(files)


class Placement:
    """Ranked units, with their corrected labels, and the split of each as it is mended."""

    def __init__(self, units: Sequence[Unit], splits: Sequence[str]) -> None:
        self.units, self.splits = units, list(splits)
        self.labels = [labels_among(unit) for unit in units]
        self.causes: dict[int, tuple[str, list[str]]] = {}  # by place; as a `Move` has them

    def keep_each_class_in_train(self) -> None:
        """Validation gives a unit if it can, and else the held-out set gives its smallest."""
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
        """A handful of images may leave a split empty. It gets the smallest unit that is spare."""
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
        """Name the images that are not where their own draw puts them."""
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
