"""What a source lists, whichever kind it is: its images, their labels, and what is left out."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from calitune.core.errors import CalituneError, abridge, printable
from calitune.core.facts import Facts
from calitune.core.task import JOINER, UNKNOWN, TaskName
from calitune.dataset.facts import Options
from calitune.dataset.params import DataParams
from calitune.dataset.pixels.formats import Source

PATIENT_ID = "PatientID"  # as data.group_column, where no table has such a column
PLACEHOLDERS = {"na", "n/a", "#n/a", "nan", "none", "null", "unknown", "missing", "-", "-1", "?"}

_NEGATIONS = {"not", "no", "non", "never", "without", "excluded", "unused"}
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout"], "test"),
}

Key = TypeVar("Key")
Item = TypeVar("Item")


@dataclass(frozen=True)
class Relabelled:
    id: str
    old: str
    new: str


@dataclass(frozen=True)
class Skipped:
    id: str
    reason: str


@dataclass(frozen=True, slots=True)
class Entry:
    """One image, not yet decoded."""

    id: str
    image: Source  # a file, a row of an array that is mapped from disk, or a DataFrame's cell
    labels: tuple[str, ...]  # those that it has: just one, unless the task is multi-label
    split: str | None = None  # None until calitune chooses, unless the user has
    group: str | None = None
    subgroups: tuple[str, ...] = ()  # its cells in data.subgroup_columns
    fold: int | None = None
    unknown: tuple[str, ...] = ()  # the labels that it may or may not have
    content: str = ""  # the digest of its picture, once that is read
    key: str = ""  # what is hashed to split it; related images have the same
    chosen: bool = False  # not picked at random, so it only trains: never validation or held out

    @property
    def is_named(self) -> bool:
        """Whether it is drawn by the name of its subject, and not by a picture."""
        return self.key.startswith("group ")

    @property
    def label(self) -> str:
        """Its class, or all its labels as one text."""
        return JOINER.join(self.labels)

    @property
    def strata(self) -> tuple[str, ...]:
        """The labels to stratify on. Having no label is a stratum too."""
        return self.labels or ("",)

    @property
    def is_trainable(self) -> bool:
        """Whether it is, or may become, a training image."""
        return self.split in (None, "train")

    def renamed(self, new_name: Callable[[str], str]) -> "Entry":
        labels = tuple(dict.fromkeys(map(new_name, self.labels)))
        return replace(self, labels=labels, unknown=tuple(map(new_name, self.unknown)))


@dataclass(frozen=True)
class Column:
    """A column of the label table that no parameter names, and that may name subjects."""

    title: str
    cells: dict[str, str]  # by id
    names_subjects: bool  # as its title says: a patient, a lesion, a scene and the like


@dataclass
class Listing:
    entries: list[Entry] = field(default_factory=list)
    unlabelled: list[Entry] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    findings: list[Facts] = field(default_factory=list)
    choices: list[str] = field(default_factory=list)  # what was decided for the user, in words
    class_names: list[str] | None = None  # in order, where the source numbers its classes
    task_name: TaskName = "single"
    columns: list[str] | None = None  # the labels, where each has a column of 0 and 1
    unused: list[Facts] = field(default_factory=list)  # labels, splits and groups that it may hold
    hints: list[Column] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)  # other ids, which corrections may use
    pooling: Options = field(default_factory=dict)  # under which calitune would split it anew
    advice: list[str] = field(default_factory=list)  # what to try if its classes cannot train


@dataclass(frozen=True, slots=True)
class Labels:
    present: tuple[str, ...]
    unknown: tuple[str, ...] = ()
    is_answered: bool = True  # false for a task that was skipped, which says nothing of any label


def one_label(name: str) -> Labels:
    return Labels((name,) if name else ())


def labels_in_flags(flags: np.ndarray, names: Sequence[str], params: DataParams) -> list[Labels]:
    meaning = {"absent": 0, "present": 1, "left_out": UNKNOWN}[params.unknown_labels]

    def having(value: int, row: list[int]) -> tuple[str, ...]:
        return tuple(sorted(name for name, cell in zip(names, row, strict=True) if cell == value))

    rows = np.where(flags == UNKNOWN, meaning, flags).tolist()
    return [Labels(having(1, row), having(UNKNOWN, row)) for row in rows]


def choose_task(rows: Sequence[Labels], places: Iterable[str], params: DataParams) -> TaskName:
    """Multi-label if a row has several labels. `places` locate the rows, for the error."""
    several = [
        f"{place} ({' and '.join(row.present)})"
        for place, row in zip(places, rows, strict=True)
        if len(row.present) > 1
    ]
    if several and params.task == "single":
        raise CalituneError(
            f"data.task is single, and the source is multi-label: {abridge(several, 3)}. Set "
            "data.task to auto, or keep one label per image."
        )
    return "multi" if several or params.task == "multi" else "single"


def why_unusable(row: Labels, task: TaskName, columns: Sequence[str] | None) -> str | None:
    if not row.is_answered:
        return "no answer in the table"
    if task == "multi":
        return "every label is unknown" if columns and len(row.unknown) == len(columns) else None
    if row.present:
        return None
    return "no label; data.task: multi keeps such images" if columns else "no label in the table"


def is_unlabelled(row: Labels, columns: Sequence[str] | None) -> bool:
    """Whether an unusable row is blank, and not marked with a 0 for some class."""
    return len(row.unknown) == len(columns or ())


def split_named(name: str) -> str | None:
    """The split that a name such as `valid`, `seg_test` or `TrainingData` stands for, if any."""
    words = re.findall("[a-z]+", name.lower())
    if _NEGATIONS.intersection(words):
        return None
    stems = (re.sub("(set|data|dataset|images|imgs)$", "", word) for word in words)
    splits = {SPLIT_WORDS[stem] for stem in stems if stem in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def split_in_path(path: str) -> str | None:
    """The split named by the first part of the path that names one."""
    return next(filter(None, map(split_named, path.split("/"))), None)


def of_split(split: str, entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.split == split]


def labels_among(entries: Iterable[Entry]) -> set[str]:
    return {label for entry in entries for label in entry.labels}


def by_key(pairs: Iterable[tuple[Key, Item]]) -> dict[Key, list[Item]]:
    """The items that share each key, in the order in which they came."""
    items = defaultdict(list)
    for key, item in pairs:
        items[key].append(item)
    return dict(items)


def tidy(label: str) -> str:
    """A class's name with whitespace and Unicode (NFC) normalised, and control codes spelt out."""
    return printable(unicodedata.normalize("NFC", " ".join(label.split())))
