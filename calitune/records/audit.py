"""What the audit of the labels found."""

from calitune.records.base import Record, Versioned
from calitune.records.findings import Finding


class Suspect(Record):
    row: int  # of the pool: the training rows, then the validation rows
    id: str
    label: str
    suggested: str
    score: float  # 1 less the calibrated, out-of-fold probability of `label`


class Audit(Versioned):
    rows: int
    estimated_wrong: int
    suspects: list[Suspect]  # the first few whose suggested label is another
    findings: list[Finding]
