"""Which unlabelled images may be learnt from, and which split an answered one joins.

Whether an image is held out is settled before it has a label, so no answer can change that. Images
chosen by active learning are a biased sample, so only random picks validate or are held out.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from calitune.core.split import Pictures
from calitune.dataset.corrections import CHOSEN, Corrections
from calitune.dataset.entries import Entry, Skipped, by_key, labels_among, of_split
from calitune.dataset.held_out import is_held_out
from calitune.dataset.params import DataParams
from calitune.dataset.splits import cut_into_splits
from calitune.dataset.units import count_holders, ranked_units, strata_of

Digests = Mapping[str, bytes]  # from ids to a hash of their pixels, by which copies are known


@dataclass(frozen=True)
class Placed:
    entries: list[Entry]  # every image that has a label, the source's first
    unused: list[Skipped]  # answers that no split can take


def tie_to_splits(
    unlabelled: Sequence[Entry],
    source: Sequence[Entry],
    digests: Digests,
    params: DataParams,
    draws: bool,
) -> list[Entry]:
    """Give each unlabelled image the split of its group or its copy in the source, if it has one.

    If calitune `draws` the held-out set, the others may be held out. The rest have no split yet.
    """
    split_of: dict[str, str | None] = {}
    for unit in ranked_units([*source, *unlabelled], digests, params):
        tied = {entry.split for entry in unit if entry.split}
        if not tied and draws and is_held_out(unit, params):
            tied = {"test"}
        split = next((split for split in ("test", "val", "train") if split in tied), None)
        split_of |= {entry.id: split for entry in unit}
    return [replace(entry, split=split_of[entry.id]) for entry in unlabelled]


def copies_of_held_out(entries: Sequence[Entry], pictures: Pictures) -> dict[str, str]:
    """From the id of each resized or recompressed copy to that of its held-out original."""
    from calitune.dataset.thumbnails import copies_of  # SciPy, which most runs do without

    held_out = [row for row, entry in enumerate(entries) if entry.split == "test"]
    pairs = ((entries[own], entries[copy]) for own, copy in copies_of(held_out, pictures))
    return {copy.id: own.id for own, copy in pairs if copy.split != "test"}


def still_unlabelled(
    unlabelled: Sequence[Entry], source: Sequence[Entry], digests: Digests, corrections: Corrections
) -> list[Entry]:
    """One of each picture that has no label and no answer, whether or not it would be held out."""
    done = {digests.get(id) for id in (*(entry.id for entry in source), *corrections.cells)}
    copies = by_key((digests[entry.id], entry) for entry in unlabelled)
    return [same[0] for digest, same in copies.items() if digest not in done]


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
    digests: Digests,
    corrections: Corrections,
    params: DataParams,
    own_val: bool,
) -> Placed:
    """Correct the already split `source`, and split the answers for `tie_to_splits`' images."""
    answers = corrections.answered(unlabelled)
    units = ranked_units([e for e in answers if not e.chosen and not e.split], digests, params)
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
    entries = _with_rare_classes_in_train(entries, new_classes, digests, params)
    return _without_unusable(entries, new_classes, digests)


def _with_rare_classes_in_train(
    entries: Sequence[Entry], classes: Collection[str], digests: Digests, params: DataParams
) -> list[Entry]:
    """Mark a unit as chosen, so that it always trains, for each class too rare to be split."""
    if not classes:
        return list(entries)
    pool = [entry for entry in entries if entry.split != "test"]
    units = ranked_units(pool, digests, params)
    holders, trained = count_holders(units), labels_among(of_split("train", pool))
    lacking = {name for name in classes if holders[name] == 1 or name not in trained}
    lacking -= labels_among(entry for entry in pool if entry.chosen)
    train_only = set()
    for unit in units:
        train_only |= {entry.id for entry in unit if entry.label in lacking}
        lacking -= strata_of(unit)
    return [replace(entry, chosen=True) if entry.id in train_only else entry for entry in entries]


def _without_unusable(
    entries: Sequence[Entry], new_classes: Collection[str], digests: Digests
) -> Placed:
    of_unchosen = {digests[entry.id] for entry in entries if not entry.chosen}
    kept, unused = [], []
    for entry in entries:
        if not entry.chosen:
            kept.append(entry)
        elif entry.split == "test":
            unused.append(Skipped(entry.id, "held out, and so to be labelled only when drawn"))
        elif digests[entry.id] in of_unchosen:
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
