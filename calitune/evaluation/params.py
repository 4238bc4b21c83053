"""The `calibration` section of params.yaml."""

from pydantic import Field

from calitune.core.params import Section


class CalibrationParams(Section):
    bins: int = Field(default=15, ge=1, le=1000, description="a whole number from 1 to 1000")
    resamples: int = Field(
        default=1000, ge=100, le=100_000, description="a whole number, 100 to 100000"
    )
