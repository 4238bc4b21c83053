"""Which unlabelled images may be learnt from, and which split an answered one joins.

Whether an image is held out is settled before it has a label, so no answer can change that. Images
chosen by active learning are a biased sample, so only random picks validate or are held out.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from calitune.dataset.corrections import CHOSEN, Corrections
from calitune.dataset.entries import Entry, Skipped, by_key, labels_among, of_split
from calitune.dataset.params import DataParams
from calitune.dataset.splits import cut_into_splits
from calitune.dataset.units import count_holders, is_drawn, ranked_units, strata_of


@dataclass(frozen=True)
class Placed:
    entries: list[Entry]  # every image that has a label, the source's first
    unused: list[Skipped]  # answers that no split can take


def tie_to_splits(
    unlabelled: Sequence[Entry],
    source: Sequence[Entry],
    near_test: Collection[str],
    params: DataParams,
    draws: bool,
) -> list[Entry]:
    """Give each unlabelled image the split of its relatives in the source, if it has any.

    `near_test` are the ids of those whose relatives the user held out. If calitune `draws` the
    held-out set, the others may be held out too. The rest have no split yet.
    """
    by_group = by_key((entry.group, entry.split) for entry in source if entry.group)

    def split_of(entry: Entry) -> str | None:
        tied = by_group.get(entry.group or "", [])
        if entry.id in near_test or (draws and not tied and is_drawn(entry.key, params)):
            return "test"
        return next((split for split in ("test", "val", "train") if split in tied), None)

    return [replace(entry, split=split_of(entry)) for entry in unlabelled]


def still_unlabelled(
    unlabelled: Sequence[Entry], source: Sequence[Entry], corrections: Corrections
) -> list[Entry]:
    """One of each picture that has no label and no answer, whether or not it would be held out."""
    answered = (entry for entry in unlabelled if entry.id in corrections.cells)
    done = {entry.content for entry in (*source, *answered)}
    copies = by_key((entry.content, entry) for entry in unlabelled)
    return [same[0] for content, same in copies.items() if content not in done]


def validating_proportion(params: DataParams, has_source: bool, own_val: bool) -> float:
    """The proportion that joins val, of the random answers that are not held out.

    It is 1 where the source has images to train on and there is no cross-validation.
    """
    if has_source and (params.folds == 0 or (own_val and params.folds == "auto")):
        return 1.0
    return min(1.0, params.val_fraction / (1 - params.test_fraction))


def place_answers(
    source: Sequence[Entry],
    unlabelled: Sequence[Entry],
    corrections: Corrections,
    params: DataParams,
    own_val: bool,
) -> Placed:
    """Correct the already split `source`, and split the answers for `tie_to_splits`' images."""
    answers = corrections.answered(unlabelled)
    units = ranked_units([e for e in answers if not e.chosen and not e.split], params)
    proportion = validating_proportion(params, bool(source), own_val)
    splits = ["val"] * len(units)
    if proportion < 1 and units:
        splits = cut_into_splits(units, {"val": proportion})
    split_of = {e.id: split for unit, split in zip(units, splits, strict=True) for e in unit}
    answers = [replace(entry, split=split_of.get(entry.id, entry.split)) for entry in answers]

    # A chosen image stays one, also once its label has been copied into the source's table.
    chosen = {id for id, picked in corrections.picked.items() if picked == CHOSEN}
    entries = [
        replace(entry, chosen=True) if entry.id in chosen else entry
        for entry in [*corrections.apply(source), *answers]
    ]
    new_classes = labels_among(entries) - labels_among(source) if params.task != "multi" else set()
    entries = _with_rare_classes_in_train(entries, new_classes, params)
    return _without_unusable(entries, new_classes)


def _with_rare_classes_in_train(
    entries: Sequence[Entry], classes: Collection[str], params: DataParams
) -> list[Entry]:
    """Mark a unit as chosen, so that it always trains, for each class too rare to be split."""
    if not classes:
        return list(entries)
    pool = [entry for entry in entries if entry.split != "test"]
    units = ranked_units(pool, params)
    holders, trained = count_holders(units), labels_among(of_split("train", pool))
    lacking = {name for name in classes if holders[name] == 1 or name not in trained}
    lacking -= labels_among(entry for entry in pool if entry.chosen)
    train_only = set()
    for unit in units:
        train_only |= {entry.id for entry in unit if entry.label in lacking}
        lacking -= strata_of(unit)
    return [replace(entry, chosen=True) if entry.id in train_only else entry for entry in entries]


def _without_unusable(entries: Sequence[Entry], new_classes: Collection[str]) -> Placed:
    of_unchosen = {entry.content for entry in entries if not entry.chosen}
    kept, unused = [], []
    for entry in entries:
        if not entry.chosen:
            kept.append(entry)
        elif entry.split == "test":
            unused.append(Skipped(entry.id, "held out, and so to be labelled only when drawn"))
        elif entry.content in of_unchosen:
            unused.append(Skipped(entry.id, "a chosen copy of an image that has a label"))
        else:
            kept.append(replace(entry, split="train"))
    waiting = set(new_classes) - labels_among(of_split("train", kept))
    unused += [
        Skipped(entry.id, "until its class has a training image")
        for entry in kept
        if entry.label in waiting
    ]
    return Placed([entry for entry in kept if entry.label not in waiting], unused)
