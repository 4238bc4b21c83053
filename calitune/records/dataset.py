"""What `prepare` says about the images."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from calitune.records.base import Record, Versioned
from calitune.records.findings import Finding

SPLITS = ("train", "val", "test")


class Preprocessing(Record):
    """How a file becomes a square uint8 picture, in training and in prediction alike."""

    size: PositiveInt
    fit: Literal["squash", "pad", "crop"]
    white: PositiveInt = 65535  # the value that becomes 255 in a file of more than 8 bits


class DatasetInfo(Versioned):
    """Taken from the training images alone, so stages that train may depend on it."""

    FORMAT = 2

    classes: list[str] = Field(min_length=2)
    preprocessing: Preprocessing
    folds: NonNegativeInt = 0  # of the cross-validation; 0 where one validation split is used


@dataclass(frozen=True)
class Skipped:
    id: str
    reason: str


@dataclass(frozen=True)
class Relabelled:
    id: str
    old: str
    new: str


class Census(Record):
    classes: list[str]
    counts: dict[str, list[int]]  # split -> images of each class
    image_size: int
    fit: str
    grouped: bool
    skipped: list[Skipped]
    findings: list[Finding]
    relabelled: list[Relabelled] = Field(default=[])
    choices: list[str] = Field(default=[])  # what was decided for the user, in words
