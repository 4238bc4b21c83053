"""What a source lists, whichever kind it is."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from calitune.records.dataset import Skipped
from calitune.records.findings import Finding

PATIENT_ID = "PatientID"  # as data.group_column, where no table has such a column

_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout"], "test"),
}


@dataclass(frozen=True, slots=True)
class Entry:
    """One labelled image, not yet decoded."""

    id: str
    image: Path | np.ndarray  # a file, or a row of an array that is mapped from disk
    label: str
    split: str | None = None  # None until calitune chooses, unless the user has
    group: str | None = None
    subgroups: tuple[str, ...] = ()  # its cells in data.subgroup_columns
    fold: int | None = None


@dataclass
class Listing:
    entries: list[Entry] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    class_names: list[str] | None = None  # in order, where the source numbers its classes


def split_named(name: str) -> str | None:
    """The split that a name such as `Training`, `valid` or `seg_test` stands for, if any."""
    words = re.findall("[a-z]+", name.lower())
    splits = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def of_split(split: str, entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.split == split]


def tidy(label: str) -> str:
    """Drop the differences that nobody can see."""
    return unicodedata.normalize("NFC", " ".join(label.split()))
