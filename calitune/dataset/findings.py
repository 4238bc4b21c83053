"""Findings about the images: leaks between splits, and pictures that do not look right."""

import posixpath
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from statistics import median

from calitune.core.facts import Facts
from calitune.dataset import facts
from calitune.dataset.entries import PLACEHOLDERS, Entry, by_key
from calitune.dataset.pixels.images import FileProperties


def check_images(entries: Sequence[Entry], properties: Mapping[str, FileProperties]) -> list[Facts]:
    return [
        *_copies(entries, properties),
        *_group_overlaps(entries, properties),
        *_look_alikes(entries, properties),
        *_large_groups(entries),
        *_masks(entries, properties),
    ]


def check_pictures(faults: Mapping[str, str], unlike: Mapping[str, str]) -> Iterator[Facts]:
    """Findings from each id's `Picture.fault` and `Picture.unlike`."""
    for fault, ids in sorted(by_key((fault, id) for id, fault in faults.items()).items()):
        yield facts.FlatPictures(fault=fault, ids=ids)
    if unlike:
        yield facts.UnlikeFiles(reasons=dict(unlike))


def _grouped_by(entries: Sequence[Entry], key: Callable[[Entry], Hashable]) -> list[list[Entry]]:
    """The entries grouped by key, without those that have none."""
    return list(by_key((key(entry), entry) for entry in entries if key(entry)).values())


def _spans_splits(entries: Sequence[Entry]) -> bool:
    return len({entry.split for entry in entries}) > 1


def _disagree(copies: Sequence[Entry]) -> bool:
    unknown = {label for entry in copies for label in entry.unknown}
    return len({frozenset(entry.labels) - unknown for entry in copies}) > 1


def _copies(entries: Sequence[Entry], properties: Mapping[str, FileProperties]) -> Iterator[Facts]:
    copies = _grouped_by(entries, lambda entry: properties[entry.id].digest)
    if leaked := [[entry.id for entry in same] for same in copies if _spans_splits(same)]:
        yield facts.Duplicates(differ_in="split", copies=leaked)
    if disputed := [[entry.id for entry in same] for same in copies if _disagree(same)]:
        yield facts.Duplicates(differ_in="label", copies=disputed)


def _group_overlaps(
    entries: Sequence[Entry], properties: Mapping[str, FileProperties]
) -> Iterator[Facts]:
    def name(group: Sequence[Entry]) -> str:
        """The group's name or, for a DICOM patient, file names: findings go into git."""
        if all(properties[entry.id].patient is None for entry in group):
            return str(group[0].group)
        return " with ".join({entry.split: entry.id for entry in group}.values())

    groups = [g for g in _grouped_by(entries, lambda e: e.group) if any(e.is_named for e in g)]
    if leaked := [name(group) for group in groups if _spans_splits(group)]:
        yield facts.GroupOverlap(by="group", groups=leaked)
    patients = _grouped_by(entries, lambda entry: properties[entry.id].patient)
    leaked = [name(patient) for patient in patients if _spans_splits(patient)]
    if leaked and not groups and len(patients) > 1:  # anonymising may give every file one id
        yield facts.GroupOverlap(by="patient", groups=leaked)


def _look_alikes(
    entries: Sequence[Entry], properties: Mapping[str, FileProperties]
) -> Iterator[Facts]:
    """Groups in two splits that have no name, and are more than exact copies."""
    groups = [
        group
        for group in _grouped_by(entries, lambda entry: entry.group or entry.id)
        if _spans_splits(group)
        and not any(entry.is_named for entry in group)
        and len({properties[entry.id].digest for entry in group}) > 1
    ]
    if groups:
        yield facts.NearDuplicates(
            groups=[list({entry.split: entry.id for entry in each}.values()) for each in groups],
            judged=sum(entry.split != "train" for group in groups for entry in group),
            total=sum(entry.split != "train" for entry in entries),
        )


def _large_groups(entries: Sequence[Entry]) -> Iterator[Facts]:
    groups = _grouped_by(entries, lambda entry: entry.is_named and entry.group)
    usual = median(map(len, groups)) if groups else 0
    largest = min(len(entries) / 2, max(len(entries) / 5, 10 * usual))
    for group in groups:
        is_placeholder = str(group[0].group).casefold() in PLACEHOLDERS
        if len(group) > (1 if is_placeholder else largest):
            yield facts.LargeGroup(
                placeholder=group[0].group if is_placeholder else None,
                example=group[0].id,
                images=len(group),
                total=len(entries),
            )


def _masks(entries: Sequence[Entry], properties: Mapping[str, FileProperties]) -> Iterator[Facts]:
    masks = [entry.id for entry in entries if properties[entry.id].is_masklike]
    if not 0.02 < len(masks) / len(entries) < 0.9:  # a stray one, or a data set of drawings
        return
    by_folder = by_key((posixpath.dirname(id), id) for id in masks)
    yield facts.MaskLike(images=len(masks), examples=[ids[0] for ids in by_folder.values()][:5])
