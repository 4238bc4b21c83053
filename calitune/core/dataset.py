"""What `prepare` tells the later stages: the classes, and how a file becomes a picture."""

from typing import Annotated, Final, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, field_validator

from calitune.core.records import Record, Versioned
from calitune.core.shape import Size
from calitune.core.task import Task, TaskName, task_named

SPLITS = ("train", "val", "test")
REVISION: Final = 3  # of the readers, for a new data set


def _rising(window: tuple[float, float]) -> tuple[float, float]:
    if window[0] >= window[1]:
        raise ValueError("a window's low end must be below its high end")
    return window


ValueRange = Annotated[tuple[float, float], AfterValidator(_rising)]


class Levels(Record):
    """Intensity statistics of the training files of one kind that has more than 8 bits."""

    windows: list[ValueRange] = Field(min_length=3, max_length=3)  # the `auto` window, per band
    darkest: float  # of any one image, outliers aside
    brightest: float
    least_contrast: float
    # Per band, where small marks lie far outside the window: the range that is then kept.
    extremes: list[ValueRange] | None = None


class Preprocessing(Record):
    """How a file becomes a uint8 picture, in training and in prediction alike."""

    size: Size  # as it is stored, which a network may enlarge
    fit: Literal["squash", "pad", "crop"]
    white: PositiveInt = 65535  # under the window `bits`, the value that becomes 255
    bands: list[PositiveInt] | None = None
    window: Literal["bits", "auto"] | ValueRange = "auto"
    # The version of the image readers. A model is always served by the one that it trained with.
    # Revision 2 shows 8-bit nodata and DICOM's padding range as black, and angiograms as stored.
    # Revision 3 decodes a JPEG at twice the size that it needs, and at 512 pixels or more.
    revision: Literal[1, 2, 3] = REVISION
    # What the training files were like.
    levels: dict[str, Levels] = Field(default={})  # by units and depth, the commonest first
    has_8_bits: bool = True
    band_counts: list[PositiveInt] = Field(default=[])

    @field_validator("bands")
    @classmethod
    def _one_or_three(cls, bands: list[int] | None) -> list[int] | None:
        if bands is not None and len(bands) not in (1, 3):
            raise ValueError("there must be one or three")
        return bands

    def levels_for(self, kind: str) -> Levels | None:
        """The training files' levels for this kind or, if there were none, for the commonest."""
        return self.levels.get(kind) or next(iter(self.levels.values()), None)


class DatasetInfo(Versioned):
    """Classes and preprocessing, from the training images alone so that no held-out data leaks."""

    FORMAT = 4

    classes: list[str] = Field(min_length=2)
    preprocessing: Preprocessing
    # That the network sees. By default it is the stored size.
    input_size: Size = Field(default_factory=lambda values: values["preprocessing"].size)
    folds: NonNegativeInt = 0  # of the cross-validation; 0 where one validation split is used
    task_name: TaskName = "single"

    @property
    def task(self) -> Task:
        return task_named(self.task_name, self.classes)
