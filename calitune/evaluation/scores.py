"""Every score, once. Those that get an interval are written as means over rows."""

from dataclasses import dataclass

import numpy as np

from calitune.evaluation.bootstrap import SEED, Mean
from calitune.records.calibration import Calibration
from calitune.records.evaluation import Confusion, PerClass
from calitune.records.outputs import Outputs

PERFECT_DRAWS = 200


@dataclass(frozen=True)
class Predictions:
    """Each row's most probable class, and how sure. Arrays are (N,) unless noted."""

    labels: np.ndarray
    predicted: np.ndarray
    log_probabilities: np.ndarray  # (N, K)
    confidence: np.ndarray
    nll: np.ndarray

    @classmethod
    def of(cls, outputs: Outputs, calibration: Calibration | None = None) -> "Predictions":
        logits, temperature = outputs.logits, 1.0
        if calibration is not None:
            logits, temperature = calibration.shifted(logits), calibration.temperature
        log_probabilities = outputs.task.log_probabilities(logits, temperature)
        return cls(
            labels=outputs.targets,
            predicted=logits.argmax(axis=1),
            log_probabilities=log_probabilities,
            confidence=np.exp(log_probabilities.max(axis=1)),
            nll=outputs.task.nll(logits, outputs.targets, temperature),
        )

    @property
    def correct(self) -> np.ndarray:
        return self.predicted == self.labels


def nll(predictions: Predictions) -> Mean:
    """NLL has no upper limit, so the unseen row is a mistake as sure as the median row."""
    runner_up = np.partition(predictions.log_probabilities, -2, axis=1)[:, -2]
    return Mean(predictions.nll, (0.0, -float(np.median(runner_up))), limits=(0.0, np.inf))


def brier(predictions: Predictions) -> Mean:
    probabilities = np.exp(predictions.log_probabilities)
    squares = np.vecdot(probabilities, probabilities) - 2 * np.exp(-predictions.nll) + 1
    if probabilities.shape[1] == 2:  # the custom is (p − y)², half the sum over both classes
        return Mean(squares / 2, (0.0, 1.0))
    return Mean(squares, (0.0, 2.0), limits=(0.0, 2.0))


def balanced_accuracy(outputs: Outputs) -> float:
    """The mean recall of the classes present."""
    return mean_recall(outputs.targets, outputs.hits()).value


def mean_recall(labels: np.ndarray, hits: np.ndarray) -> Mean:
    return Mean(hits.astype(np.float64), (0.0, 1.0), _equal_classes(labels))


def macro_f1(labels: np.ndarray, predicted: np.ndarray, classes: int) -> Mean:
    """The mean F1 of the classes that are present or predicted."""
    support, called, right = _class_counts(labels, predicted, classes)
    involved = support + called
    f1 = 2 * right / np.maximum(involved, 1)
    # One more row changes the F1 of its true class and of its predicted one by these slopes.
    slope = 1 / np.maximum(involved, 1) / np.count_nonzero(involved)
    hits = labels == predicted
    influence = (2 * hits - f1[labels]) * slope[labels] - f1[predicted] * slope[predicted]
    return _as_mean(float(f1[involved > 0].mean()), influence, labels, reach=2)


def auroc(predictions: Predictions) -> Mean | None:
    """One class against the rest, averaged over the classes present; None with only one."""
    labels = predictions.labels
    present = np.unique(labels)
    if len(present) < 2:
        return None
    ranking = log_odds(predictions.log_probabilities)
    areas, influence = [], np.zeros(len(labels))
    for label in present:
        members = labels == label
        own, others = ranking[members, label], ranking[~members, label]
        # DeLong's placements: the share of the other side that each row is rightly ranked against.
        above, below = _share_beaten(own, others), 1 - _share_beaten(others, own)
        areas.append(above.mean())
        influence[members] += (above - above.mean()) / len(own)
        influence[~members] += (below - above.mean()) / len(others)
    reach = 1 + 1 / (len(present) - 1)
    return _as_mean(float(np.mean(areas)), influence / len(present), labels, reach)


def log_odds(log_probabilities: np.ndarray) -> np.ndarray:
    """(N, K) to rank by. For two classes, log odds keep their order where probabilities are 1."""
    if log_probabilities.shape[1] == 2:
        return log_probabilities - log_probabilities[:, ::-1]
    return log_probabilities


def _share_beaten(values: np.ndarray, rivals: np.ndarray) -> np.ndarray:
    ordered = np.sort(rivals)
    beaten = np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")
    return beaten / 2 / len(rivals)  # a tie counts half


def _as_mean(score: float, influence: np.ndarray, labels: np.ndarray, reach: float) -> Mean:
    """A score from 0 to 1 as a mean that each row moves as much as it moves the score.

    A row counts in other classes' figures too, so it pulls `reach` times as far as a plain value.
    """
    weights = _equal_classes(labels)
    unseen = score - reach * score, score + reach * (1 - score)
    return Mean(score + influence / weights, unseen, weights)


def _equal_classes(labels: np.ndarray) -> np.ndarray:
    """(N,) weights that sum to 1, and to the same for each class present."""
    counts = np.bincount(labels)
    return 1 / (counts[labels] * np.count_nonzero(counts))


def _class_counts(labels: np.ndarray, predicted: np.ndarray, classes: int) -> list[np.ndarray]:
    """For each class: rows that have it, rows called it, and rows that are both."""
    both = labels[labels == predicted]
    return [np.bincount(rows, minlength=classes) for rows in (labels, predicted, both)]


def per_class(labels: np.ndarray, predicted: np.ndarray, classes: int) -> PerClass:
    support, called, right = _class_counts(labels, predicted, classes)

    def ratios(parts: np.ndarray, wholes: np.ndarray) -> list[float | None]:
        return [part / whole if whole else None for part, whole in zip(parts, wholes, strict=True)]

    return PerClass(
        rows=support.tolist(),
        recall=ratios(right, support),
        precision=ratios(right, called),
        f1=ratios(2 * right, support + called),
    )


def confusion(labels: np.ndarray, predicted: np.ndarray) -> Confusion:
    (true, called), count = np.unique(np.stack([labels, predicted]), axis=1, return_counts=True)
    return Confusion(true=true.tolist(), predicted=called.tolist(), count=count.tolist())


def equal_width_bins(confidence: np.ndarray, bins: int) -> np.ndarray:
    """Each row's bin. Bins are (low, high], so a confidence of 1 falls in the last."""
    return np.searchsorted(np.arange(1, bins) / bins, confidence)


def equal_mass_bins(confidence: np.ndarray, bins: int) -> np.ndarray:
    """As many rows in each bin as ties allow; equal confidences are never parted."""
    edges = np.quantile(confidence, np.arange(1, bins) / bins, method="inverted_cdf")
    return np.searchsorted(edges, confidence)


def ece(confidence: np.ndarray, correct: np.ndarray, bin_: np.ndarray) -> float:
    """Top-label expected calibration error: |confidence − accuracy| by bin, weighed by rows."""
    return float(np.abs(np.bincount(bin_, confidence - correct)).sum() / len(confidence))


def perfect_eces(confidence: np.ndarray, bin_: np.ndarray) -> np.ndarray:
    """Draws of the ECE that chance alone gives when every confidence is exactly right."""
    rng = np.random.default_rng(SEED)
    outcomes = (rng.random(len(confidence)) < confidence for _ in range(PERFECT_DRAWS))
    return np.array([ece(confidence, correct, bin_) for correct in outcomes])
