"""Adapt a calibration to another site: class offsets from labels, or from the classes' shares."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from calitune.calibration.stored import Calibration
from calitune.calibration.temperature import TemperatureFit, fit_temperature
from calitune.core.errors import CalituneError, abridge
from calitune.core.outputs import Outputs
from calitune.core.records import Finding

OFFSET_DEVIATION = 2.0  # of the offsets' prior, which keeps that of an absent class finite
ROUNDING = 0.01  # stated shares may miss a sum of 1 by this much, as 0.33 three times does
UNCHECKED = "thresholds_unchecked"


def fit_offsets(outputs: Outputs) -> tuple[TemperatureFit, list[float]]:
    """T and offsets for softmax(logits / T + offsets), by the least NLL."""
    start = fit_temperature(outputs.logits, outputs.targets).temperature
    scaled = outputs.task.log_probabilities(outputs.logits, start)
    rows, classes = np.arange(len(outputs)), len(outputs.classes)

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        sharpness, offsets = values[0], values[1:]
        logs = outputs.task.log_probabilities(sharpness * scaled + offsets)
        excess = np.exp(logs)
        excess[rows, outputs.targets] -= 1
        pull = offsets / OFFSET_DEVIATION**2
        loss = -logs[rows, outputs.targets].sum() + pull @ offsets / 2
        return loss, np.r_[(excess * scaled).sum(), excess.sum(axis=0) + pull]

    bounds = [(0.1, 10), *[(None, None)] * classes]
    found = minimize(loss_and_gradient, np.r_[1, np.zeros(classes)], jac=True, bounds=bounds).x
    in_logits = found[1:] * start / found[0]
    # The offsets may have removed the last mistake, a case that `fit_temperature` knows.
    fit = fit_temperature(outputs.logits + in_logits, outputs.targets)
    return fit, (in_logits / fit.temperature).tolist()


def estimate_shares(calibration: Calibration, probabilities: np.ndarray) -> np.ndarray:
    """(K,) the classes' shares among rows of calibrated probabilities (Saerens et al., 2002)."""
    if calibration.task_name == "single":
        return _likeliest_shares(_shares_of(calibration), probabilities)
    labels = zip(calibration.frequencies, probabilities.T, strict=True)
    return np.array([_likeliest_shares(np.r_[f, 1 - f], np.c_[p, 1 - p])[0] for f, p in labels])


def _likeliest_shares(shares: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    likelihoods = probabilities / shares
    for _ in range(1000):
        weighted = likelihoods * shares
        # Half a row more of each, so that a class which this batch lacks stays possible.
        counts = (weighted / weighted.sum(axis=1, keepdims=True)).sum(axis=0) + 0.5
        before, shares = shares, counts / counts.sum()
        if np.abs(shares - before).max() < 1e-7:
            break
    return shares


def complete_shares(
    calibration: Calibration, classes: Sequence[str], stated: Mapping[str, float]
) -> np.ndarray:
    """(K,) the `stated` shares. The other classes divide the rest as they did before."""
    if unknown := [name for name in stated if name not in classes]:
        raise CalituneError(
            f"the bundle has no class {abridge(map(repr, unknown))}. "
            f"Its classes are {abridge(map(repr, classes), 30)}."
        )
    if calibration.task_name == "multi":  # its labels share no total, so the others stay
        return np.array(list(map(stated.get, classes, calibration.frequencies)))
    shares = np.array([stated.get(name, 0.0) for name in classes])
    others = _shares_of(calibration) * [name not in stated for name in classes]
    total = shares.sum()
    if not others.any():
        if abs(total - 1) > ROUNDING + 1e-9:
            raise CalituneError(f"the shares of all the classes add up to {total:g}, not to 1.")
        return shares / total
    if total > 1 - 1e-9:
        raise CalituneError(
            f"the shares add up to {total:g}, which leaves nothing for "
            f"{abridge(repr(name) for name in classes if name not in stated)}."
        )
    return shares + others / others.sum() * (1 - total)


def shift_to_shares(calibration: Calibration, shares: np.ndarray) -> Calibration:
    """Multiply each probability by its class's new share over its old, as Bayes' rule has it."""
    thresholds, positive = calibration.thresholds, calibration.positive
    caveat = (
        "The probabilities were shifted to other class shares without labels, so the thresholds "
        "for referral and for the prediction sets are no longer checked."
    )
    # A threshold that is shifted as the probabilities are calls the same images positive.
    if thresholds.present is not None:  # each label is a pair of classes
        steps = logit(shares) - logit(calibration.frequencies)
        if calibration.rule.ignores_prevalence:
            present = expit(logit(thresholds.present) + steps)
            thresholds = thresholds.replace(present=present.tolist())
    else:
        steps = np.log(shares / _shares_of(calibration))
        if positive is not None and thresholds.sensitivity is not None:
            step = steps[positive] - steps[1 - positive]
            thresholds = thresholds.replace(sensitivity=expit(logit(thresholds.sensitivity) + step))
            caveat += " The sensitivity threshold moved with them, and flags the same images."
    findings = [finding for finding in calibration.findings if finding.code != UNCHECKED]
    return calibration.replace(
        offsets=(np.array(calibration.offsets or 0.0) + steps).tolist(),
        frequencies=shares.tolist(),
        thresholds=thresholds,
        findings=[*findings, Finding(UNCHECKED, None, caveat)],
    )


def _shares_of(calibration: Calibration) -> np.ndarray:
    return np.array(calibration.frequencies) / sum(calibration.frequencies)
