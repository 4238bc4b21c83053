"""Rules that threshold a probability: chosen on validation, measured on held-out data."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from calitune.calibration.intervals import accuracy_interval
from calitune.calibration.scores import ClassCounts, Predictions, candidate_thresholds
from calitune.params.decision import DecisionParams

REFERRAL_CANDIDATES = 100


@dataclass(frozen=True)
class Thresholds:
    """Each is None when validation cannot support its target."""

    referral: float | None  # the least confidence that is not referred
    conformal: float | None  # the least probability that puts a class in the prediction set
    sensitivity: float | None  # the least probability that counts as positive; two classes only


def choose_thresholds(
    val: Predictions, groups: np.ndarray | None, targets: DecisionParams, positive: int | None
) -> Thresholds:
    of_truth = val.probabilities[np.arange(len(val.labels)), val.labels]
    sensitivity = None
    if positive is not None:
        sensitivity = conformal_threshold(
            of_truth[val.labels == positive], targets.target_sensitivity
        )
    return Thresholds(
        referral=referral_threshold(val, groups, targets.target_accuracy),
        conformal=conformal_threshold(of_truth, targets.coverage),
        sensitivity=sensitivity,
    )


def referral_threshold(val: Predictions, groups: np.ndarray | None, target: float) -> float | None:
    """The lowest confidence above which accuracy's interval lies wholly at or over `target`."""
    for threshold in candidate_thresholds(val.confidence, REFERRAL_CANDIDATES):
        kept = val.confidence >= threshold
        low, _ = accuracy_interval(val.correct[kept], None if groups is None else groups[kept])
        if low >= target:
            return float(threshold)
    return None


def conformal_threshold(values: np.ndarray, share: float) -> float | None:
    """The highest threshold that a new value reaches with a probability of at least `share`."""
    # A new value is equally likely to fall in each of the n + 1 gaps between the sorted ones.
    rank = math.floor((len(values) + 1) * (1 - share) + 1e-9)
    return float(np.sort(values)[min(rank, len(values)) - 1]) if rank >= 1 else None


def is_referred(probabilities: np.ndarray, threshold: float | None) -> np.ndarray:
    """Without a threshold no confidence is known to be enough, so every row is referred."""
    return probabilities.max(axis=1) < (math.inf if threshold is None else threshold)


def measure_referral(
    test: Predictions, groups: np.ndarray | None, threshold: float | None
) -> dict[str, Any]:
    kept = ~is_referred(test.probabilities, threshold)
    accuracy = interval = None
    if kept.any():
        accuracy = float(test.correct[kept].mean())
        interval = accuracy_interval(test.correct[kept], None if groups is None else groups[kept])
    return {
        "threshold": threshold,
        "kept": float(kept.mean()),
        "accuracy": accuracy,
        "interval": interval,
    }


def measure_sets(test: Predictions, threshold: float | None) -> dict[str, Any]:
    """Without a threshold every set holds every class."""
    members = test.probabilities >= (threshold or 0.0)
    sizes = members.sum(axis=1)
    return {
        "threshold": threshold,
        "coverage": float(members[np.arange(len(sizes)), test.labels].mean()),
        "size": float(sizes.mean()),
        "empty": float((sizes == 0).mean()),
    }


def measure_rules(
    test: Predictions, frequencies: list[float], positive: int | None, threshold: float | None
) -> dict[str, dict[str, float | None]]:
    """The rules for rare classes, beside the plain one."""
    rules = {
        "most_probable": test.predicted,
        "balanced": (test.probabilities / frequencies).argmax(axis=1),
    }
    if positive is not None and threshold is not None:
        flagged = test.probabilities[:, positive] >= threshold
        rules["target_sensitivity"] = np.where(flagged, positive, 1 - positive)
    return {name: _measure_rule(test, called, positive) for name, called in rules.items()}


def _measure_rule(
    test: Predictions, called: np.ndarray, positive: int | None
) -> dict[str, float | None]:
    counts = ClassCounts.of(test.labels, called, test.probabilities.shape[1], np.ones(len(called)))
    figures: dict[str, float | None] = {
        "accuracy": float((called == test.labels).mean()),
        "balanced_accuracy": counts.balanced_accuracy(),
    }
    if positive is not None:
        for name, label in (("sensitivity", positive), ("specificity", 1 - positive)):
            figures[name] = float(counts.recall()[label]) if counts.support[label] else None
    return figures
