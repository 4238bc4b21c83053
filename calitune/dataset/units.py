"""Units, the images that must share a split and a fold, and the seeded hashes that order them."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from calitune.dataset.entries import Entry, by_key
from calitune.dataset.params import DataParams

Unit = list[Entry]


def rank(name: str, seed: int) -> bytes:
    return hashlib.sha256(f"{seed}:{name}".encode()).digest()


def is_drawn(key: str, params: DataParams) -> bool:
    """Whether the hash of an `Entry.key` holds it out. No label or other image affects that."""
    return int.from_bytes(rank(key, params.split_seed)) < params.test_fraction * 2**256


def ranked_units(
    entries: Sequence[Entry], digests: Mapping[str, bytes], params: DataParams
) -> list[Unit]:
    """The units, shuffled by a seeded hash. `digests` (of pixels, by id) identify copies."""
    name = _least_key if params.splits_by_content else shortest_name
    return sorted(_units(entries, digests), key=lambda unit: rank(name(unit), params.split_seed))


def strata_of(unit: Unit) -> set[str]:
    return {label for entry in unit for label in entry.strata}


def count_holders(units: Sequence[Unit]) -> Counter[str]:
    """How many units have each class."""
    return Counter(label for unit in units for label in strata_of(unit))


def _units(entries: Sequence[Entry], digests: Mapping[str, bytes]) -> list[Unit]:
    """The connected components, by union-find, of images linked by a group or equal pixels."""
    parents = list(range(len(entries)))

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    first_with: dict[Hashable, int] = {}
    for row, entry in enumerate(entries):
        for link in filter(None, (entry.group, digests.get(entry.id))):
            parents[root(row)] = root(first_with.setdefault(link, row))
    return list(by_key((root(row), entry) for row, entry in enumerate(entries)).values())


def _least_key(unit: Unit) -> str:
    return min(entry.key for entry in unit)


def shortest_name(unit: Unit) -> str:
    """The unit's shortest group name, or else id, which survives adding `a copy.png` to `a.png`."""
    names = [entry.group for entry in unit if entry.group] or [entry.id for entry in unit]
    return min(names, key=lambda name: (len(name), name))
