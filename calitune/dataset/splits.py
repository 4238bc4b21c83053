"""Seeded, stratified splits that keep groups and copies together.

Each class is ranked by a hash and cut into test | val | train. An image's rank depends on nothing
but its own name, and validation lies between the other two, so a few added images can nudge an
old one into or out of validation, but not from training into the held-out set or back.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from calitune.core.errors import CalituneError
from calitune.dataset.entries import Entry, some
from calitune.params.data import DataParams

Unit = list[Entry]  # images that must share a split


def assign_splits(
    entries: Sequence[Entry], digests: Mapping[str, bytes], params: DataParams
) -> list[Entry]:
    """Keep the user's splits, and take any that is missing out of their training images.

    `digests` maps ids to a hash of their pixels, by which copies are known.
    """
    shares = {"test": params.test_fraction, "val": params.val_fraction}
    given = {entry.split for entry in entries}
    shares = {split: share for split, share in shares.items() if split not in given}
    if not shares:
        return list(entries)
    if sum(shares.values()) >= 1:
        raise CalituneError("data.val_fraction and data.test_fraction must add up to less than 1.")

    units = _units([entry for entry in entries if entry.split in (None, "train")], digests)
    units.sort(key=lambda unit: rank(_name(unit), params.split_seed))
    chosen = {}
    for stratum in _strata(units, splits=len(shares) + 1):
        for unit, split in zip(stratum, _cut(stratum, shares), strict=True):
            chosen.update({entry.id: split for entry in unit})
    return [replace(entry, split=chosen.get(entry.id, entry.split)) for entry in entries]


def rank(name: str, seed: int) -> bytes:
    return hashlib.sha256(f"{seed}:{name}".encode()).digest()


def _units(entries: Sequence[Entry], digests: Mapping[str, bytes]) -> list[Unit]:
    """Join images that share a group or their pixels, also through a chain of such links."""
    leaders = list(range(len(entries)))

    def leader(row: int) -> int:
        while leaders[row] != row:
            leaders[row] = leaders[leaders[row]]
            row = leaders[row]
        return row

    first_with: dict[Hashable, int] = {}
    for row, entry in enumerate(entries):
        for link in filter(None, (entry.group, digests.get(entry.id))):
            leaders[leader(row)] = leader(first_with.setdefault(link, row))
    units = defaultdict(list)
    for row, entry in enumerate(entries):
        units[leader(row)].append(entry)
    return list(units.values())


def _name(unit: Unit) -> str:
    """A name that lasts as the unit grows: its group's, or else `a.png` before `a copy.png`."""
    names = [entry.group for entry in unit if entry.group] or [entry.id for entry in unit]
    return min(names, key=lambda name: (len(name), name))


def _strata(units: Sequence[Unit], splits: int) -> Iterable[list[Unit]]:
    """The units by class. One of several classes counts for its rarest, which needs it most."""
    counts = Counter(label for unit in units for label in {entry.label for entry in unit})
    if scarce := [f"{label!r} has {n}" for label, n in sorted(counts.items()) if n < splits]:
        grouped = any(entry.group for unit in units for entry in unit)
        raise CalituneError(
            f"a class needs {splits} {'groups' if grouped else 'different images'} to be split, "
            f"and {some(scarce)}. Add images, or leave the class out."
        )
    strata = defaultdict(list)
    for unit in units:
        _, rarest = min((counts[entry.label], entry.label) for entry in unit)
        strata[rarest].append(unit)
    return strata.values()


def _cut(units: Sequence[Unit], shares: Mapping[str, float]) -> list[str]:
    """Each unit's split. Shares count images; training is the first to be sure of a unit."""
    sizes = np.array([len(unit) for unit in units])
    middles = (sizes.cumsum() - sizes / 2) / sizes.sum()
    ends = np.searchsorted(middles, np.cumsum(list(shares.values())))
    splits: list[str] = []
    for done, (split, end) in enumerate(zip(shares, ends, strict=True)):
        latest = len(units) - (len(shares) - done)  # leaves a unit for each split still to come
        splits += [split] * (min(max(end, len(splits) + 1), latest) - len(splits))
    return splits + ["train"] * (len(units) - len(splits))
