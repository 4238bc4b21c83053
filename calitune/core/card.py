"""Records saved with a model: the card that rebuilds it, its training cost and its history."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt

from calitune.core.records import Record, Settings, Versioned
from calitune.core.shape import Size
from calitune.core.task import Task, TaskName, task_named

CARD = "model.json"
WEIGHTS = "weights.safetensors"

PerChannel = Field(min_length=1, max_length=3)


class BackboneSpec(Record):
    name: str = Field(pattern=r"^(timm|torchvision|hf):.+")
    size: Size  # of the network's input: data.image_size, rounded to whole patches
    resample: Literal["bilinear", "bicubic"] = "bicubic"  # from a stored picture to that size
    channels_last: bool = False  # its maps are (N, H, W, C), where their shape could be either
    all_tokens: bool = False  # its final mean is over every token but the first, not the patches
    mean: Annotated[list[float], PerChannel]
    std: Annotated[list[PositiveFloat], PerChannel]
    bgr: bool = False  # it takes blue first; `mean` and `std` are in that order too
    own_pooling: bool = False  # use the model's trained pooler in place of its class token
    revision: str | None = None  # the commit on the Hugging Face Hub that the weights came from
    licence: str | None = None  # of the pretrained weights, where their library states one
    config: dict[str, JsonValue] = Field(default={})  # its library's own, to rebuild it


class Card(Versioned):
    FORMAT = 3

    backbone: BackboneSpec
    pretrained: bool
    classes: list[str] = Field(min_length=2)
    task_name: TaskName = "single"
    taps: list[str] = Field(default=[])  # the modules that end the stages below the top one
    top_tap: str | None = None  # the module that gives the top stage's map, if there is one
    pooling: Literal["mean", "mean_max"] = "mean"  # over space; the stem has only its mean
    # The number of features from each tap, then from the backbone's final output.
    widths: list[PositiveInt] = Field(default=[])
    features: Literal["last", "all"] = "last"  # the stages that the head reads
    head_width: NonNegativeInt = 0  # hidden units; 0 is a linear head
    head_dropout: float = Field(default=0.0, ge=0, lt=1)
    groupnorm: bool = False
    training: Settings = Field(default={})

    @property
    def is_plain(self) -> bool:
        """Whether the head reads just the backbone's own output, which needs no standardising."""
        return self.features == "last" and self.pooling == "mean"

    @property
    def task(self) -> Task:
        return task_named(self.task_name, self.classes)


class Cost(Record):
    seconds: float = 0.0  # training work alone: no imports, loading, validation or diagnosis
    trainable_parameters: int = 0
    images_seen: int = 0
    device: str = "cpu"


class Epoch(Record):
    """One row of a fine-tune's history."""

    epoch: int  # from 1
    train_loss: float
    train_accuracy: float
    val_loss: float
    val_accuracy: float
