"""Platt scaling of multi-label logits: a scale and an offset per label, after the temperature."""

import numpy as np
from scipy.special import expit

from calitune.core.outputs import Outputs
from calitune.core.task import UNKNOWN

FEWEST_OF_EACH = 5  # rows with a label, and rows without it, from which it is fitted
WIDTHS = (0.1, 0.3, 1.0, 3.0)  # how far the labels' offsets may lie from 0
SCALE_WIDTH = 0.25  # how far their scales may lie from 1, as a multiple of that
LEAST_SCALE = 0.05  # above 0, so that a label's ranking of the images never changes


def can_be_fitted(targets: np.ndarray) -> np.ndarray:
    """(K,) whether each label has enough rows with it and without it."""
    return np.minimum((targets == 1).sum(axis=0), (targets == 0).sum(axis=0)) >= FEWEST_OF_EACH


def fit_scales_and_offsets(val: Outputs, temperature: float) -> tuple[np.ndarray, np.ndarray]:
    """Both (K,), for sigmoid(scale · logit / temperature + offset).

    A normal prior holds them near 1 and 0, so a label moves only as far as its rows support. The
    prior's width is the one under which the labels are likeliest (empirical Bayes).
    """
    used = (val.targets != UNKNOWN) & can_be_fitted(val.targets)
    log_odds = np.where(used, val.logits.astype(np.float64) / temperature, 0.0)
    fits = [_fit_at_width(log_odds, val.targets == 1, used, width) for width in WIDTHS]
    _, scales, offsets = min(fits, key=lambda fit: fit[0])
    return scales, offsets


def _fit_at_width(
    log_odds: np.ndarray, present: np.ndarray, used: np.ndarray, width: float
) -> tuple[float, np.ndarray, np.ndarray]:
    """Minus the log of the evidence for this width, then the scales and the offsets.

    The unknowns are each label's steps from the prior's centre, in units of its width.
    """
    from scipy.optimize import minimize  # slow to import, and only this task needs it

    labels, scale_width = log_odds.shape[1], SCALE_WIDTH * width
    by_scale, by_offset = scale_width * log_odds, width * used  # what one step adds to a cell

    def moved(steps: np.ndarray) -> np.ndarray:
        return np.asarray(log_odds + steps[:labels] * by_scale + steps[labels:] * by_offset)

    def loss_and_gradient(steps: np.ndarray) -> tuple[float, np.ndarray]:
        cells = moved(steps)
        nll = np.logaddexp(0.0, np.where(present, -cells, cells)).sum(where=used)
        excess = expit(cells) - present
        slopes = np.r_[(excess * by_scale).sum(axis=0), (excess * by_offset).sum(axis=0)]
        return nll + steps @ steps / 2, slopes + steps

    bounds = [((LEAST_SCALE - 1) / scale_width, np.inf)] * labels + [(-np.inf, np.inf)] * labels
    found = minimize(loss_and_gradient, np.zeros(2 * labels), jac=True, bounds=bounds)

    # Laplace's approximation: the determinant of each label's curvature charges for its freedom.
    probabilities = expit(moved(found.x))
    variances = probabilities * (1 - probabilities)
    of_scale = 1 + (variances * by_scale**2).sum(axis=0)
    of_offset = 1 + (variances * by_offset**2).sum(axis=0)
    mixed = (variances * by_scale * by_offset).sum(axis=0)
    charge = np.log(of_scale * of_offset - mixed**2).sum() / 2
    return found.fun + charge, 1 + scale_width * found.x[:labels], width * found.x[labels:]
