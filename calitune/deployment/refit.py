"""Fit a calibration to a new site's labels, and measure out of fold what that gains."""

from collections.abc import Iterator

import numpy as np

from calitune.calibration.fitting import CALIBRATORS, complete, fit_calibration
from calitune.calibration.params import DecisionParams
from calitune.calibration.proportions import numbered
from calitune.calibration.single import fit_offsets, without_thresholds
from calitune.calibration.stored import Calibration
from calitune.calibration.temperature import fit_temperature
from calitune.core.outputs import Outputs
from calitune.core.task import strata
from calitune.evaluation.comparison import compare
from calitune.evaluation.shipped import DecidedRows

FOLDS = 5


def refit(site: Outputs, decision: DecisionParams) -> Calibration:
    """A temperature and thresholds, with offsets as far as the labels support them."""
    if CALIBRATORS[site.task.name].ALWAYS_HAS_OFFSETS or not _offsets_help(site):
        return fit_calibration(site, decision)
    fit, offsets = fit_offsets(site)
    return complete(without_thresholds(site, decision, fit, offsets), site)


def out_of_fold(
    old: Calibration, site: Outputs, decision: DecisionParams
) -> tuple[DecidedRows, DecidedRows]:
    """The rows before and after. Each fold gets all of `refit`, so no choice flatters the gain."""
    before, after = [], []
    for _, judged, others in _folds(site):
        before.append(DecidedRows.of(old, judged))
        after.append(DecidedRows.of(refit(others, decision), judged))
    return DecidedRows.join(before), DecidedRows.join(after)


def _offsets_help(site: Outputs) -> bool:
    """Whether they lower NLL significantly, out of fold."""
    with_offsets, without = np.empty(len(site)), np.empty(len(site))
    for rows, judged, others in _folds(site):
        fit, offsets = fit_offsets(others)
        shifted = judged.logits / fit.temperature + np.array(offsets)
        with_offsets[rows] = site.task.nll(shifted, judged.targets)
        without[rows] = judged.nll(fit_temperature(others.logits, others.targets).temperature)
    return compare(with_offsets, without, site.groups, higher_is_better=False).verdict == "better"


def _folds(site: Outputs) -> Iterator[tuple[np.ndarray, Outputs, Outputs]]:
    """Each fold's rows, its outputs, and the others'. Groups are dealt whole, class by class."""
    group = numbered(site.groups, len(site))
    _, first_rows = np.unique(group, return_index=True)
    shuffled = np.random.default_rng(0).permutation(len(first_rows))
    dealt = np.lexsort((shuffled, strata(site.targets)[first_rows]))
    fold_of_row = np.argsort(dealt)[group] % FOLDS
    for fold in range(FOLDS):
        rows, others = np.flatnonzero(fold_of_row == fold), np.flatnonzero(fold_of_row != fold)
        yield rows, site.take(rows), site.take(others)
