"""Whether a batch has drifted: the one test behind every such warning. It needs NumPy alone.

A batch tells more than an image. Few images of a new class pass a threshold, but most have a
higher ratio (`Novelty`) than is usual. So the batch's ratios are ranked among validation's, as in
a rank-sum test. Each image is compared with those that were nearest to the same class, since some
classes always rank higher than others, and a batch may just have more of those.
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
# One ordinary batch in 100, on average over bundles. A bundle has one validation sample for life,
# and this keeps one with an unlucky sample near 1 in 20.
RANK_Z = 2.33
# The excess that about a twelfth of a new class gives. With many images, what class proportions
# still do to the ranks would be significant too.
LEAST_EXCESS = 0.025
COUNT_Z = 2.58
COUNT_MARGIN = 3  # some classes always lie further out, and a batch may hold one class alone


def _scores(ratios: np.ndarray, quantiles: list[float]) -> np.ndarray:
    """Each ratio's rank from 0 to 1, squared, since a new class gathers at the top."""
    return np.interp(ratios, quantiles, np.linspace(0, 1, len(quantiles))) ** 2


def fit_reference(ordinary: Novelty[np.ndarray], groups: np.ndarray | None) -> Reference:
    from calitune import proportions  # prediction does without SciPy

    quantiles = np.quantile(ordinary.ratios, np.linspace(0, 1, QUANTILES)).tolist()
    scores, nearest = _scores(ordinary.ratios, quantiles), ordinary.nearest
    # Each mean counts one more row, an average one, so that a rare class has an average too.
    rows, totals = np.bincount(nearest), np.bincount(nearest, scores) + AVERAGE_SCORE
    residuals = scores - (totals[nearest] - scores) / rows[nearest]  # each from the others' average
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
    expected: float  # that proportion among ordinary images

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
    expected: float  # the proportion of ordinary images that is unfamiliar
    images: int = 0
    far: int = 0  # beyond the distance's threshold, or stored unlike the training files
    unfamiliar: int = 0
    total_score: float = 0.0
    by_mean: Counter[int] = field(default_factory=Counter)

    def add(self, novelty: Novelty[np.ndarray], unlike: np.ndarray | bool = False) -> Self:
        """`unlike` marks the files that are stored unlike the training files."""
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
        """For someone who has no labels for these images."""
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
        """A one-sided binomial test of the count of far images, for a few very strange ones."""
        expected = self.expected
        ordinary = max(COUNT_MARGIN * expected, 1e-9)
        if familiarity := self.familiarity:
            # The threshold came from a sample too. This is the top of Wilson's interval.
            slack = COUNT_Z**2 / familiarity.rows
            half = math.sqrt(slack * expected * (1 - expected) + slack**2 / 4)
            ordinary = max(ordinary, (expected + slack / 2 + half) / (1 + slack))
        if self.far < 2 or self.far <= ordinary * self.images:
            return False
        # A likelihood-ratio test, which holds for a few images too.
        counts = (self.far, ordinary), (self.images - self.far, 1 - ordinary)
        deviance = 2 * sum(n * math.log(n / (self.images * p)) for n, p in counts if n)
        return deviance > COUNT_Z**2
