"""The facts of the finding that says whether unlabelled images were learnt from."""

from typing import Literal

from calitune.core.facts import Facts
from calitune.core.records import Record

FEWEST_IMAGES = 50  # unlabelled ones; with fewer, nearest neighbours mean little

Obstacle = Literal["turned off", "multi-label", "too few images"]


class ValidationScores(Record):
    rows: int
    accuracy: float
    balanced_accuracy: float
    nll: float  # at the best temperature


class SelfTraining(Facts):
    unlabelled: int
    obstacle: Obstacle | None = None  # why it was not tried
    used: int = 0  # of the unlabelled images
    is_on: bool = False
    before: ValidationScores | None = None
    after: ValidationScores | None = None
