"""Stored measurements of a fine-tune against its probe, so that the diagnosis needs no torch."""

from pydantic import Field

from calitune.core.records import Record, Settings, Versioned

DIAGNOSED_IMAGES = 512  # of validation


class StageChange(Record):
    name: str
    rate: float  # its peak learning rate
    weight_change: float | None


class BatchLosses(Record):
    """Each diagnosed image's loss, with BatchNorm's running statistics and with its batch's own."""

    running: list[float]
    batched: list[float]
    safe_policy: str  # a bn_policy that does not depend on batches


class Changes(Versioned):
    stages: list[StageChange] = Field(default=[])
    default_recipe: Settings = Field(default={})  # the defaults, for a run of this length
    has_batchnorm: bool = True  # the backbone, as it was pretrained
    batch_losses: BatchLosses | None = None  # where training updated the statistics
