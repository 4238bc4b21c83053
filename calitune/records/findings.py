"""What a run wants a person to know."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    code: str
    regime: str | None  # None when it concerns the data, not a model
    message: str
