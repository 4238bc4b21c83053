"""Seeded splits that keep related images together.

By picture or by content, each unit is drawn for the held-out set on its own, as `held_out`
explains. The rest of each class is ranked by the same hash, and cut into val | train.

By name, each class is ranked by a hash of its ids and cut into test | val | train. The proportions
are exact, but the cuts shift as images are added.

A multi-label image, like a group of several classes, is stratified by its rarest label.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from calitune.core.dataset import SPLITS
from calitune.core.errors import CalituneError, abridge
from calitune.core.facts import Facts
from calitune.dataset import facts
from calitune.dataset.census import Census
from calitune.dataset.corrections import Corrections
from calitune.dataset.entries import Entry, by_key
from calitune.dataset.held_out import Placement, draw_held_out
from calitune.dataset.params import DataParams
from calitune.dataset.units import (
    Unit,
    count_holders,
    is_drawn,
    name_of,
    ranked_units,
    strata_of,
)

Proportions = Mapping[str, float]  # of the splits that the source lacks: test, then val
SplitById = dict[str, str]


@dataclass(frozen=True)
class Splits:
    entries: list[Entry]  # not yet corrected
    findings: list[Facts] = field(default_factory=list)


def assign_splits(
    entries: Sequence[Entry],
    params: DataParams,
    corrections: Corrections | None = None,
) -> Splits:
    """Keep the user's splits, and take any that is missing out of their training images.

    `corrections` move an image only where a class or a split would be left without one.
    """
    proportions = {"test": params.test_fraction, "val": params.val_fraction}
    given = {entry.split for entry in entries}
    proportions = {split: value for split, value in proportions.items() if split not in given}
    if not proportions:
        return Splits(list(entries))
    if sum(proportions.values()) >= 1:
        raise CalituneError("data.val_fraction and data.test_fraction must add up to less than 1.")

    entries = [replace(entry, split="train") if entry.chosen else entry for entry in entries]
    units = ranked_units([e for e in entries if e.is_trainable and not e.chosen], params)
    if params.task != "multi":
        _refuse_scarce_classes(units, needed=len(proportions) + 1)
    if params.splits_by_content:
        split_of, findings = _by_content(units, proportions, params, corrections or Corrections())
    else:
        split_of, findings = _by_name(units, proportions, params), []
    return Splits([replace(e, split=split_of.get(e.id, e.split)) for e in entries], findings)


def part_scarce_groups(
    grouped: Sequence[Entry], before: Mapping[str, Entry]
) -> tuple[list[Entry], list[Facts]]:
    """Where the groups that were found leave a class too few to split, split its images singly.

    They keep their group's name, so the evaluation sees that the held-out images have relatives.
    `before` has the entries by id, as they were before they were grouped.
    """
    needed = 1 + len({"val", "test"} - {entry.split for entry in grouped})
    free = [entry for entry in grouped if entry.is_trainable and not entry.chosen]
    holders = count_holders(list(by_key((entry.key, entry) for entry in free).values()))
    scarce = {label: count for label, count in sorted(holders.items()) if count < needed}
    keys = {entry.key for entry in free if entry.label in scarce}

    def alone(entry: Entry) -> Entry:
        own = before[entry.id]
        return replace(entry, key=f"group {own.group}" if own.group else own.key)

    parted = [alone(entry) if entry.key in keys else entry for entry in grouped]
    if len({entry.key for entry in parted}) == len({entry.key for entry in grouped}):
        return list(grouped), []
    return parted, [facts.TooFewGroups(classes=scarce, needed=needed)]


def hold_out_val(entries: Sequence[Entry]) -> list[Entry]:
    """The user's validation images as the held-out set."""
    given = {entry.split for entry in entries}
    if "val" not in given or "test" in given:
        raise CalituneError(
            "data.held_out is val, which is for a source with train and val and no test. "
            "Set it to stable."
        )
    return [replace(entry, split="test") if entry.split == "val" else entry for entry in entries]


def split_choices(params: DataParams, given: set[str | None], census: Census) -> Iterator[str]:
    """How the splits came about, in words. `given` are those of the source."""
    missing = [split for split in SPLITS if split not in given]
    if params.held_out == "val":
        yield "The source's val is the held-out set. Took a new val out of train."
    elif "train" in given and missing:
        yield f"Took {' and '.join(missing)} out of train, as the source has none."
    if "test" in given:
        return
    if params.splits_by_content:
        by = "group" if census.grouped else params.split_by
        yield (
            f"Held-out images are drawn by {by}, so they stay held out and are only roughly "
            f"{100 * params.test_fraction:g}%."
        )
    elif params.split_by != "name":
        yield "data.held_out is exact, so images are split by name, and added ones can move others."
    counts = zip(census.classes, census.counts["test"], strict=True)
    absent = [repr(name) for name, count in counts if not count]
    is_random = params.splits_by_content or (missing == ["test"] and params.held_out == "stable")
    if absent and is_random:
        yield (
            f"No image of {abridge(absent)} is held out, so the held-out scores leave that out. "
            "Add images, or set data.held_out to exact, which takes some of each class."
        )


