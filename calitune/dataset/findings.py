"""Findings about the images: leaks between splits, and pictures that do not look right."""

import posixpath
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from statistics import median

from calitune.core.callers import caller
from calitune.core.errors import abridge
from calitune.core.records import Finding
from calitune.dataset.entries import PATIENT_ID, Entry, by_key
from calitune.dataset.pixels.images import Traits

PLACEHOLDERS = {"na", "n/a", "#n/a", "nan", "none", "null", "unknown", "missing", "-", "-1", "?"}


def check_images(entries: Sequence[Entry], traits: Mapping[str, Traits]) -> list[Finding]:
    checks = {
        "duplicates": _copies(entries, traits),
        "group_overlap": _torn_groups(entries, traits),
        "large_group": _large_groups(entries),
        "mask_like": _masks(entries, traits),
    }
    return [Finding(code, None, text) for code, messages in checks.items() for text in messages]


def check_pictures(faults: Mapping[str, str], unlike: Mapping[str, str]) -> list[Finding]:
    """Both map ids to what is the matter with their pictures."""
    findings = []
    for fault, ids in sorted(by_key((fault, id) for id, fault in faults.items()).items()):
        message = f"{len(ids):,} of the pictures came out {fault}: {abridge(ids, 5)}. Look at them."
        if caller().trains:
            message += (
                " The contact sheet shows what the model sees; for files of more than 8 bits, "
                "check data.window and data.bands."
            )
        findings.append(Finding("flat_pictures", None, message))
    if unlike:
        listed = abridge((f"{id} ({why})" for id, why in unlike.items()), 3, "; ")
        message = (
            f"{len(unlike):,} of the files are unlike the training files: {listed}. They are "
            "scored as they are, but prediction refers such files to a person."
        )
        findings.append(Finding("unlike_files", None, message))
    return findings


def _sets(entries: Sequence[Entry], key: Callable[[Entry], Hashable]) -> list[list[Entry]]:
    """The entries that share a key, among those that have one."""
    return list(by_key((key(entry), entry) for entry in entries if key(entry)).values())


def _spans_splits(entries: Sequence[Entry]) -> bool:
    return len({entry.split for entry in entries}) > 1


def _disagree(copies: Sequence[Entry]) -> bool:
    unknown = {label for entry in copies for label in entry.unknown}
    return len({frozenset(entry.labels) - unknown for entry in copies}) > 1


def _copies(entries: Sequence[Entry], traits: Mapping[str, Traits]) -> Iterator[str]:
    def listed(sets: Sequence[Sequence[Entry]]) -> str:
        return abridge((abridge((entry.id for entry in same), 4, " = ") for same in sets), 20, "; ")

    copies = _sets(entries, lambda entry: traits[entry.id].digest)
    if leaked := [same for same in copies if _spans_splits(same)]:
        yield f"The same picture is in two splits, which flatters the scores: {listed(leaked)}."
    if disputed := [same for same in copies if _disagree(same)]:
        yield f"The same picture has two labels, so one is wrong: {listed(disputed)}."


def _torn_groups(entries: Sequence[Entry], traits: Mapping[str, Traits]) -> Iterator[str]:
    def name(group: Sequence[Entry]) -> str:
        """Findings go into git, so a DICOM patient is named by files, never by their id."""
        if all(traits[entry.id].patient is None for entry in group):
            return str(group[0].group)
        return " with ".join({entry.split: entry.id for entry in group}.values())

    groups = _sets(entries, lambda entry: entry.group)
    if torn := [name(group) for group in groups if _spans_splits(group)]:
        yield (
            f"Your splits put images of one group in two splits, which flatters the scores: "
            f"{abridge(torn)}. To split by group, set data.split_column to null for a table, or "
            "data.layout to any/class for class folders, with an any/ for each level above them."
        )
    patients = _sets(entries, lambda entry: traits[entry.id].patient)
    torn = [name(patient) for patient in patients if _spans_splits(patient)]
    if torn and not groups and len(patients) > 1:  # anonymising may give every file one id
        yield (
            f"DICOM files of one patient are in two splits, which flatters the scores: "
            f"{abridge(torn, 3)}. With data.group_column: {PATIENT_ID}, calitune splits by patient."
        )


def _large_groups(entries: Sequence[Entry]) -> Iterator[str]:
    groups = _sets(entries, lambda entry: entry.group)
    usual = median(map(len, groups)) if groups else 0
    largest = min(len(entries) / 2, max(len(entries) / 5, 10 * usual))
    for group in groups:
        is_placeholder = str(group[0].group).casefold() in PLACEHOLDERS
        if len(group) > (1 if is_placeholder else largest):
            name = repr(group[0].group) if is_placeholder else f"of {group[0].id}"
            yield (
                f"The group {name} holds {len(group):,} of {len(entries):,} images, which count "
                "as one patient or scene. If it stands for no group, empty those cells of "
                "data.group_column."
            )


def _masks(entries: Sequence[Entry], traits: Mapping[str, Traits]) -> Iterator[str]:
    masks = [entry.id for entry in entries if traits[entry.id].is_masklike]
    if not 0.02 < len(masks) / len(entries) < 0.9:  # a stray one, or a data set of drawings
        return
    by_folder = by_key((posixpath.dirname(id), id) for id in masks)
    examples = [ids[0] for ids in by_folder.values()][:5]
    yield (
        f"{len(masks):,} images look like masks, with a few flat colours on black, unlike the "
        f"others: {', '.join(examples)} and so on. Leave masks out with data.exclude, such as "
        "[masks] for folders or ['*_mask*'] for files."
    )
