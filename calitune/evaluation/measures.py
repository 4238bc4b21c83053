"""What one split shows about one set of probabilities, in the same shape for either task."""

from dataclasses import dataclass

import numpy as np

from calitune.calibration import shares
from calitune.calibration.shares import Interval
from calitune.evaluation import scores
from calitune.evaluation.bootstrap import Bootstrap, Mean
from calitune.evaluation.scores import Predictions
from calitune.records.calibration import Calibration
from calitune.records.evaluation import Confusion, PerClass
from calitune.records.outputs import Outputs
from calitune.records.task import UNKNOWN, MultiLabel


@dataclass(frozen=True)
class Claims:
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
    ) -> "Claims":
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

        low, high = shares.share_interval(self.right, bootstrap.group)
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
    claims: Claims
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
        claims=Claims(top.confidence, top.correct, top.correct, outputs.groups),
        per_class=scores.per_class(top.labels, top.predicted, classes),
        confusion=scores.confusion(top.labels, top.predicted),
    )


def _of_several_labels(outputs: Outputs, calibration: Calibration | None) -> Measures:
    log_odds = scores.calibrated(outputs, calibration)
    labels = scores.ByLabel(log_odds, outputs.targets)
    nll, brier = (labels.mean(score, pooled=True) for score in (scores.nll, scores.brier))
    assert nll is not None and brier is not None
    probability, known = outputs.task.probabilities(log_odds), outputs.targets != UNKNOWN
    group_of_cell = shares.of_cells(outputs.groups, known)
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
        claims=Claims.of_presence(probability[known], outputs.targets[known] == 1, group_of_cell),
        per_class=scores.per_class(outputs.targets, log_odds > 0, len(outputs.classes)),
        confusion=None,
    )
