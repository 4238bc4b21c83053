"""Fit a calibration. Validation chooses everything; held-out data never comes here."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from calitune.calibration.cautions import cautions
from calitune.calibration.temperature import fit_temperature
from calitune.calibration.thresholds import choose_thresholds
from calitune.params.decision import DecisionParams
from calitune.records.calibration import NO_THRESHOLDS, Calibration, Outcome
from calitune.records.outputs import Outputs


def fit_calibration(
    val: Outputs, targets: DecisionParams, regime: str | None = None
) -> Calibration:
    """The temperature and the thresholds. `regime` is None for a model from outside a pipeline."""
    fit = fit_temperature(val.logits, val.targets)
    return fit_thresholds(val, targets, fit.temperature, outcome=fit.outcome, regime=regime)


def fit_thresholds(
    val: Outputs,
    targets: DecisionParams,
    temperature: float,
    offsets: Sequence[float] | None = None,
    *,
    outcome: Outcome = "minimum",
    regime: str | None = None,
) -> Calibration:
    """A whole calibration around a temperature and offsets that are already chosen."""
    targets.check_classes(val.classes)
    counts = np.bincount(val.targets, minlength=len(val.classes))
    draft = Calibration(
        temperature=temperature,
        offsets=None if offsets is None else list(offsets),
        outcome=outcome,
        val_nll=0.0,
        targets=targets,
        thresholds=NO_THRESHOLDS,
        uncalibrated_thresholds=NO_THRESHOLDS,
        # An absent class counts as one row, since the balanced rule divides by these.
        frequencies=(np.maximum(counts, 1) / counts.sum()).tolist(),
        positive=_positive_class(val.classes, counts, targets.positive_class),
        findings=[],
    )
    fitted = draft.replace(
        val_nll=float(val.task.nll(draft.shifted(val.logits), val.targets, temperature).mean()),
        thresholds=choose_thresholds(draft, val),
        uncalibrated_thresholds=choose_thresholds(draft.uncalibrated(), val),
    )
    return fitted.replace(findings=cautions(fitted, val, regime))


def better_regime(calibrations: Mapping[str, Calibration]) -> str:
    """The one with the lower calibrated validation NLL. On a tie the probe, else the first."""
    return min(calibrations, key=lambda regime: (calibrations[regime].val_nll, regime != "probe"))


def _positive_class(
    classes: Sequence[str], counts: np.ndarray, name: str | None
) -> Literal[0, 1] | None:
    if len(classes) != 2:
        return None
    if name is None:  # the rarer one
        return 1 if counts[1] <= counts[0] else 0
    return 1 if name == classes[1] else 0
