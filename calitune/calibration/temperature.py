"""Temperature scaling: the one T > 0 for which softmax(logits / T) has the least NLL.

NLL is convex in β = 1/T, so the answer is the one root of its slope. Measure each logit as its
gap below the row's largest. The slope is then the labels' mean gap less the mean gap that the
probabilities expect, and the curvature is the gaps' variance under those probabilities.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from calitune.calibration import newton
from calitune.calibration.logits import checked

Outcome = Literal["minimum", "no_mistakes", "no_signal"]

FLAT = 1000  # a temperature this many times the logits' spread gives near-uniform probabilities
WARM_START_STRIDE = 32
WARM_START_TOLERANCE = 2e-3


def mean_nll(logits: np.ndarray, labels: np.ndarray, temperature: float) -> float:
    """The objective. `fit_temperature` minimises it through its derivatives, which is quicker."""
    scaled = logits / temperature
    log_probabilities = scaled - np.logaddexp.reduce(scaled, axis=1, keepdims=True)
    return -float(log_probabilities[np.arange(len(labels)), labels].mean())


@dataclass(frozen=True)
class TemperatureFit:
    """`outcome` is "minimum" unless NLL has no finite minimum; `fit_temperature` says more."""

    temperature: float
    outcome: Outcome


def fit_temperature(logits: ArrayLike, labels: ArrayLike) -> TemperatureFit:
    """Fit T on validation logits, (N, K) or (N,) for two classes, and (N,) class indices.

    NLL has no finite minimum in two cases. With "no_mistakes" it falls as T shrinks to 0, and T
    is set so that mean confidence is (N + 1) / (N + 2), by the rule of succession. With
    "no_signal" it falls as T grows, and T is set so that the probabilities are nearly uniform.
    """
    return _fit(*checked(logits, labels))


def _fit(logits: np.ndarray, labels: np.ndarray) -> TemperatureFit:
    label_gap, spread = _mean_gaps(logits, labels)
    if spread < 1e-20:
        return TemperatureFit(1.0, "no_signal")
    if label_gap >= spread:  # NLL already rises at β = 0, where every class is equally likely
        return TemperatureFit(FLAT * spread, "no_signal")
    if label_gap == 0:
        beta = newton.root(_succession(logits), 1 / spread, spread)
        return TemperatureFit(1 / beta, "no_mistakes")

    def slope(beta: float) -> tuple[float, float]:
        slopes, curvatures = nll_derivatives(logits, labels, beta)
        return float(slopes.mean()), float(curvatures.mean())

    start, tolerance = 2 / spread, newton.TOLERANCE
    if logits.size > newton.LARGE and len(labels) > WARM_START_STRIDE:
        # Warm-started from a subsample's fit, two passes over all the rows are usually enough.
        sample = _fit(logits[::WARM_START_STRIDE], labels[::WARM_START_STRIDE])
        start, tolerance = 1 / sample.temperature, WARM_START_TOLERANCE
    return TemperatureFit(1 / newton.root(slope, start, spread, tolerance), "minimum")


def nll_derivatives(
    logits: np.ndarray, labels: np.ndarray, beta: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's first and second derivative of NLL by β, both (N,)."""
    slopes, curvatures = [], []
    for rows, gaps in newton.chunked_gaps(logits):
        label_gap = gaps[np.arange(len(gaps)), labels[rows]].astype(np.float64)
        _, mean, variance = newton.moments(gaps, beta)
        slopes.append(label_gap - mean)
        curvatures.append(variance)
    return np.concatenate(slopes), np.concatenate(curvatures)


def _mean_gaps(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The mean gap of the labels, and of all classes: the logits' spread."""
    of_labels = of_all = 0.0
    for rows, gaps in newton.chunked_gaps(logits):
        of_labels += float(gaps[np.arange(len(gaps)), labels[rows]].sum())
        of_all += float(newton.row_sums(gaps).sum())
    return of_labels / len(logits), of_all / logits.size


def _succession(logits: np.ndarray) -> newton.Equation:
    """Mean confidence less (N + 1) / (N + 2). Classes that tie for the top count as one."""
    target = (len(logits) + 1) / (len(logits) + 2)

    def excess(beta: float) -> tuple[float, float]:
        confidence = derivative = 0.0
        for _, gaps in newton.chunked_gaps(logits):
            ties = (gaps == 0).sum(axis=1)
            total, mean, _ = newton.moments(gaps, beta)
            confidence += float((ties / total).sum())
            derivative += float((ties / total) @ mean)
        return confidence / len(logits) - target, derivative / len(logits)

    return excess
