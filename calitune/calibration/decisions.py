"""From logits to what a user is told. Prediction and evaluation both call `decide`.

It serves in a small install, so it needs NumPy alone.
"""

from dataclasses import dataclass

import numpy as np

from calitune.calibration.stored import Calibration, Thresholds
from calitune.core.errors import CalituneError
from calitune.core.task import MultiLabel, Task


@dataclass(frozen=True)
class Decisions:
    """With several labels an image, `labels` is (N, K) of 0 and 1, `confidence` is that of the
    least sure answer, and a set holds the labels that are given or too unsure to be ruled out.
    """

    probabilities: np.ndarray  # (N, K)
    labels: np.ndarray  # (N,) by the rule
    confidence: np.ndarray  # (N,) the probability of that label, which need not be the largest
    unsure: np.ndarray  # (N,) whether the confidence is too low to go without a person
    sets: np.ndarray  # (N, K) whether each class is in the row's prediction set


def decide(calibration: Calibration, task: Task, logits: np.ndarray) -> Decisions:
    """Apply the calibration, its rule and its thresholds to (N, K) uncalibrated logits."""
    if len(calibration.frequencies) != len(task.classes):
        raise CalituneError(
            f"the calibration is damaged: it has {len(calibration.frequencies)} frequencies, and "
            f"the model has {len(task.classes)} classes."
        )
    if calibration.task_name != task.name:
        raise CalituneError(
            f"the calibration is damaged: its task is {calibration.task_name!r}, and the model's "
            f"is {task.name!r}."
        )
    logits = calibration.shifted(logits)
    probabilities = task.probabilities(logits, calibration.temperature)
    if isinstance(task, MultiLabel):
        return _each_label(calibration.thresholds, probabilities)
    labels = calibration.rule.labels(calibration, logits, probabilities)
    confidence = probabilities[np.arange(len(labels)), labels]
    unsure = _unsure(confidence, calibration.thresholds)
    sets = probabilities >= _least_in_set(calibration.thresholds)
    return Decisions(probabilities, labels, confidence, unsure, sets)


def _each_label(thresholds: Thresholds, probabilities: np.ndarray) -> Decisions:
    given = probabilities >= np.array(thresholds.present)
    confidence = np.where(given, probabilities, 1 - probabilities)
    unsure = _unsure(confidence, thresholds)
    return Decisions(
        probabilities=probabilities,
        labels=given.astype(np.int8),
        confidence=confidence.min(axis=1),
        unsure=np.asarray(unsure.any(axis=1)),
        sets=given | unsure,
    )


def _unsure(confidence: np.ndarray, thresholds: Thresholds) -> np.ndarray:
    """Without a threshold no confidence is known to be enough."""
    return confidence < (np.inf if thresholds.referral is None else thresholds.referral)


def _least_in_set(thresholds: Thresholds) -> np.ndarray:
    """Without a threshold every set holds every class."""
    return np.array(thresholds.conformal_by_class or thresholds.conformal or 0.0)
