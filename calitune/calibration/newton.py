"""The numerics of `temperature.py`: Newton's method, and the softmax's moments in chunks."""

import math
from collections.abc import Callable, Iterator

import numpy as np

CHUNK = 131_072  # values at a time: the scratch arrays stay in the processor's cache
LARGE = 4_000_000  # values from which speed matters more than the sixth digit
TOLERANCE = 1e-4  # Newton's error after a step is about the square of that step

Equation = Callable[[float], tuple[float, float]]  # an increasing f, as β -> (f(β), f'(β))


def root(equation: Equation, start: float, spread: float, tolerance: float = TOLERANCE) -> float:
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


def chunked_gaps(logits: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """A few rows at a time, each logit's distance below its row's largest."""
    in_float32 = logits.size > LARGE and logits.itemsize <= 4
    count = max(1, CHUNK // logits.shape[1])
    for first in range(0, len(logits), count):
        rows = slice(first, first + count)
        chunk = logits[rows].astype(np.float32 if in_float32 else np.float64, copy=False)
        yield rows, chunk.max(axis=1, keepdims=True) - chunk


def moments(gaps: np.ndarray, beta: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each row, the softmax's denominator, and the gaps' mean and variance under it."""
    weights = gaps * -beta
    np.exp(weights, out=weights)
    total = row_sums(weights)
    weights *= gaps
    mean = row_sums(weights) / total
    return total, mean, np.vecdot(weights, gaps) / total - mean**2


def row_sums(values: np.ndarray) -> np.ndarray:
    return np.einsum("nk->n", values).astype(np.float64)  # faster than `sum`
