"""The policy that says which images a person must look at, fitted on validation alone.

An image is decided if its label is confident enough, and if every other class is ruled out. The
first condition gives `target_accuracy`, and the second `max_missed`. `max_referred` loosens both.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from calitune import proportions
from calitune.calibration.prior_shift import moved_thresholds
from calitune.core.outputs import Outputs
from calitune.core.task import UNKNOWN
from calitune.decisions.decide import Decisions, decide
from calitune.decisions.stored import Calibration, Thresholds
from calitune.decisions.thresholds import miss_thresholds, referral_threshold

UNBOUNDED = 1.0  # rules a class out at any probability
EVEN = 0.5  # a class that is more probable is never ruled out


@dataclass(frozen=True)
class _Rows:
    """Validation rows as the rule labels them."""

    val: Outputs
    decisions: Decisions[np.ndarray]
    given: np.ndarray  # (N, K) whether each class is the label, or among the labels

    def is_clear(self, ruled_out: np.ndarray) -> np.ndarray:
        """(N,) whether every class that is not given is ruled out."""
        return np.asarray((self.given | (self.decisions.probabilities < ruled_out)).all(axis=1))

    def referral(self, among: np.ndarray, target: float) -> tuple[float | None, bool]:
        """The least confidence for the target on these rows, and whether they show that it holds.

        Multi-label accuracy is counted per label, but a whole image is referred.
        """
        val, decisions = self.val, self.decisions
        known = (val.targets != UNKNOWN).reshape(len(val), -1) & among[:, None]
        hits = (decisions.labels == val.targets).reshape(known.shape)
        chances = decisions.confidence[:, None]
        if not val.task.exclusive:
            chances = np.where(self.given, decisions.probabilities, 1 - decisions.probabilities)
        confidence, groups = (
            decisions.confidence[np.nonzero(known)[0]],
            proportions.of_cells(val.groups, known),
        )
        return referral_threshold(confidence, chances[known], hits[known], groups, target)


def with_referral(calibration: Calibration, val: Outputs, thresholds: Thresholds) -> Thresholds:
    """`thresholds`, which settle the labels, completed by those for referral.

    A class that `val` lacks keeps the calibration's present threshold.
    """
    decision = calibration.decision
    decisions = decide(calibration.replace(thresholds=thresholds), val.task, val.logits)
    rows = _Rows(val, decisions, val.task.one_hot(decisions.labels) == 1)
    least, _ = rows.referral(np.ones(len(val), bool), decision.target_accuracy)

    # Only a wrong label that is also confident can be a miss.
    is_confident = decisions.confidence >= (least or decision.target_accuracy)
    at_risk = ~rows.given & is_confident[:, None]
    truth, bounds = val.task.one_hot(val.targets), decision.miss_bounds(val.classes)
    fitted, is_estimated = miss_thresholds(
        decisions.probabilities, truth, at_risk, val.groups, bounds
    )
    ruled_out = np.minimum(fitted, EVEN)
    if earlier := calibration.thresholds.ruled_out:
        ruled_out = np.where((truth == 1).any(axis=0), ruled_out, earlier)
    ruled_out[np.isnan(bounds)] = UNBOUNDED

    # Accuracy is checked on the rows that remain. Raising the threshold adds no miss.
    remaining = rows.is_clear(ruled_out) & is_confident
    least, is_shown = rows.referral(remaining, decision.target_accuracy) if least else (None, False)
    policy = thresholds.replace(
        referral=least,
        ruled_out=None if np.isnan(bounds).all() else ruled_out.tolist(),
        is_accuracy_estimated=not is_shown,
        estimated_classes=np.flatnonzero(is_estimated).tolist(),
    )
    if decision.max_referred is None or decision.max_referred == 1:
        return policy
    # The images that are referred as unfamiliar take their part of a person's time.
    most = max(decision.max_referred - decision.unfamiliar_share, 0)
    return _loosened(policy, rows, most, decision.target_accuracy)


def _loosened(policy: Thresholds, rows: _Rows, most: float, target: float) -> Thresholds:
    """The policy with its tolerances multiplied by the least factor that refers at most `most`."""
    doubt = max(1 - (policy.referral or target), 1e-9)
    ruled_out = np.array(policy.ruled_out or UNBOUNDED).clip(1e-12)
    others = np.where(rows.given, 0, rows.decisions.probabilities / ruled_out).max(axis=1)
    risks = np.sort(np.maximum((1 - rows.decisions.confidence) / doubt, others))
    # The conformal rank, so that new images keep within the limit on average.
    referred = int(most * (len(risks) + 1)) - 1
    factor = risks[-1 - referred] * (1 + 1e-6) if referred >= 0 else np.inf
    if factor <= 1 and policy.referral is not None:
        return policy
    return policy.replace(
        referral=max(1 - factor * doubt, 0),
        ruled_out=policy.ruled_out and np.minimum(factor * ruled_out, UNBOUNDED).tolist(),
        is_loosened=True,
    )


def sensitivities(calibration: Calibration, val: Outputs) -> tuple[np.ndarray, np.ndarray]:
    """As `miss_thresholds`, for `target_sensitivity`: any row below a threshold is missed."""
    probabilities = val.task.probabilities(calibration.applied(val.logits))
    truth, bound = val.task.one_hot(val.targets), 1 - calibration.decision.target_sensitivity
    bounds = np.where((truth == 1).any(axis=0), bound, np.nan)
    return miss_thresholds(probabilities, truth, np.ones(truth.shape, bool), val.groups, bounds)


def moved_policy(thresholds: Thresholds, steps: np.ndarray, scales: ArrayLike = 1.0) -> Thresholds:
    """The thresholds that rule out the same images, after each class's log odds have moved."""
    if not thresholds.ruled_out:
        return thresholds
    moved = moved_thresholds(thresholds.ruled_out, steps, scales)
    return thresholds.replace(ruled_out=moved.tolist())
