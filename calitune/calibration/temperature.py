"""Temperature scaling: the one T > 0 for which softmax(logits / T) has the least NLL.

NLL is convex in β = 1/T, so the answer is the one root of its slope. Measure each logit as its
gap below the row's largest. The slope is then the labels' mean gap less the mean gap that the
probabilities expect, and the curvature is the gaps' variance under those probabilities.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from calitune.calibration.logits import checked
from calitune.calibration.stored import Outcome

CHUNK = 131_072  # values at a time: the scratch arrays stay in the processor's cache
LARGE = 4_000_000  # values from which speed matters more than the sixth digit
WARM_START_STRIDE = 32
FLAT = 1000  # a temperature this many times the logits' spread gives near-uniform probabilities
TOLERANCE = 1e-4  # Newton's error after a step is about the square of that step
LARGE_TOLERANCE = 2e-3

Equation = Callable[[float], tuple[float, float]]  # β to a rising value and its derivative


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


def nll_derivatives(
    logits: np.ndarray, labels: np.ndarray, beta: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's first and second derivative of NLL by β, both (N,)."""
    slopes, curvatures = [], []
    for rows, gaps in _gaps(logits):
        label_gap = gaps[np.arange(len(gaps)), labels[rows]].astype(np.float64)
        _, mean, variance = _moments(gaps, beta)
        slopes.append(label_gap - mean)
        curvatures.append(variance)
    return np.concatenate(slopes), np.concatenate(curvatures)


def _fit(logits: np.ndarray, labels: np.ndarray) -> TemperatureFit:
    label_gap, spread = _mean_gaps(logits, labels)
    if spread < 1e-20:
        return TemperatureFit(1.0, "no_signal")
    if label_gap >= spread:  # NLL already rises at β = 0, where every class is equally likely
        return TemperatureFit(FLAT * spread, "no_signal")
    if label_gap == 0:
        return TemperatureFit(1 / _root(_succession(logits), 1 / spread, spread), "no_mistakes")

    def slope(beta: float) -> tuple[float, float]:
        slopes, curvatures = nll_derivatives(logits, labels, beta)
        return float(slopes.mean()), float(curvatures.mean())

    start, tolerance = 2 / spread, TOLERANCE
    if logits.size > LARGE and len(labels) > WARM_START_STRIDE:
        # From a sample's answer, two passes over all the rows are usually enough.
        sample = _fit(logits[::WARM_START_STRIDE], labels[::WARM_START_STRIDE])
        start, tolerance = 1 / sample.temperature, LARGE_TOLERANCE
    return TemperatureFit(1 / _root(slope, start, spread, tolerance), "minimum")


def _mean_gaps(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The mean gap of the labels, and of all classes: the logits' spread."""
    of_labels = of_all = 0.0
    for rows, gaps in _gaps(logits):
        of_labels += float(gaps[np.arange(len(gaps)), labels[rows]].sum())
        of_all += float(_row_sums(gaps).sum())
    return of_labels / len(logits), of_all / logits.size


def _succession(logits: np.ndarray) -> Equation:
    """Mean confidence less (N + 1) / (N + 2). Classes that tie for the top count as one."""
    target = (len(logits) + 1) / (len(logits) + 2)

    def excess(beta: float) -> tuple[float, float]:
        confidence = derivative = 0.0
        for _, gaps in _gaps(logits):
            ties = (gaps == 0).sum(axis=1)
            total, mean, _ = _moments(gaps, beta)
            confidence += float((ties / total).sum())
            derivative += float((ties / total) @ mean)
        return confidence / len(logits) - target, derivative / len(logits)

    return excess


def _root(equation: Equation, start: float, spread: float, tolerance: float = TOLERANCE) -> float:
    """Newton's method on log β, with bisection whenever a step would leave the bracket."""
    low, high = math.log(1e-9 / spread), math.log(1e18 / spread)
    position = math.log(start)
    for _ in range(200):
        beta = math.exp(position)
        value, derivative = equation(beta)
        low, high = (position, high) if value < 0 else (low, position)
        # Far from the root the curve is flat, and an unlimited step would be wild.
        step = -value / max(beta * derivative, abs(value), 1e-300)
        if abs(step) < tolerance or high - low < tolerance**2:
            return math.exp(position + step if low <= position + step <= high else position)
        position = position + step if low < position + step < high else (low + high) / 2
    return math.exp(position)


def _gaps(logits: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """A few rows at a time, each logit's distance below its row's largest."""
    single = logits.size > LARGE and logits.itemsize <= 4
    count = max(1, CHUNK // logits.shape[1])
    for first in range(0, len(logits), count):
        rows = slice(first, first + count)
        chunk = logits[rows].astype(np.float32 if single else np.float64, copy=False)
        yield rows, chunk.max(axis=1, keepdims=True) - chunk


def _moments(gaps: np.ndarray, beta: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each row, the softmax's denominator, and the gaps' mean and variance under it."""
    weights = gaps * -beta
    np.exp(weights, out=weights)
    total = _row_sums(weights)
    weights *= gaps
    mean = _row_sums(weights) / total
    return total, mean, np.vecdot(weights, gaps) / total - mean**2


def _row_sums(values: np.ndarray) -> np.ndarray:
    return np.einsum("nk->n", values).astype(np.float64)  # faster than `sum`
