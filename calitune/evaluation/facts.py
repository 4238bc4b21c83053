"""The facts of each finding about held-out images."""

from typing import Literal

from pydantic import Field

from calitune.core.facts import Facts
from calitune.core.records import Record, Settings
from calitune.core.task import TaskName
from calitune.decisions.facts import Sample
from calitune.evaluation.stored import Proportion, TargetCheck
from calitune.familiarity.drift import Drift


class SmallHeldOut(Facts):
    sample: Sample


class CalibrationHurt(Facts):
    nll_before: float
    nll_after: float
    is_significant: bool


class BelowProbe(Facts):
    split: Literal["val", "test"]
    task_name: TaskName
    scores: tuple[float, float]  # the probe's main score, and the fine-tune's
    advice: Settings = Field(default={})  # parameters by their dotted keys


class TargetMissed(Facts):
    missed: dict[str, TargetCheck]
    weakest_label: str | None  # for the sensitivity of a multi-label model
    target_sensitivity: float
    useless_specificity: float | None  # of a sensitivity rule that flags nearly every image
    is_rule_unused: bool  # the sensitivity rule fails, and is not the one that ships


class ClassNeverPredicted(Facts):
    rows: dict[str, int]  # held out, by class
    advice: Settings = Field(default={})


class ErrorsEscapeReferral(Facts):
    counts: dict[str, tuple[int, int]]  # each class's escaped rows, and all its rows
    advice: Settings = Field(default={})


class Gap(Record):
    column: str
    value: str | None  # None for the rare values together
    figures: dict[str, Proportion]


class SubgroupGap(Facts):
    gaps: list[Gap]


class UnfamiliarImages(Facts):
    drift: Drift


class UnknownClasses(Facts):
    counts: dict[str, tuple[int, int]]  # each class's escaped rows, and all its rows
    misspelt: dict[str, str]  # the known class that an unknown one resembles
