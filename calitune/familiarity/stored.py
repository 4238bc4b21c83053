"""What a bundle records of its validation images, to judge new images and batches by."""

from typing import Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from calitune.core.records import Record
from calitune.core.task import Array
from calitune.familiarity.mahalanobis import Novelty

AVERAGE_SCORE = 1 / 3  # the mean of a squared uniform rank


class Reference(Record):
    """Validation's distance ratios, for the drift test. `scores` and `rows` are by nearest mean."""

    quantiles: list[float] = Field(min_length=2)
    scores: list[float]  # the mean squared rank
    rows: list[NonNegativeInt]
    deviation: NonNegativeFloat  # of a score from that average; larger where rows come in groups

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if len(self.scores) != len(self.rows):
            raise ValueError(f"it has {len(self.scores)} scores for {len(self.rows)} means")
        return self

    def of_mean(self, mean: int) -> tuple[float, int]:
        """The average score of the rows that are nearest to this mean, and their number."""
        if mean < len(self.rows):
            return self.scores[mean], self.rows[mean]
        return AVERAGE_SCORE, 0


class Familiarity(Record):
    """The thresholds beyond which an image is out of distribution."""

    threshold: PositiveFloat  # an image at a larger distance is unfamiliar
    rows: PositiveInt  # how many images chose it
    ratio_threshold: PositiveFloat | None = None  # and so is one with a larger ratio
    reference: Reference | None = None  # what a batch is compared with

    def is_unfamiliar(self, novelty: Novelty[Array]) -> Array:
        is_far = novelty.distances > self.threshold
        if self.ratio_threshold is None:
            return is_far
        return is_far | (novelty.ratios > self.ratio_threshold)
