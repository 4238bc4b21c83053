"""The facts of each finding about a data set."""

from typing import Literal

from pydantic import Field

from calitune.core.facts import Facts
from calitune.core.records import Record

Options = dict[str, str | list[str] | None]  # changes to the `data` parameters


class AmbiguousLayout(Facts):
    sign: Literal[
        "splits inside",
        "class inside another",
        "same folders inside",
        "classes inside",
        "named as splits",
    ]
    layout: str  # the data.layout that auto inferred
    classes: list[str]
    folders: list[str]  # those that raise the doubt


class FolderIsNoClass(Facts):
    """Folders beside the classes, whose names say that their images have no label."""

    folders: list[str]
    images: int
    layout: str  # the data.layout under which they are classes


class UnusedFolders(Facts):
    cause: Literal["masks", "outside the splits", "no class", "no row", "unknown format"]
    folders: list[str]
    files: int


class UnreadLabels(Facts):
    files: list[str]
    options: list[Options] = Field(default=[])  # each way to read them, if there is one


class GuessedEncoding(Facts):
    tables: list[str]
    labels: list[str]  # those with letters beyond ASCII, as they were read


class SimilarClasses(Facts):
    classes: list[list[str]]


class MaskLike(Facts):
    images: int
    examples: list[str]  # one from each folder


class GroupOverlap(Facts):
    by: Literal["group", "patient"]
    groups: list[str]  # each one's name or, for a DICOM patient, a file from each split


class UnusedSplits(Facts):
    tables: list[str]
    column: str | None = None  # None where the tables are not read at all
    is_in_paths: bool = False
    is_readable: bool = False  # by data.split_column
    options: list[Options] = Field(default=[])  # each way to read the tables


class UnusedGroups(Facts):
    tables: list[str]
    options: list[Options] = Field(default=[])


class PlaceholderLabel(Facts):
    label: str
    ids: list[str]


class StaleAnswers(Facts):
    ids: list[str]


class SeenImages(Facts):
    seen: int
    others: int


class Duplicates(Facts):
    differ_in: Literal["split", "label"]
    copies: list[list[str]]


class NearDuplicates(Facts):
    groups: list[list[str]]  # of each group, a file from each split that it is in
    judged: int  # validation and held-out images in those groups
    total: int  # all validation and held-out images


class TooFewGroups(Facts):
    classes: dict[str, int]  # the groups that each has
    needed: int


class LargeGroup(Facts):
    placeholder: str | None  # the group's name, if it is a placeholder such as NA
    example: str
    images: int
    total: int


class FlatPictures(Facts):
    fault: str
    ids: list[str]


class UnlikeFiles(Facts):
    reasons: dict[str, str]  # by id


class LinkedFolders(Facts):
    folders: list[str]


class UnlearnableLabels(Facts):
    never: Literal["present", "absent"]  # in training
    labels: list[str]


class Move(Record):
    ids: list[str]
    is_held_out: bool
    cause: Literal["proportion", "untrained class", "empty test", "empty val"]
    label: str | None = None  # the untrained class


class HeldOutMoved(Facts):
    moves: list[Move]
