"""What a bundle says about itself: bundle.json, of which an exported graph holds a copy."""

from typing import ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from calitune.records.base import Record, Settings, Versioned
from calitune.records.calibration import Calibration
from calitune.records.dataset import Preprocessing
from calitune.records.familiarity import Familiarity
from calitune.records.task import Task, TaskName, task_named

Method = Literal["labelled", "unlabelled", "prevalence"]


class Recalibration(Record):
    """One use of `calitune recalibrate`."""

    method: Method
    parent_sha256: str  # of the bundle.json that it started from
    data: str | None  # the name of the images' folder or file
    images: NonNegativeInt
    calitune: str  # the version


class Provenance(Record):
    regime: str
    backbone: str
    pretrained: bool
    training: Settings
    calibrated_val_nll: dict[str, float]  # by regime
    weights_sha256: str
    versions: dict[str, str]
    statistics_sha256: str | None = None
    quantised: bool = False  # only in an exported graph
    recalibrations: list[Recalibration] = Field(default=[])  # the oldest first


class Bundle(Versioned):
    FORMAT: ClassVar[int] = 2  # format 1 has no familiarity and no recalibrations

    classes: list[str] = Field(min_length=2)
    task_name: TaskName = "single"
    preprocessing: Preprocessing
    calibration: Calibration
    familiarity: Familiarity | None = None  # without it, no distance makes an image unfamiliar
    provenance: Provenance

    @property
    def task(self) -> Task:
        return task_named(self.task_name, self.classes)

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        calibrated = len(self.calibration.frequencies)
        if len(self.classes) != calibrated:
            raise ValueError(f"it names {len(self.classes)} classes, and calibrates {calibrated}")
        if self.task_name != self.calibration.task_name:
            raise ValueError("its calibration is for another task")
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("it names a class twice")
        if (self.familiarity is None) != (self.provenance.statistics_sha256 is None):
            raise ValueError("it has one of familiarity and statistics_sha256 without the other")
        return self