def _by_content(
    units: Sequence[Unit], proportions: Proportions, params: DataParams, corrections: Corrections
) -> tuple[SplitById, list[Facts]]:
    draws = "test" in proportions
    held_out = draw_held_out(units, params) if draws else set()
    rest = [unit for unit in units if unit[0].key not in held_out]
    of_rest = {}
    if "val" in proportions:
        of_rest["val"] = proportions["val"] / (1 - proportions.get("test", 0))
    strata = _strata(rest, params, splits=len(of_rest) + 1)
    cut = _by_id(strata, [cut_into_splits(stratum, of_rest) for stratum in strata])

    corrected = [corrections.apply(unit) for unit in units]
    placement = Placement(corrected, [cut.get(unit[0].id, "test") for unit in units])
    placement.keep_each_class_in_train()
    for split in proportions:
        placement.fill(split)
    return _by_id([units], [placement.splits]), list(placement.findings(params)) if draws else []


def _by_name(units: Sequence[Unit], proportions: Proportions, params: DataParams) -> SplitById:
    strata = _strata(units, params, splits=len(proportions) + 1)
    cuts = [cut_into_splits(stratum, proportions) for stratum in strata]
    if list(proportions) == ["test"] and params.held_out == "stable":
        # With no validation split between them, a cut that moved would move images from test to
        # train. So each unit is drawn by its own name, and a class keeps its last one to train on.
        stable = [
            ["test" if is_drawn(name_of(unit), params) else "train" for unit in stratum[:-1]]
            + ["train"]
            for stratum in strata
        ]
        if any("test" in splits for splits in stable):  # a handful of images may all miss it
            cuts = stable
    split_of = _by_id(strata, cuts)
    if params.task == "multi":
        _keep_each_label_in_train(units, split_of)
    return split_of


def _by_id(strata: Sequence[Sequence[Unit]], cuts: Sequence[Sequence[str]]) -> SplitById:
    split_of = {}
    for stratum, splits in zip(strata, cuts, strict=True):
        for unit, split in zip(stratum, splits, strict=True):
            split_of.update({entry.id: split for entry in unit})
    return split_of


def _refuse_scarce_classes(units: Sequence[Unit], needed: int) -> None:
    holders = sorted(count_holders(units).items())
    if scarce := [f"{label!r} has {count}" for label, count in holders if count < needed]:
        groups = Counter(entry.group for unit in units for entry in unit if entry.is_named)
        largest = "".join(
            f" The largest group, {g!r}, has {n:,} images." for g, n in groups.most_common(1)
        )
        raise CalituneError(
            f"a class needs {needed} {'groups' if groups else 'different images'} to be split, "
            f"and {abridge(scarce)}. Add images, or leave the class out.{largest}"
        )


def _strata(units: Sequence[Unit], params: DataParams, splits: int) -> list[list[Unit]]:
    """Group the units by their rarest label.

    In multi-label data a label may keep only a few units, because most also have a rarer one.
    Such remnants share one stratum, since their cuts would jump about as images are added.
    """
    holders = count_holders(units)
    rarest = [min(strata_of(unit), key=lambda label: (holders[label], label)) for unit in units]
    sizes = Counter(rarest)
    strata: dict[str | None, list[Unit]] = defaultdict(list)
    for unit, label in zip(units, rarest, strict=True):
        is_remnant = params.task == "multi" and sizes[label] < max(splits, holders[label] / 2)
        strata[None if is_remnant else label].append(unit)
    return list(strata.values())


def _keep_each_label_in_train(units: Sequence[Unit], split_of: SplitById) -> None:
    """For each label without a training image, move its last-ranked unit to train."""
    trained = {x for unit in units if split_of[unit[0].id] == "train" for x in strata_of(unit)}
    for unit in reversed(units):
        if strata_of(unit) - trained:
            split_of.update({entry.id: "train" for entry in unit})
            trained |= strata_of(unit)


def cut_into_splits(units: Sequence[Unit], proportions: Proportions) -> list[str]:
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
