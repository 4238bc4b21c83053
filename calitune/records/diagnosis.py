"""What a fine-tune did to the network. Without a fine-tune, every field is empty."""

from pydantic import Field

from calitune.records.base import Record, Settings, Versioned
from calitune.records.findings import Finding


class StageDrift(Record):
    name: str
    rate: float
    similarity: float | None
    weight_change: float | None


class Diagnosis(Versioned):
    recipe: Settings = Field(default={})
    stages: list[StageDrift] = Field(default=[])
    findings: list[Finding] = Field(default=[])
