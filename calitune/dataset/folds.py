"""Cross-validation folds over the training and validation images together.

As in StratifiedGroupKFold, classes are spread evenly and a unit (a group, or a set of copies) stays
in one fold. Held-out images play no part, and images chosen for labelling train in every fold.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calitune.core.errors import CalituneError, abridge
from calitune.core.split import NO_FOLD
from calitune.dataset.entries import Entry, by_key, labels_among, of_split
from calitune.dataset.params import DataParams
from calitune.dataset.units import ranked_units

AUTO_FOLDS = 3  # each costs a whole fine-tune, and five calibrate no better
ENOUGH_VALIDATION = 200  # rows or groups
ATTEMPTS = 20  # orders to try, since greedy assignment can fail on groups of mixed classes


@dataclass(frozen=True)
class Folds:
    entries: list[Entry]  # each training and validation image has a fold, which the audit uses too
    count: int  # 0 where the run does not cross-validate
    choice: str  # in words


def assign_folds(entries: Sequence[Entry], params: DataParams, own_val: bool) -> Folds:
    """Give each image a fold, and resolve data.folds. `own_val`: the user made the val split."""
    pool = [entry for entry in entries if entry.split != "test" and not entry.chosen]
    chosen = [entry for entry in entries if entry.chosen]
    units = ranked_units(pool, params)
    asked = 0 if params.folds == "auto" else params.folds
    if asked > len(units):
        raise CalituneError(
            f"data.folds is {asked}, and there are only {len(units)} groups or different images "
            "to train and validate on. Lower it."
        )
    count = asked or min(AUTO_FOLDS, len(units))
    contents = [Counter(label for entry in unit for label in entry.strata) for unit in units]
    folds, confined = _stratified(contents, count, params.split_seed)
    if params.splits_by_content:
        folds = _contiguous(contents, folds)
    confined = sorted(set(confined) - labels_among(chosen))  # which train in every fold
    if params.task == "multi":
        confined = []  # one rare label is no reason to give up the others' folds
    if asked and confined:
        raise CalituneError(
            f"data.folds is {asked}, and all images of {abridge(map(repr, confined))} fall in one "
            "fold, which leaves none to train on. A class needs two groups or different images "
            "that are not held out: add some, or set data.folds to 0."
        )

    fold_of = {entry.id: fold for unit, fold in zip(units, folds, strict=True) for entry in unit}
    fold_of |= {entry.id: NO_FOLD for entry in chosen}
    entries = [replace(entry, fold=fold_of.get(entry.id)) for entry in entries]
    if params.folds != "auto":
        return Folds(entries, asked, f"folds: {asked}")
    if own_val:
        return Folds(entries, 0, "folds: 0 (auto, as the source has its own validation split)")
    independent = len({entry.group or entry.id for entry in of_split("val", entries)})
    size = f"{independent:,} {'groups' if independent < len(of_split('val', pool)) else 'images'}"
    if independent >= ENOUGH_VALIDATION:
        return Folds(entries, 0, f"folds: 0 (auto, as validation has {size})")
    if confined:
        names = abridge(map(repr, confined))
        return Folds(entries, 0, f"folds: 0 (auto, as {names} would fall in one fold)")
    choice = f"folds: {count} (auto, as validation has only {size}); train and val are pooled"
    return Folds(entries, count, choice)


def _contiguous(units: Sequence[Counter[str]], folds: Sequence[int]) -> list[int]:
    """Swap folds among units with the same classes, so that each fold is a contiguous range.

    An added image then moves only the units at the ends of ranges. Round-robin would move most.
    """
    alike = by_key((frozenset(unit.items()), index) for index, unit in enumerate(units))
    swapped = list(folds)
    for indices in alike.values():
        for index, fold in zip(indices, sorted(folds[index] for index in indices), strict=True):
            swapped[index] = fold
    return swapped


def _stratified(
    units: Sequence[Counter[str]], count: int, seed: int
) -> tuple[list[int], list[str]]:
    """Each unit's fold, and the classes that could not be spread over two folds or more."""
    holders = Counter(label for unit in units for label in unit)
    in_one_unit = sum(held == 1 for held in holders.values())

    def priority(index: int) -> tuple[int, str, int]:
        """Rare classes go first, and large units, while there is still room to even things out."""
        return *min((holders[label], label) for label in units[index]), -units[index].total()

    order = sorted(range(len(units)), key=priority)
    random = np.random.default_rng(seed)
    for _ in range(ATTEMPTS):
        folds, confined = _assign_greedily(units, order, count)
        if len(confined) == in_one_unit:
            break
        order = random.permutation(len(units)).tolist()
    return folds, confined


def _assign_greedily(
    units: Sequence[Counter[str]], order: Sequence[int], count: int
) -> tuple[list[int], list[str]]:
    """Put each unit, in `order`, into the fold that has the smallest proportion of its classes."""
    totals = Counter(label for unit in units for label in unit.elements())
    held = {label: np.zeros(count) for label in sorted(totals)}  # its images in each fold
    sizes = np.zeros(count)
    folds = [0] * len(units)
    for index in order:
        unit = units[index]
        crowding = sum(held[label] * images / totals[label] ** 2 for label, images in unit.items())
        folds[index] = fold = int(np.lexsort(np.array([sizes, crowding]))[0])  # ties: the smallest
        sizes[fold] += unit.total()
        for label, images in unit.items():
            held[label][fold] += images
    return folds, [label for label, spread in held.items() if np.count_nonzero(spread) == 1]
