"""Fit the temperature and the decision thresholds, on validation data alone."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from calitune.core.outputs import Outputs
from calitune.core.task import TaskName
from calitune.decisions import multi, single
from calitune.decisions.findings import find_problems
from calitune.decisions.params import DecisionParams
from calitune.decisions.stored import Calibration, Thresholds


class Calibrator(Protocol):
    """What differs by task. The modules `single` and `multi` each provide all of it."""

    def fit_probabilities(self, val: Outputs, decision: DecisionParams) -> Calibration:
        """The temperature, with any scales and offsets. `complete` adds the rest."""

    def refit_probabilities(
        self, old: Calibration, site: Outputs, decision: DecisionParams
    ) -> list[Calibration]:
        """Drafts for a new site, with the old thresholds. A second draft has new class offsets."""

    def choose_thresholds(self, calibration: Calibration, val: Outputs) -> Thresholds:
        """Thresholds for the targets. A class with too few rows in `val` keeps its present one."""

    def estimate_prevalences(
        self, calibration: Calibration, probabilities: np.ndarray
    ) -> np.ndarray:
        """(K,) the prevalences among unlabelled rows, from their calibrated probabilities."""

    def complete_prevalences(
        self, calibration: Calibration, classes: Sequence[str], stated: Mapping[str, float]
    ) -> np.ndarray:
        """(K,) every class's prevalence, given those that a user has `stated`."""

    def shift_to_prevalences(
        self, calibration: Calibration, prevalences: np.ndarray
    ) -> Calibration:
        """Multiply each probability by its class's new prevalence over its old (Bayes' rule)."""


CALIBRATORS: dict[TaskName, Calibrator] = {"single": single, "multi": multi}


def fit_calibration(
    val: Outputs, decision: DecisionParams, regime: str | None = None
) -> Calibration:
    """The temperature and the thresholds. `regime` is None for a model from outside a pipeline."""
    return complete(scale_temperature(val, decision), val, regime)


def scale_temperature(val: Outputs, decision: DecisionParams) -> Calibration:
    """A calibration that has its probabilities, and no thresholds yet."""
    return CALIBRATORS[val.task.name].fit_probabilities(val, decision)


def complete(draft: Calibration, val: Outputs, regime: str | None = None) -> Calibration:
    """Add the validation NLL, the thresholds and the findings to fitted probabilities."""
    calibrator = CALIBRATORS[val.task.name]
    nll = val.task.nll(draft.shifted(val.logits), val.targets, draft.temperature)
    fitted = draft.replace(
        val_nll=float(nll.mean()),
        thresholds=calibrator.choose_thresholds(draft, val),
        uncalibrated_thresholds=calibrator.choose_thresholds(draft.uncalibrated(), val),
    )
    return fitted.replace(findings=list(find_problems(fitted, val, regime)))
