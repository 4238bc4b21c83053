"""What the audit of the labels and the diagnosis of a fine-tune found."""

from pydantic import Field

from calitune.core.facts import AnyFacts
from calitune.core.records import Record, Settings, Versioned


class Suspect(Record):
    row: int  # of the pool: the training rows, then the validation rows
    id: str
    label: str
    suggested: str
    score: float  # 1 less the calibrated, out-of-fold probability of `label`


class Audit(Versioned):
    FORMAT = 2

    rows: int
    estimated_wrong: int
    suspects: list[Suspect]  # the first few whose suggested label is another
    findings: list[AnyFacts]


class StageDrift(Record):
    name: str
    rate: float  # its peak learning rate
    similarity: float | None
    weight_change: float | None


class Diagnosis(Versioned):
    FORMAT = 2

    recipe: Settings = Field(default={})
    has_batchnorm: bool = True  # the backbone, as it was pretrained
    stages: list[StageDrift] = Field(default=[])
    findings: list[AnyFacts] = Field(default=[])
