"""Every score, once. `weights` say how often each row counts, which is all a bootstrap needs."""

from dataclasses import dataclass

import numpy as np


def log_softmax(logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    scaled = np.array(logits, dtype=np.float64)
    scaled -= scaled.max(axis=1, keepdims=True)
    scaled /= temperature
    return scaled - np.log(np.exp(scaled).sum(axis=1, keepdims=True))


@dataclass(frozen=True)
class Predictions:
    """What a model says about each row at one temperature. Arrays are (N,) unless noted."""

    labels: np.ndarray
    predicted: np.ndarray
    correct: np.ndarray
    log_probabilities: np.ndarray  # (N, K)
    probabilities: np.ndarray  # (N, K)
    confidence: np.ndarray
    nll: np.ndarray
    brier: np.ndarray

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray, temperature: float = 1.0) -> "Predictions":
        log_probabilities = log_softmax(logits, temperature)
        probabilities = np.exp(log_probabilities)
        # From the logits, so that rounding at an extreme temperature cannot change a label.
        predicted = logits.argmax(axis=1)
        truth = np.arange(len(labels)), labels
        brier = np.vecdot(probabilities, probabilities) - 2 * probabilities[truth] + 1
        return cls(
            labels=labels,
            predicted=predicted,
            correct=predicted == labels,
            log_probabilities=log_probabilities,
            probabilities=probabilities,
            confidence=probabilities.max(axis=1),
            nll=0.0 - log_probabilities[truth],
            # For two classes the custom is (p − y)², half the sum over both.
            brier=brier / 2 if logits.shape[1] == 2 else brier,
        )


@dataclass(frozen=True)
class ClassCounts:
    """For each class, (K,): rows that have it, rows called it, and rows that are both."""

    support: np.ndarray
    called: np.ndarray
    hits: np.ndarray

    @classmethod
    def of(
        cls, labels: np.ndarray, predicted: np.ndarray, classes: int, weights: np.ndarray
    ) -> "ClassCounts":
        return cls(
            support=np.bincount(labels, weights, classes),
            called=np.bincount(predicted, weights, classes),
            hits=np.bincount(labels, weights * (labels == predicted), classes),
        )

    def recall(self) -> np.ndarray:
        return _ratio(self.hits, self.support)

    def precision(self) -> np.ndarray:
        return _ratio(self.hits, self.called)

    def f1(self) -> np.ndarray:
        return _ratio(2 * self.hits, self.support + self.called)

    def balanced_accuracy(self) -> float:
        return _mean_of_defined(self.recall())

    def macro_f1(self) -> float:
        return _mean_of_defined(self.f1())


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, np.nan)


def _mean_of_defined(values: np.ndarray) -> float:
    defined = values[~np.isnan(values)]
    return float(defined.sum() / len(defined))


def mean(values: np.ndarray, weights: np.ndarray) -> float:
    return float(values @ weights / weights.sum())


def equal_width_bins(confidence: np.ndarray, bins: int) -> np.ndarray:
    """Each row's bin. Bins are (low, high], so a confidence of 1 falls in the last."""
    return np.searchsorted(np.arange(1, bins) / bins, confidence)


def equal_mass_bins(confidence: np.ndarray, bins: int) -> np.ndarray:
    """As many rows in each bin as ties allow; equal confidences are never parted."""
    edges = np.quantile(confidence, np.arange(1, bins) / bins, method="inverted_cdf")
    return np.searchsorted(edges, confidence)


def ece(
    confidence: np.ndarray, correct: np.ndarray, bin_: np.ndarray, weights: np.ndarray
) -> float:
    """Top-label expected calibration error: |confidence − accuracy| by bin, weighed by rows."""
    gaps = np.bincount(bin_, weights * (confidence - correct))
    return float(np.abs(gaps).sum() / weights.sum())


def ece_floor(confidence: np.ndarray, bin_: np.ndarray, draws: int = 200) -> float:
    """The ECE that chance alone gives, on average, when every confidence is exactly right."""
    rng = np.random.default_rng(0)
    ones = np.ones(len(confidence))
    outcomes = (rng.random(len(confidence)) < confidence for _ in range(draws))
    return float(np.mean([ece(confidence, correct, bin_, ones) for correct in outcomes]))


def auroc(predictions: Predictions) -> float | None:
    """One class against the rest, averaged over the classes present; None with only one."""
    present = np.unique(predictions.labels)
    if len(present) < 2:
        return None
    ranking = predictions.log_probabilities
    if ranking.shape[1] == 2:  # log odds keep their order where probabilities round to 1
        ranking = ranking - ranking[:, ::-1]
    areas = []
    for label in present:
        members = predictions.labels == label
        own, others = ranking[members, label], np.sort(ranking[~members, label])
        beaten = np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")
        areas.append(beaten.mean() / 2 / len(others))  # a tie counts half
    return float(np.mean(areas))


def confusion(predictions: Predictions) -> dict[str, list[int]]:
    """The confusion matrix's cells that are not zero, so its size is bounded by the rows."""
    pairs = np.stack([predictions.labels, predictions.predicted])
    (true, predicted), count = np.unique(pairs, axis=1, return_counts=True)
    return {"true": true.tolist(), "predicted": predicted.tolist(), "count": count.tolist()}


def reliability(predictions: Predictions, bins: int) -> dict[str, list[float]]:
    """Mean confidence, accuracy and rows of each equal-width bin that is not empty."""
    bin_ = equal_width_bins(predictions.confidence, bins)
    rows = np.bincount(bin_)
    used = rows > 0
    return {
        "confidence": (np.bincount(bin_, predictions.confidence)[used] / rows[used]).tolist(),
        "accuracy": (np.bincount(bin_, predictions.correct)[used] / rows[used]).tolist(),
        "rows": rows[used].tolist(),
    }


def candidate_thresholds(confidence: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` rising thresholds that keep evenly spaced shares of the rows, from all."""
    return np.unique(np.sort(confidence)[np.arange(count) * len(confidence) // count])


def risk_coverage(predictions: Predictions, points: int = 40) -> dict[str, list[float]]:
    """The error rate among the most confident rows, against the share of rows kept."""
    thresholds = candidate_thresholds(predictions.confidence, points)
    kept = [predictions.confidence >= threshold for threshold in thresholds]
    return {
        "coverage": [float(rows.mean()) for rows in kept],
        "risk": [1 - float(predictions.correct[rows].mean()) for rows in kept],
    }
