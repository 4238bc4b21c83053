"""What one split shows about one set of probabilities, in the same shape for either task."""

from dataclasses import dataclass

import numpy as np

from calitune.calibration import proportions
from calitune.calibration.proportions import Interval
from calitune.calibration.stored import Calibration
from calitune.calibration.thresholds import candidate_thresholds
from calitune.core.outputs import Outputs
from calitune.core.task import UNKNOWN, MultiLabel
from calitune.evaluation import scores
from calitune.evaluation.intervals import Bootstrap, Mean
from calitune.evaluation.scores import Predictions, equal_width_bins, ranked_counts
from calitune.evaluation.stored import Confusion, Curve, PerClass, Reliability, RiskCoverage

RISK_POINTS = 40
CURVE_POINTS = 200


@dataclass(frozen=True)
class Forecasts:
    """The probabilities whose calibration is judged. Arrays have one value a claim.

    With one label an image, a row claims its most probable class. With several, it makes a claim
    for each of its known labels: that the label is present.
    """

    probability: np.ndarray
    came_true: np.ndarray
    right: np.ndarray  # whether the most probable answer is the true one
    groups: np.ndarray | None

    @classmethod
    def of_presence(
        cls, probability: np.ndarray, present: np.ndarray, groups: np.ndarray | None
    ) -> "Forecasts":
        return cls(probability, present, (probability > 0.5) == present, groups)

    def ece(self, bins: int) -> float:
        bin_ = scores.equal_width_bins(self.probability, bins)
        return scores.ece(self.probability, self.came_true, bin_)

    def ece_interval(self, bins: int, resamples: int) -> tuple[Interval, float]:
        """For the ECE that endless rows would show; and the mean ECE of a perfect model here.

        Noise in the bins adds to a measured ECE, by at most the sum of its sizes, so the lower end
        takes that off. Noise can lower it only about as far as it can move the accuracy.
        """
        bootstrap = Bootstrap(self.groups, len(self.probability), resamples)
        bin_ = scores.equal_width_bins(self.probability, bins)
        used = np.unique(bin_, return_inverse=True)[1]
        gaps = self.probability - self.came_true
        noise = gaps - (np.bincount(used, gaps) / np.bincount(used))[used]
        by_unit = np.zeros((bootstrap.units, used.max() + 1))
        np.add.at(by_unit, (bootstrap.group, used), noise)
        resampled = np.abs(bootstrap.sums(by_unit)[0]).sum(axis=1) / len(gaps)
        perfect = scores.perfect_eces(self.probability, bin_)
        # Resamples know the groups, and a perfect model's draws know what nearly empty bins hide.
        inflation = max(np.quantile(draws, 1 - bootstrap.tail()) for draws in (resampled, perfect))

        low, high = proportions.share_interval(self.right, bootstrap.group)
        deflation = max(self.right.mean() - low, high - self.right.mean())
        measured = self.ece(bins)
        interval = max(float(measured - inflation), 0.0), min(float(measured + deflation), 1.0)
        return interval, float(perfect.mean())


@dataclass(frozen=True)
class Measures:
    """A score is None where the split lacks the rows for it."""

    correct: np.ndarray  # (N,) whether the most probable answer is right, in all of a row's labels
    nll: Mean
    brier: Mean
    auroc: Mean | None
    once: dict[str, Mean | None]  # the scores that are reported only after calibration
    claims: Forecasts
    per_class: PerClass
    confusion: Confusion | None


def measure(outputs: Outputs, calibration: Calibration | None = None) -> Measures:
    if isinstance(outputs.task, MultiLabel):
        return _of_several_labels(outputs, calibration)
    top, classes = Predictions.of(outputs, calibration), len(outputs.classes)
    return Measures(
        correct=top.correct,
        nll=scores.nll(top),
        brier=scores.brier(top),
        auroc=scores.auroc(top),
        once={
            "balanced_accuracy": scores.mean_recall(top.labels, top.correct),
            "macro_f1": scores.macro_f1(top.labels, top.predicted, classes),
        },
        claims=Forecasts(top.confidence, top.correct, top.correct, outputs.groups),
        per_class=scores.per_class(top.labels, top.predicted, classes),
        confusion=scores.confusion(top.labels, top.predicted),
    )


def _of_several_labels(outputs: Outputs, calibration: Calibration | None) -> Measures:
    log_odds = scores.calibrated(outputs, calibration)
    labels = scores.ByLabel(log_odds, outputs.targets)
    nll, brier = (labels.mean(score, pooled=True) for score in (scores.nll, scores.brier))
    assert nll is not None and brier is not None
    probability, known = outputs.task.probabilities(log_odds), outputs.targets != UNKNOWN
    group_of_cell = proportions.of_cells(outputs.groups, known)
    return Measures(
        correct=outputs.task.hits(log_odds, outputs.targets),
        nll=nll,
        brier=brier,
        auroc=labels.mean(scores.auroc),
        once={
            "mean_average_precision": labels.mean(scores.average_precision),
            "balanced_accuracy": scores.balanced_recall(outputs.targets, log_odds > 0),
            "macro_f1": labels.mean(scores.f1),
        },
        claims=Forecasts.of_presence(
            probability[known], outputs.targets[known] == 1, group_of_cell
        ),
        per_class=scores.per_class(outputs.targets, log_odds > 0, len(outputs.classes)),
        confusion=None,
    )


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
    """The error rate among the most confident rows, against the share of rows kept."""
    kept = [confidence >= threshold for threshold in candidate_thresholds(confidence, RISK_POINTS)]
    return RiskCoverage(
        coverage=[float(rows.mean()) for rows in kept],
        risk=[1 - float(hits[rows].mean()) for rows in kept],
    )


def ranking_curves(score: np.ndarray, positive: np.ndarray) -> tuple[Curve, Curve]:
    """The ROC curve and the precision-recall curve. Both classes need rows."""
    _, caught, called = ranked_counts(score, positive)
    recall, precision = caught / caught[-1], caught / called
    alarm_rate = (called - caught) / np.count_nonzero(~positive)

    # Even steps along the ROC curve keep its shape where one class is rare.
    along = recall + alarm_rate
    kept = np.unique(np.searchsorted(along, np.linspace(0, 2, CURVE_POINTS)))
    roc = Curve(x=[0.0, *alarm_rate[kept]], y=[0.0, *recall[kept]])
    return roc, Curve(x=recall[kept].tolist(), y=precision[kept].tolist())
