"""Platt scaling of multi-label logits: a scale and an offset per label, after the temperature."""

import numpy as np
from scipy.special import expit

from calitune.core.outputs import Outputs
from calitune.core.task import UNKNOWN

FEWEST_OF_EACH = 5  # positive rows, and negative ones, that a label needs to be fitted
WIDTHS = (0.1, 0.3, 1.0, 3.0)  # candidates for the standard deviation of the offsets' prior
SCALE_WIDTH = 0.25  # that of the scales' prior, as a multiple of the offsets'
LEAST_SCALE = 0.05  # above 0, so that a label's ranking of the images never changes


def can_be_fitted(targets: np.ndarray) -> np.ndarray:
    """(K,) whether each label has enough rows with it and without it."""
    return np.minimum((targets == 1).sum(axis=0), (targets == 0).sum(axis=0)) >= FEWEST_OF_EACH


def fit_scales_and_offsets(val: Outputs, temperature: float) -> tuple[np.ndarray, np.ndarray]:
    """The (K,) scales and offsets for sigmoid(scale · logit / temperature + offset).

    A normal prior holds them near 1 and 0, so a label moves only as far as its rows support. The
    prior's width is the one with the highest marginal likelihood (empirical Bayes).
    """
    used = (val.targets != UNKNOWN) & can_be_fitted(val.targets)
    log_odds = np.where(used, val.logits.astype(np.float64) / temperature, 0.0)
    fits = [_fit_at_width(log_odds, val.targets == 1, used, width) for width in WIDTHS]
    _, scales, offsets = min(fits, key=lambda fit: fit[0])
    return scales, offsets


def _fit_at_width(
    log_odds: np.ndarray, present: np.ndarray, used: np.ndarray, width: float
) -> tuple[float, np.ndarray, np.ndarray]:
    """The negative log marginal likelihood at this width, then the MAP scales and offsets.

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
        residuals = expit(cells) - present
        gradient = np.r_[(residuals * by_scale).sum(axis=0), (residuals * by_offset).sum(axis=0)]
        return nll + steps @ steps / 2, gradient + steps

    bounds = [((LEAST_SCALE - 1) / scale_width, np.inf)] * labels + [(-np.inf, np.inf)] * labels
    found = minimize(loss_and_gradient, np.zeros(2 * labels), jac=True, bounds=bounds)

    # Laplace's approximation adds half the log determinant of each label's 2×2 Hessian.
    probabilities = expit(moved(found.x))
    variances = probabilities * (1 - probabilities)
    of_scale = 1 + (variances * by_scale**2).sum(axis=0)
    of_offset = 1 + (variances * by_offset**2).sum(axis=0)
    mixed = (variances * by_scale * by_offset).sum(axis=0)
    penalty = np.log(of_scale * of_offset - mixed**2).sum() / 2
    return found.fun + penalty, 1 + scale_width * found.x[:labels], width * found.x[labels:]
