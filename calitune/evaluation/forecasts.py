"""Expected calibration error (ECE), and the reliability, risk-coverage, ROC and PR curves."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calitune import proportions
from calitune.decisions.thresholds import candidate_thresholds
from calitune.evaluation.intervals import SEED, Bootstrap
from calitune.evaluation.params import CalibrationParams
from calitune.evaluation.scores import ranked_counts
from calitune.evaluation.stored import Curve, Estimate, Reliability, RiskCoverage

PERFECT_DRAWS = 200
RISK_POINTS = 40
CURVE_POINTS = 200


@dataclass(frozen=True)
class Forecasts:
    """Probabilities and their outcomes, from which ECE is computed. One value per forecast.

    A single-label row gives one forecast, for its most probable class (top-label calibration).
    A multi-label row gives one per known label, that the label is present.
    """

    probability: np.ndarray
    came_true: np.ndarray
    right: np.ndarray  # whether the most probable answer is the true one
    groups: np.ndarray | None
    settings: CalibrationParams

    @cached_property
    def _bin(self) -> np.ndarray:
        return equal_width_bins(self.probability, self.settings.bins)

    @cached_property
    def _perfect(self) -> np.ndarray:
        return perfect_eces(self.probability, self._bin)

    @cached_property
    def _noise(self) -> tuple[np.ndarray, np.ndarray]:
        """Each forecast's gap less its bin's mean gap, and the (groups, bins) sums of those."""
        used = (np.cumsum(np.bincount(self._bin) > 0) - 1)[self._bin]  # numbered without gaps
        gaps = self.probability - self.came_true
        noise = gaps - (np.bincount(used, gaps) / np.bincount(used))[used]
        group = proportions.numbered(self.groups, len(gaps))
        sums = np.zeros((group.max() + 1, used.max() + 1))
        np.add.at(sums, (group, used), noise)
        return noise, sums

    def ece(self) -> float:
        return ece(self.probability, self.came_true, self._bin)

    def ece_floor(self) -> Estimate:
        """The mean ECE of a perfectly calibrated model on so many rows, in such groups.

        A group's mistakes come together, which widens each bin's gap by the design effect's root.
        """
        alone, together = (float(np.square(each).sum()) for each in self._noise)
        design_effect = max(together / alone, 1) if alone else 1
        return Estimate(value=self._perfect.mean() * design_effect**0.5, interval=None)

    def ece_equal_mass(self) -> Estimate:
        bin_ = equal_mass_bins(self.probability, self.settings.bins)
        return Estimate(value=ece(self.probability, self.came_true, bin_), interval=None)

    def ece_estimate(self) -> Estimate:
        """The measured ECE, with an interval for the population's.

        Sampling noise biases ECE upwards, by at most the bins' summed absolute noise, so the lower
        end subtracts that. Noise can lower ECE only about as far as it can move the accuracy.
        """
        bootstrap = Bootstrap(self.groups, len(self.probability), self.settings.resamples)
        noise, by_unit = self._noise
        resampled = np.abs(bootstrap.sums(by_unit)[0]).sum(axis=1) / len(noise)
        # Resamples allow for groups; a perfect model's draws, for noise in nearly empty bins.
        draws = resampled, self._perfect
        inflation = max(np.quantile(each, 1 - bootstrap.tail()) for each in draws)

        low, high = proportions.proportion_interval(self.right, bootstrap.group)
        deflation = max(self.right.mean() - low, high - self.right.mean())
        measured = self.ece()
        interval = max(float(measured - inflation), 0.0), min(float(measured + deflation), 1.0)
        return Estimate(value=measured, interval=interval)


class LabelForecasts(Forecasts):
    """Multi-label forecasts. There can be millions, so outcomes are simulated per bin."""

    @classmethod
    def of(
        cls,
        probability: np.ndarray,
        present: np.ndarray,
        groups: np.ndarray | None,
        settings: CalibrationParams,
    ) -> "LabelForecasts":
        return cls(probability, present, (probability > 0.5) == present, groups, settings)

    @cached_property
    def _perfect(self) -> np.ndarray:
        # A bin's count of events is nearly the binomial with the same mean and variance.
        rarer = np.minimum(self.probability, 1 - self.probability)
        mean, squares = np.bincount(self._bin, rarer), np.bincount(self._bin, rarer**2)
        trials = np.rint(mean**2 / squares.clip(1e-300)).clip(1).astype(int)
        rng = np.random.default_rng(SEED)
        events = rng.binomial(trials, mean / trials, (PERFECT_DRAWS, len(mean)))
        return np.asarray(np.abs(events - mean).sum(axis=1) / len(rarer))


def equal_width_bins(confidence: np.ndarray, bins: int) -> np.ndarray:
    """Each row's bin. Bins are (low, high], so a confidence of 1 falls in the last."""
    return np.searchsorted(np.arange(1, bins) / bins, confidence)


def equal_mass_bins(confidence: np.ndarray, bins: int) -> np.ndarray:
    """Each row's quantile bin. Equal confidences always share a bin."""
    edges = np.quantile(confidence, np.arange(1, bins) / bins, method="inverted_cdf")
    return np.searchsorted(edges, confidence)


def ece(confidence: np.ndarray, correct: np.ndarray, bin_: np.ndarray) -> float:
    """Expected calibration error: |confidence − accuracy| by bin, weighted by rows."""
    return float(np.abs(np.bincount(bin_, confidence - correct)).sum() / len(confidence))


def perfect_eces(confidence: np.ndarray, bin_: np.ndarray) -> np.ndarray:
    """Draws of the ECE that chance alone gives when every confidence is exactly right."""
    rng = np.random.default_rng(SEED)
    outcomes = (rng.random(len(confidence)) < confidence for _ in range(PERFECT_DRAWS))
    return np.array([ece(confidence, correct, bin_) for correct in outcomes])


def reliability(probability: np.ndarray, came_true: np.ndarray, bins: int) -> Reliability:
    bin_ = equal_width_bins(probability, bins)
    rows = np.bincount(bin_)
    used = rows > 0
    return Reliability(
        confidence=(np.bincount(bin_, probability)[used] / rows[used]).tolist(),
        accuracy=(np.bincount(bin_, came_true)[used] / rows[used]).tolist(),
        rows=rows[used].tolist(),
    )


def risk_coverage(confidence: np.ndarray, hits: np.ndarray) -> RiskCoverage:
    """The error rate among the most confident rows, against the proportion of rows kept."""
    kept = [confidence >= threshold for threshold in candidate_thresholds(confidence, RISK_POINTS)]
    return RiskCoverage(
        coverage=[float(rows.mean()) for rows in kept],
        risk=[1 - float(hits[rows].mean()) for rows in kept],
    )


def ranking_curves(score: np.ndarray, positive: np.ndarray) -> tuple[Curve, Curve]:
    """The ROC curve and the precision-recall curve. Both classes need rows."""
    _, true_positives, flagged = ranked_counts(score, positive)
    recall, precision = true_positives / true_positives[-1], true_positives / flagged
    fpr = (flagged - true_positives) / np.count_nonzero(~positive)

    # Even steps along the ROC curve keep its shape where one class is rare.
    along = recall + fpr
    kept = np.unique(np.searchsorted(along, np.linspace(0, 2, CURVE_POINTS)))
    roc = Curve(x=[0.0, *fpr[kept]], y=[0.0, *recall[kept]])
    return roc, Curve(x=recall[kept].tolist(), y=precision[kept].tolist())
