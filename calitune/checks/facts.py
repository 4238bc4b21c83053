"""The facts of each finding about the labels and about a fine-tune."""

from typing import Literal

from calitune.core.facts import Facts
from calitune.core.records import Settings
from calitune.core.shape import Size
from calitune.core.task import TaskName


class SuspectLabels(Facts):
    labels: int
    proportion: float  # that is estimated to be wrong
    wrong: int
    most: int  # the high estimate, by confident learning, for classes that look alike
    table: str  # where the suspects are listed


class ImagesShrunk(Facts):
    own: Size
    size: Size
    balanced_accuracy: float  # on validation
    advice: Settings


class FeatureDrift(Facts):
    stage: str
    measure: Literal["similarity", "weight change"]
    value: float
    advice: Settings  # parameters by their dotted keys


class Forgetting(Facts):
    task_name: TaskName
    before: float  # the main score of a fresh probe
    after: float
    advice: Settings


class BnCollapse(Facts):
    running_loss: float
    batch_loss: float
    advice: Settings
