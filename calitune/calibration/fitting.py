"""Fit a calibration. Validation chooses everything; held-out data never comes here."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from calitune.calibration.by_label import fit_scales_and_offsets
from calitune.calibration.findings import cautions
from calitune.calibration.params import DecisionParams
from calitune.calibration.stored import NO_THRESHOLDS, Calibration, Outcome
from calitune.calibration.temperature import fit_temperature
from calitune.calibration.thresholds import choose_thresholds
from calitune.core.errors import CalituneError
from calitune.core.outputs import Outputs
from calitune.core.task import UNKNOWN, MultiLabel


def fit_calibration(
    val: Outputs, targets: DecisionParams, regime: str | None = None
) -> Calibration:
    """The temperature and the thresholds. `regime` is None for a model from outside a pipeline."""
    if isinstance(val.task, MultiLabel):
        return _fit_labels(val, targets, regime)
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
        decision=targets,
        thresholds=NO_THRESHOLDS,
        uncalibrated_thresholds=NO_THRESHOLDS,
        # An absent class counts as one row, since the balanced rule divides by these.
        frequencies=(np.maximum(counts, 1) / counts.sum()).tolist(),
        positive=_positive_class(val.classes, counts, targets.positive_class),
        findings=[],
    )
    return _completed(draft, val, regime)


def _fit_labels(val: Outputs, targets: DecisionParams, regime: str | None) -> Calibration:
    targets.check_classes(val.classes, val.task.name)
    known = val.targets != UNKNOWN
    if not known.any():
        raise CalituneError("every label of every validation image is unknown.")
    fit = fit_temperature(
        val.logits[known], val.targets[known]
    )  # each cell is a row of two classes
    scales, offsets = np.ones(len(val.classes)), np.zeros(len(val.classes))
    if fit.outcome == "minimum":
        scales, offsets = fit_scales_and_offsets(val, fit.temperature)
    even_odds = NO_THRESHOLDS.replace(present=[0.5] * len(val.classes))
    draft = Calibration(
        task_name=val.task.name,
        temperature=fit.temperature,
        scales=scales.tolist(),
        offsets=offsets.tolist(),
        outcome=fit.outcome,
        val_nll=0.0,
        decision=targets,
        thresholds=even_odds,
        uncalibrated_thresholds=even_odds,
        # Half a row more of each kind keeps every share between 0 and 1.
        frequencies=(((val.targets == 1).sum(axis=0) + 0.5) / (known.sum(axis=0) + 1)).tolist(),
        positive=None,
        findings=[],
    )
    return _completed(draft, val, regime)


def _completed(draft: Calibration, val: Outputs, regime: str | None) -> Calibration:
    """The draft with its validation NLL, its thresholds and its findings."""
    nll = val.task.nll(draft.shifted(val.logits), val.targets, draft.temperature)
    fitted = draft.replace(
        val_nll=float(nll.mean()),
        thresholds=choose_thresholds(draft, val),
        uncalibrated_thresholds=choose_thresholds(draft.uncalibrated(), val),
    )
    return fitted.replace(findings=cautions(fitted, val, regime))


def _positive_class(
    classes: Sequence[str], counts: np.ndarray, name: str | None
) -> Literal[0, 1] | None:
    if len(classes) != 2:
        return None
    if name is None:  # the rarer one
        return 1 if counts[1] <= counts[0] else 0
    return 1 if name == classes[1] else 0
