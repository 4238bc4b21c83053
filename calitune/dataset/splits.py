"""Seeded, stratified splits that keep groups and copies together.

Each class is ranked by a hash and cut into test | val | train. An image's rank depends on nothing
but its own name, and validation lies between the other two, so a few added images can nudge an
old one into or out of validation, but not from training into the held-out set or back.

An image of several labels, like a group of several classes, is ranked with the rarest of them.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from calitune.core.errors import CalituneError, abridge
from calitune.dataset.entries import Entry
from calitune.dataset.params import DataParams

Unit = list[Entry]  # images that must share a split


def assign_splits(
    entries: Sequence[Entry], digests: Mapping[str, bytes], params: DataParams
) -> list[Entry]:
    """Keep the user's splits, and take any that is missing out of their training images.

    `digests` maps ids to a hash of their pixels, by which copies are known.
    """
    proportions = {"test": params.test_fraction, "val": params.val_fraction}
    given = {entry.split for entry in entries}
    proportions = {split: value for split, value in proportions.items() if split not in given}
    if not proportions:
        return list(entries)
    if sum(proportions.values()) >= 1:
        raise CalituneError("data.val_fraction and data.test_fraction must add up to less than 1.")

    trainable = [entry for entry in entries if entry.is_trainable]
    units = ranked_units(trainable, digests, params.split_seed)
    holders = Counter(label for unit in units for label in _strata_of(unit))
    stratify = _label_strata if params.task == "multi" else _class_strata
    strata = stratify(units, holders, splits=len(proportions) + 1)
    cuts = [_cut(stratum, proportions) for stratum in strata]
    if list(proportions) == ["test"] and params.held_out == "stable":
        stable = [
            _cut_by_rank(stratum, proportions["test"], params.split_seed) for stratum in strata
        ]
        if any("test" in splits for splits in stable):  # a handful of images may all miss it
            cuts = stable

    chosen = {}
    for stratum, splits in zip(strata, cuts, strict=True):
        for unit, split in zip(stratum, splits, strict=True):
            chosen.update({entry.id: split for entry in unit})
    if params.task == "multi":
        _keep_each_label_in_train(units, chosen)
    return [replace(entry, split=chosen.get(entry.id, entry.split)) for entry in entries]


def hold_out_val(entries: Sequence[Entry]) -> list[Entry]:
    """The user's validation images as the held-out set."""
    given = {entry.split for entry in entries}
    if "val" not in given or "test" in given:
        raise CalituneError(
            "data.held_out is val, which is for a source with train and val and no test. "
            "Set it to stable."
        )
    return [replace(entry, split="test") if entry.split == "val" else entry for entry in entries]


def ranked_units(entries: Sequence[Entry], digests: Mapping[str, bytes], seed: int) -> list[Unit]:
    return sorted(_units(entries, digests), key=lambda unit: rank(_name(unit), seed))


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


def _strata_of(unit: Unit) -> set[str]:
    return {label for entry in unit for label in entry.strata}


def _rarest(unit: Unit, holders: Counter[str]) -> str:
    """The class that needs this unit most."""
    return min(_strata_of(unit), key=lambda label: (holders[label], label))


def _class_strata(units: Sequence[Unit], holders: Counter[str], splits: int) -> list[list[Unit]]:
    if scarce := [f"{label!r} has {n}" for label, n in sorted(holders.items()) if n < splits]:
        groups = Counter(entry.group for unit in units for entry in unit if entry.group)
        largest = "".join(
            f" The largest group, {g!r}, has {n:,} images." for g, n in groups.most_common(1)
        )
        raise CalituneError(
            f"a class needs {splits} {'groups' if groups else 'different images'} to be split, "
            f"and {abridge(scarce)}. Add images, or leave the class out.{largest}"
        )
    strata = defaultdict(list)
    for unit in units:
        strata[_rarest(unit, holders)].append(unit)
    return list(strata.values())


def _label_strata(units: Sequence[Unit], holders: Counter[str], splits: int) -> list[list[Unit]]:
    """What rarer labels leave of a label may be a few units, whose cuts would jump about as
    images are added. Such remnants share one stratum."""
    rarest = [_rarest(unit, holders) for unit in units]
    sizes = Counter(rarest)
    strata: dict[str | None, list[Unit]] = defaultdict(list)
    for unit, label in zip(units, rarest, strict=True):
        is_remnant = sizes[label] < max(splits, holders[label] / 2)
        strata[None if is_remnant else label].append(unit)
    return list(strata.values())


def _keep_each_label_in_train(units: Sequence[Unit], chosen: dict[str, str]) -> None:
    """A label that the cuts left no training image gets its highest-ranked unit."""
    trained = {x for unit in units if chosen[unit[0].id] == "train" for x in _strata_of(unit)}
    for unit in reversed(units):
        if _strata_of(unit) - trained:
            chosen.update({entry.id: "train" for entry in unit})
            trained |= _strata_of(unit)


def _cut(units: Sequence[Unit], proportions: Mapping[str, float]) -> list[str]:
    """Each unit's split. Proportions count images, and every split gets a unit, training first."""
    sizes = np.array([len(unit) for unit in units])
    middles = (sizes.cumsum() - sizes / 2) / sizes.sum()  # of each unit, from 0 to 1
    asked_ends = np.searchsorted(middles, np.cumsum(list(proportions.values())))

    splits: list[str] = []
    splits_to_come = len(proportions)  # after this one, counting train
    for split, asked_end in zip(proportions, asked_ends, strict=True):
        start = len(splits)
        end = max(asked_end, start + 1)  # at least one unit
        end = min(end, len(units) - splits_to_come)  # and one left for each of the others
        splits += [split] * (end - start)
        splits_to_come -= 1
    return splits + ["train"] * (len(units) - len(splits))


def _cut_by_rank(units: Sequence[Unit], proportion: float, seed: int) -> list[str]:
    """Hold out the units whose own rank is low, whatever other units there are.

    With no validation split between them, a cut that moved would move images from test to train.
    """
    lowest_in_train = int(proportion * 2**256).to_bytes(32)
    splits = ["test" if rank(_name(unit), seed) < lowest_in_train else "train" for unit in units]
    return [*splits[:-1], "train"]  # a class must keep a unit to train on
