"""Units, the images that must share a split and a fold, and the seeded hashes that order them."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence

from calitune.dataset.entries import Entry, by_key
from calitune.dataset.params import DataParams

Unit = list[Entry]  # a group, or an image without relatives: the images that have one `key`
# In the name of a subject that was found inside one folder, this comes before that folder. The draw
# ignores the folder, so it stays the same if more images show that the name holds across folders.
INSIDE = "\x1f"


def rank(name: str, seed: int) -> bytes:
    return hashlib.sha256(f"{seed}:{name}".encode()).digest()


def _draw(key: str, params: DataParams) -> bytes:
    return rank(key.partition(INSIDE)[0], params.split_seed)


def is_drawn(key: str, params: DataParams) -> bool:
    """Whether the hash of an `Entry.key` holds it out. No label or other image affects that."""
    return int.from_bytes(_draw(key, params)) < params.test_fraction * 2**256


def ranked_units(entries: Sequence[Entry], params: DataParams) -> list[Unit]:
    """The units, shuffled by a seeded hash of their keys or their names."""

    def place(unit: Unit) -> tuple[bytes, bytes]:
        name = unit[0].key if params.splits_by_content else name_of(unit)
        return _draw(name, params), rank(name, params.split_seed)

    return sorted(by_key((entry.key, entry) for entry in entries).values(), key=place)


def strata_of(unit: Unit) -> set[str]:
    return {label for entry in unit for label in entry.strata}


def count_holders(units: Sequence[Unit]) -> Counter[str]:
    """How many units have each class."""
    return Counter(label for unit in units for label in strata_of(unit))


def name_of(unit: Unit) -> str:
    return unit[0].group or unit[0].id


def shortest(names: Iterable[str]) -> str:
    """The shortest name, which stays so when `a copy.png` joins `a.png`. "" if there is none."""
    return min(names, key=lambda name: (len(name), name), default="")
