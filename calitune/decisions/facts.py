"""The facts of each finding about what the validation rows can support."""

from typing import Literal

from calitune.core.facts import Facts
from calitune.core.records import Record, Settings

SMALL = 200  # independent rows; below this, an accuracy near 85% is uncertain by over 5 points
FEWEST_AT_SITE = 20  # images or groups; fewer would leave a fold, or a prevalence, to chance


class Sample(Record):
    """Labelled rows: where they come from, and how many they are."""

    source: Literal["validation", "cross-validation", "site", "held out"]
    rows: int
    groups: int | None

    @property
    def units(self) -> int:
        return self.rows if self.groups is None else self.groups


class SmallValidation(Facts):
    sample: Sample
    in_pipeline: bool

    @property
    def advice(self) -> Settings:
        return {"data.folds": 3} if self.in_pipeline and self.sample.source == "validation" else {}


class TemperatureUnidentified(Facts):
    sample: Sample
    answers: int  # the rows, or the known cells of multi-label rows


class NoBetterThanChance(Facts):
    sample: Sample


class ClassAbsent(Facts):
    sample: Sample
    classes: list[str]


class LabelTooRare(Facts):
    sample: Sample
    counts: dict[str, tuple[int, int]]  # each label's positive rows, and its known rows
    needed: int  # with the label, and without it


class ReferralUnsupported(Facts):
    sample: Sample
    target: float


class TargetsEstimated(Facts):
    sample: Sample
    target: float
    more: int  # groups or rows that would show the target accuracy; 0 if it is shown
    more_by_class: dict[str, int]  # the same for each class's decision.max_missed


class CoverageUnsupported(Facts):
    sample: Sample
    target: float
    needed: int
    classes: list[str]  # those with too few rows; empty if the whole sample is too small
    always_in_set: bool


class SensitivityUnsupported(Facts):
    sample: Sample
    target: float
    needed: int
    classes: dict[str, int]  # the groups or rows that each has


class ThresholdsUnchecked(Facts):
    moved_sensitivity: bool = False
    unshifted: int = 0  # labels whose old prevalence is unknown
