"""Prior shift: the classes look as they did in training, and only their prevalences differ."""

import numpy as np

from calitune.calibration.stored import Calibration, Thresholds
from calitune.core.records import Finding

UNCHECKED = "thresholds_unchecked"


def likeliest_prevalences(prevalences: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """(K,) among rows that were calibrated for `prevalences`, by EM (Saerens et al., 2002)."""
    likelihoods = probabilities / prevalences
    for _ in range(1000):
        weighted = likelihoods * prevalences
        # Half a row more of each, so that a class which this batch lacks stays possible.
        counts = (weighted / weighted.sum(axis=1, keepdims=True)).sum(axis=0) + 0.5
        before, prevalences = prevalences, counts / counts.sum()
        if np.abs(prevalences - before).max() < 1e-7:
            break
    return prevalences


def shifted(
    calibration: Calibration,
    prevalences: np.ndarray,
    steps: np.ndarray,
    thresholds: Thresholds,
    note: str = "",
) -> Calibration:
    """The calibration for new `prevalences`, which add `steps` to the calibrated logits."""
    caveat = (
        "The probabilities were shifted to other prevalences without labels, so the thresholds "
        f"for referral and for the prediction sets are no longer checked. {note}"
    )
    findings = [finding for finding in calibration.findings if finding.code != UNCHECKED]
    return calibration.replace(
        offsets=(np.array(calibration.offsets or 0.0) + steps).tolist(),
        frequencies=prevalences.tolist(),
        thresholds=thresholds,
        findings=[*findings, Finding(UNCHECKED, None, caveat.rstrip())],
    )
