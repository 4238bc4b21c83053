"""Drift detection for a batch: a binomial test of its outliers, and a stratified rank-sum test.

Few images of a new class pass a threshold, but most have a higher distance ratio (`Novelty`) than
usual, so the batch's ratios are ranked among validation's. The strata are the nearest classes,
since some classes always rank higher, and a batch may just have more of those. It needs only NumPy.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np

from calitune.core.records import Record
from calitune.familiarity.mahalanobis import Novelty
from calitune.familiarity.stored import AVERAGE_SCORE, Familiarity, Reference

QUANTILES = 41
FEWEST_IMAGES = 10  # for a mean of ranks to be about normal
# A false alarm rate of 1% on average over bundles, which stays near 5% for a bundle whose one
# validation sample was unlucky.
RANK_Z = 2.33
# The least effect size: that of a batch in which a new class is about a twelfth. Without it, a
# mere change of class proportions would be significant in a large batch.
LEAST_EXCESS = 0.025
COUNT_Z = 2.58
COUNT_MARGIN = 3  # some classes always lie further out, and a batch may hold one class alone


def _scores(ratios: np.ndarray, quantiles: list[float]) -> np.ndarray:
    """Each ratio's rank from 0 to 1, squared, since a new class gathers at the top."""
    return np.interp(ratios, quantiles, np.linspace(0, 1, len(quantiles))) ** 2


def fit_reference(val: Novelty[np.ndarray], groups: np.ndarray | None) -> Reference:
    from calitune import proportions  # prediction does without SciPy

    quantiles = np.quantile(val.ratios, np.linspace(0, 1, QUANTILES)).tolist()
    scores, nearest = _scores(val.ratios, quantiles), val.nearest
    # One pseudo-row of average score per class shrinks a rare class's mean towards that.
    rows, totals = np.bincount(nearest), np.bincount(nearest, scores) + AVERAGE_SCORE
    residuals = scores - (totals[nearest] - scores) / rows[nearest]  # leave-one-out
    # A batch is taken to come in groups as validation did.
    group = proportions.numbered(groups, len(scores))
    effect = proportions.kish_design_effect(
        group, proportions.intraclass_correlation(residuals, group)
    )
    return Reference(
        quantiles=quantiles,
        scores=(totals / (rows + 1)).tolist(),
        rows=rows.tolist(),
        deviation=math.sqrt(effect * np.mean(residuals**2)),
    )


class Drift(Record):
    """The outcome of a test that found drift."""

    test: Literal["count", "ranks"]  # the count of far images, or the rank-sum test
    unfamiliar: float  # the proportion of the batch
    expected: float  # that proportion among in-distribution images

    def __str__(self) -> str:
        if self.test == "count":
            return (
                f"{self.unfamiliar:.0%} of the images are unlike the training images, where about "
                f"{100 * self.expected:g}% would be. Look for another source, device or way of "
                "saving the files."
            )
        return (
            "taken together, the images fit the known classes significantly worse than "
            "validation images did, even allowing for other proportions of the classes. "
            "Look for a new class, or another source of images."
        )


@dataclass
class Batch:
    """Running sums over any number of images, which are all that the tests need."""

    familiarity: Familiarity | None
    expected: float  # the proportion of in-distribution images that is unfamiliar
    images: int = 0
    far: int = 0  # beyond the distance's threshold, or stored unlike the training files
    unfamiliar: int = 0
    total_score: float = 0.0
    by_mean: Counter[int] = field(default_factory=Counter)

    def add(self, novelty: Novelty[np.ndarray], unlike: np.ndarray | bool = False) -> Self:
        """Count more images. `unlike` marks the files that are stored unlike the training files."""
        familiarity = self.familiarity
        is_far = novelty.distances > (familiarity.threshold if familiarity else np.inf)
        self.images += len(is_far)
        self.far += int((is_far | unlike).sum())
        is_unfamiliar = familiarity.is_unfamiliar(novelty) if familiarity else is_far
        self.unfamiliar += int((is_unfamiliar | unlike).sum())
        if familiarity and familiarity.reference:
            self.total_score += _scores(novelty.ratios, familiarity.reference.quantiles).sum()
            self.by_mean.update(novelty.nearest.tolist())
        return self

    def drift(self) -> Drift | None:
        has_many_far = self._has_many_far()
        if not has_many_far and not self._ranks_higher():
            return None
        return Drift(
            test="count" if has_many_far else "ranks",
            unfamiliar=self.unfamiliar / self.images,
            expected=self.expected,
        )

    def warning(self) -> str | None:
        """The message about any drift, for someone who has no labels for the images."""
        if not (drift := self.drift()):
            return None
        return (
            f"this batch has drifted: {drift} The probabilities of images that are not referred "
            "may be wrong too. Label some, and check them with `calitune evaluate`."
        )

    def _ranks_higher(self) -> bool:
        reference = self.familiarity and self.familiarity.reference
        if not reference or self.images < FEWEST_IMAGES:
            return False
        proportions = np.array([*self.by_mean.values()]) / self.images
        usual, rows = np.transpose([reference.of_mean(mean) for mean in self.by_mean])
        excess = self.total_score / self.images - proportions @ usual
        # Both samples add to the error, and validation's part stays however large the batch is.
        error = reference.deviation * math.sqrt(1 / self.images + proportions**2 @ (1 / (rows + 1)))
        return bool(excess > max(RANK_Z * error, LEAST_EXCESS))

    def _has_many_far(self) -> bool:
        """A one-sided binomial test of the count of far images, to catch a few gross outliers."""
        expected = self.expected
        null_rate = max(COUNT_MARGIN * expected, 1e-9)
        if familiarity := self.familiarity:
            # The threshold came from a sample too. This is the top of Wilson's interval.
            slack = COUNT_Z**2 / familiarity.rows
            half = math.sqrt(slack * expected * (1 - expected) + slack**2 / 4)
            null_rate = max(null_rate, (expected + slack / 2 + half) / (1 + slack))
        if self.far < 2 or self.far <= null_rate * self.images:
            return False
        # A likelihood-ratio test, which holds for a few images too.
        counts = (self.far, null_rate), (self.images - self.far, 1 - null_rate)
        deviance = 2 * sum(n * math.log(n / (self.images * p)) for n, p in counts if n)
        return deviance > COUNT_Z**2
