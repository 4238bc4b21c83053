"""Fit a calibration to a new site's labels, and measure out of fold what that gains."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from calitune.calibration.adaptation import fit_offsets
from calitune.calibration.decisions import decide
from calitune.calibration.fitting import fit_calibration, fit_thresholds
from calitune.calibration.shares import numbered
from calitune.calibration.temperature import fit_temperature
from calitune.evaluation import scores
from calitune.evaluation.significance import compare
from calitune.params.calibration import CalibrationParams
from calitune.params.decision import DecisionParams
from calitune.records.calibration import Calibration
from calitune.records.evaluation import Comparison
from calitune.records.outputs import Outputs

FOLDS = 5


@dataclass(frozen=True)
class Figures:
    accuracy: float  # under the rule
    nll: float
    ece: float
    unsure: float  # the share that is referred for its confidence
    decided_accuracy: float | None  # of the rest


@dataclass(frozen=True)
class Gain:
    before: Figures
    after: Figures  # each row under a calibration that was fitted without it
    nll: Comparison


def refit(site: Outputs, targets: DecisionParams) -> Calibration:
    """A temperature and thresholds, with class offsets if they lower NLL beyond noise."""
    with_offsets, without = np.empty(len(site)), np.empty(len(site))
    for rows, judged, others in _folds(site):
        fit, offsets = fit_offsets(others)
        shifted = judged.logits / fit.temperature + np.array(offsets)
        with_offsets[rows] = site.task.nll(shifted, judged.targets)
        without[rows] = judged.nll(fit_temperature(others.logits, others.targets).temperature)
    if compare(with_offsets, without, site.groups, higher_is_better=False).verdict != "better":
        return fit_calibration(site, targets)
    fit, offsets = fit_offsets(site)
    return fit_thresholds(site, targets, fit.temperature, offsets, outcome=fit.outcome)


def measure_gain(
    old: Calibration, site: Outputs, targets: DecisionParams, settings: CalibrationParams
) -> Gain:
    """All of `refit` is done again for each fold, so its choices cannot flatter the result."""
    before, after = _by_row(old, site), np.empty((5, len(site)))
    for rows, judged, others in _folds(site):
        after[:, rows] = _by_row(refit(others, targets), judged)
    nll = compare(
        after[0], before[0], site.groups, higher_is_better=False, resamples=settings.resamples
    )
    return Gain(_figures(before, settings.bins), _figures(after, settings.bins), nll)


def _folds(site: Outputs) -> Iterator[tuple[np.ndarray, Outputs, Outputs]]:
    """Each fold's rows, its outputs, and the others'. Groups are dealt whole, class by class."""
    group = numbered(site.groups, len(site))
    _, first_rows = np.unique(group, return_index=True)
    shuffled = np.random.default_rng(0).permutation(len(first_rows))
    dealt = np.lexsort((shuffled, site.targets[first_rows]))
    fold_of_row = np.argsort(dealt)[group] % FOLDS
    for fold in range(FOLDS):
        rows, others = np.flatnonzero(fold_of_row == fold), np.flatnonzero(fold_of_row != fold)
        yield rows, site.take(rows), site.take(others)


def _by_row(calibration: Calibration, outputs: Outputs) -> np.ndarray:
    """(5, N), in the order that `_figures` takes apart."""
    top = scores.Predictions.of(outputs, calibration)
    decisions = decide(calibration, outputs.task, outputs.logits)
    hits = decisions.labels == outputs.targets
    return np.stack([top.nll, top.confidence, top.correct, hits, decisions.unsure])


def _figures(by_row: np.ndarray, bins: int) -> Figures:
    nll, confidence, correct, hits, unsure = by_row
    decided = hits[unsure == 0]
    return Figures(
        accuracy=float(hits.mean()),
        nll=float(nll.mean()),
        ece=scores.ece(confidence, correct, scores.equal_width_bins(confidence, bins)),
        unsure=float(unsure.mean()),
        decided_accuracy=float(decided.mean()) if len(decided) else None,
    )
