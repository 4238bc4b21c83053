"""Prior shift: the classes look as they did in training, and only their prevalences differ."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, logit, ndtri, softmax

from calitune.core.outputs import Outputs
from calitune.proportions import design_effect, numbered

# The expected prevalences are rejected when a class gains this many times the probability that it
# loses, or the reverse, at this level of significance.
IMBALANCE, IMBALANCE_ALPHA = 2, 0.001


def implied_prevalences(calibrated: np.ndarray, val: Outputs, expected: np.ndarray) -> np.ndarray:
    """(K,) the class prior that softmax(`calibrated`) implies; `expected`, unless labels reject it.

    At those prevalences, each class gains as much probability on the other classes' rows as it
    loses on its own. That is a linear equation, whatever the proportions of the rows at hand.
    """
    present, targets, counts = np.unique(val.targets, return_inverse=True, return_counts=True)
    probabilities = softmax(calibrated[:, present] + np.log(counts / expected[present]), axis=1)
    first_rows = counts.cumsum() - counts
    flows = np.add.reduceat(probabilities[targets.argsort()], first_rows)  # true × predicted
    own = flows.diagonal()
    gained, lost = flows.sum(axis=0) - own, counts - own

    # The variance of gained − lost: the larger of the model-based and the empirical estimate.
    squares = (probabilities**2).sum(axis=0)
    variance = np.maximum(gained + own - squares, squares + counts - 2 * own).clip(1)
    variance *= design_effect(probabilities.argmax(1) == targets, numbered(val.groups, len(val)))
    significant = (gained - lost) ** 2 > ndtri(IMBALANCE_ALPHA / 2 / len(counts)) ** 2 * variance
    large = np.maximum(gained, lost) > IMBALANCE * np.minimum(gained, lost)
    if not (significant & large).any():
        return expected

    flows += 0.5 / len(counts)  # so that a class which is never confused keeps its prevalence
    balance = flows.T - np.diag(flows.sum(axis=1))
    found = expected[present] * np.linalg.solve(balance + 1, np.ones(len(counts)))
    prevalences = expected.copy()
    prevalences[present] = found / found.sum() * expected[present].sum()
    return prevalences


def moved_thresholds(
    thresholds: ArrayLike, steps: ArrayLike, scales: ArrayLike = 1.0
) -> np.ndarray:
    """Map thresholds through log odds -> scales · log odds + steps, so that no decision changes."""
    unchanged = np.isclose(steps, 0) & np.isclose(scales, 1)
    return np.where(unchanged, thresholds, expit(np.multiply(scales, logit(thresholds)) + steps))


def likeliest_prevalences(prevalences: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """(K,) the class prior of unlabelled rows, by EM from the old one (Saerens et al., 2002)."""
    likelihoods = probabilities / prevalences
    for _ in range(1000):
        weighted = likelihoods * prevalences
        # A pseudocount of a half, so that a class which this batch lacks stays possible.
        counts = (weighted / weighted.sum(axis=1, keepdims=True)).sum(axis=0) + 0.5
        before, prevalences = prevalences, counts / counts.sum()
        if np.abs(prevalences - before).max() < 1e-7:
            break
    return prevalences
