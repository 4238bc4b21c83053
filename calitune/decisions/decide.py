"""From logits to labels, referrals and prediction sets, for prediction and evaluation alike.

It imports only NumPy, to suit an install for serving. The ONNX graph is traced through the same
code, with `xp` standing for NumPy or torch.
"""

from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING, Generic

import numpy as np

from calitune.core.errors import CalituneError
from calitune.core.task import Array, Task, TaskName
from calitune.decisions.stored import Calibration

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Decisions(Generic[Array]):
    """What is decided for N rows. For multi-label, `labels` is (N, K) of 0 and 1, `confidence` is
    the lowest over the labels, and a set holds those that are given or too unsure to rule out.
    """

    probabilities: Array  # (N, K)
    labels: Array  # (N,) by the rule
    confidence: Array  # (N,) the probability of that label, which need not be the largest
    unsure: Array  # (N,) whether the confidence is too low, or another class is not ruled out
    sets: Array  # (N, K) whether each class is in the row's prediction set


def decide(calibration: Calibration, task: Task, logits: np.ndarray) -> Decisions[np.ndarray]:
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
    return TASK_DECIDERS[task.name](calibration).on_arrays(logits, probabilities)


@dataclass(frozen=True)
class SingleLabelDecider:
    calibration: Calibration

    def on_arrays(self, logits: np.ndarray, probabilities: np.ndarray) -> Decisions[np.ndarray]:
        labels = self.calibration.rule.labels(self.calibration.fitted, logits, probabilities)
        return self._decide(np, probabilities, labels)

    def in_graph(self, torch: ModuleType, calibrated: "Tensor") -> "Decisions[Tensor]":
        probabilities = calibrated.softmax(1)
        weights = torch.tensor(self.calibration.rule.label_weights(self.calibration.fitted))
        return self._decide(torch, probabilities, (probabilities * weights).argmax(1))

    def graph_metadata(self) -> dict[str, list[float] | None]:
        """What a caller needs to get the labels from a graph's probabilities."""
        return {"label_weights": self.calibration.rule.label_weights(self.calibration.fitted)}

    def _decide(self, xp: ModuleType, probabilities: Array, labels: Array) -> Decisions[Array]:
        thresholds = self.calibration.thresholds
        is_label = labels[:, None] == xp.arange(probabilities.shape[1])
        confidence = xp.amax(xp.where(is_label, probabilities, 0), 1)
        # Without a threshold every set holds every class.
        least_in_set = thresholds.conformal_by_class or thresholds.conformal or 0.0
        sets = probabilities >= xp.asarray(least_in_set)
        unsure = _unsure(confidence, self.calibration)
        if thresholds.ruled_out:
            is_open = ~is_label & (probabilities >= xp.asarray(thresholds.ruled_out))
            unsure, sets = unsure | xp.any(is_open, 1), sets | is_open | is_label
        return Decisions(probabilities, labels, confidence, unsure, sets)


@dataclass(frozen=True)
class MultiLabelDecider:
    calibration: Calibration

    def on_arrays(self, logits: np.ndarray, probabilities: np.ndarray) -> Decisions[np.ndarray]:
        decisions = self._decide(np, probabilities)
        return replace(decisions, labels=decisions.labels.astype(np.int8))

    def in_graph(self, torch: ModuleType, calibrated: "Tensor") -> "Decisions[Tensor]":
        return self._decide(torch, calibrated.sigmoid())

    def graph_metadata(self) -> dict[str, list[float] | None]:
        return {"label_thresholds": self.calibration.thresholds.present}

    def _decide(self, xp: ModuleType, probabilities: Array) -> Decisions[Array]:
        thresholds = self.calibration.thresholds
        given = probabilities >= xp.asarray(thresholds.present)
        confidence = xp.where(given, probabilities, 1 - probabilities)
        unsure = _unsure(confidence, self.calibration)
        if thresholds.ruled_out:
            unsure = unsure | (~given & (probabilities >= xp.asarray(thresholds.ruled_out)))
        sets = given | unsure
        return Decisions(probabilities, given, xp.amin(confidence, 1), xp.any(unsure, 1), sets)


TASK_DECIDERS: dict[TaskName, type[SingleLabelDecider | MultiLabelDecider]] = {
    "single": SingleLabelDecider,
    "multi": MultiLabelDecider,
}


def _unsure(confidence: Array, calibration: Calibration) -> Array:
    """Whether the confidence is below the referral threshold. Without one, it always is."""
    least = calibration.least_confidence
    return confidence < (np.inf if least is None else least)
