"""Temperature scaling with an offset per class: softmax(logits / T + offsets).

This is bias-corrected temperature scaling (Alexandari et al., 2020). `calitune recalibrate` uses it
at a site whose classes are more or less common than in training.
"""

import numpy as np

from calitune.calibration.temperature import TemperatureFit, fit_temperature
from calitune.core.outputs import Outputs

OFFSET_DEVIATION = 2.0  # of the normal prior, which keeps an absent class's offset finite


def fit_temperature_given(offsets: np.ndarray, outputs: Outputs, start: float) -> TemperatureFit:
    """T for softmax(logits / T + offsets), where the offsets are given."""
    from scipy.optimize import minimize_scalar

    def nll(temperature: float) -> float:
        return outputs.task.nll(outputs.logits / temperature + offsets, outputs.targets).sum()

    near = fit_temperature(outputs.logits + start * offsets, outputs.targets)
    if near.outcome != "minimum" or not offsets.any():
        return near
    bounds = near.temperature / 10, near.temperature * 10
    return TemperatureFit(minimize_scalar(nll, bounds=bounds).x, near.outcome)


def fit_offsets(outputs: Outputs, centre: np.ndarray) -> tuple[TemperatureFit, np.ndarray]:
    """T and offsets for softmax(logits / T + offsets), under a normal prior around `centre`."""
    from scipy.optimize import minimize  # slow to import, and only a new site needs it

    start = fit_temperature(outputs.logits, outputs.targets).temperature
    scaled = outputs.task.log_probabilities(outputs.logits, start)
    rows, classes = np.arange(len(outputs)), len(outputs.classes)

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        scale, offsets = values[0], values[1:]
        logs = outputs.task.log_probabilities(scale * scaled + offsets)
        residuals = np.exp(logs)
        residuals[rows, outputs.targets] -= 1
        of_prior = (offsets - centre) / OFFSET_DEVIATION**2
        loss = -logs[rows, outputs.targets].sum() + of_prior @ (offsets - centre) / 2
        return loss, np.r_[(residuals * scaled).sum(), residuals.sum(axis=0) + of_prior]

    bounds = [(0.1, 10), *[(None, None)] * classes]
    found = minimize(loss_and_gradient, np.r_[1, centre], jac=True, bounds=bounds).x
    in_logits = found[1:] * start / found[0]
    # The offsets may have removed the last mistake, a case that `fit_temperature` knows.
    fit = fit_temperature(outputs.logits + in_logits, outputs.targets)
    return fit, in_logits / fit.temperature
