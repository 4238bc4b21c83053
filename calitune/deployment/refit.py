"""Refitting a calibration to a site's labelled rows, and cross-validating that refit."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from calitune.core.outputs import Outputs
from calitune.core.task import strata
from calitune.decisions.findings import AT_SITE
from calitune.decisions.fitting import CALIBRATORS, complete
from calitune.decisions.params import DecisionParams
from calitune.decisions.stored import Calibration
from calitune.evaluation.comparison import compare
from calitune.evaluation.shipped import DecidedRows
from calitune.proportions import numbered

FOLDS = 5
LOWER_TARGETS = (0.95, 0.9, 0.85, 0.8, 0.7)


def refit(old: Calibration, site: Outputs, decision: DecisionParams) -> Calibration:
    """Refit on `site`, with class offsets only if they help. What it cannot measure stays `old`."""
    site = replace(site, rows=site.rows.assign(**{AT_SITE: True}))
    drafts = CALIBRATORS[site.task.name].refit_probabilities(old, site, decision)
    takes_offsets = len(drafts) > 1 and _offsets_help(old, site, decision)
    return complete(drafts[1] if takes_offsets else drafts[0], site)


def out_of_fold(
    old: Calibration, site: Outputs, decision: DecisionParams
) -> tuple[DecidedRows, DecidedRows]:
    """Decisions before and after `refit`, which is nested in each fold so the gain is unbiased."""
    before, after = [], []
    for _, held_out, others in _folds(site):
        before.append(DecidedRows.of(old, held_out))
        after.append(DecidedRows.of(refit(old, others, decision), held_out))
    return DecidedRows.join(before), DecidedRows.join(after)


def reachable_target(new: Calibration, site: Outputs) -> float | None:
    """The highest of the usual target accuracies under which some images would be decided."""
    for target in LOWER_TARGETS:
        decision = new.decision.model_copy(update={"target_accuracy": target})
        if _has_referral_threshold(new.replace(decision=decision), site):
            return target
    return None


def _has_referral_threshold(calibration: Calibration, rows: Outputs) -> bool:
    return CALIBRATORS[rows.task.name].choose_thresholds(calibration, rows).referral is not None


def _offsets_help(old: Calibration, site: Outputs, decision: DecisionParams) -> bool:
    """Whether new class offsets lower the cross-validated NLL significantly."""
    without_offsets, with_offsets = nll = np.empty((2, len(site)))
    for rows, held_out, others in _folds(site):
        drafts = CALIBRATORS[site.task.name].refit_probabilities(old, others, decision)
        nll[:, rows] = [site.task.nll(d.applied(held_out.logits), held_out.targets) for d in drafts]
    change = compare(with_offsets, without_offsets, site.groups, higher_is_better=False)
    return change.verdict == "better"


def _folds(site: Outputs) -> Iterator[tuple[np.ndarray, Outputs, Outputs]]:
    """Stratified group k-fold: each fold's row indices, its outputs, and the other folds'."""
    group = numbered(site.groups, len(site))
    _, first_rows = np.unique(group, return_index=True)
    shuffled = np.random.default_rng(0).permutation(len(first_rows))
    order = np.lexsort((shuffled, strata(site.targets)[first_rows]))
    fold_of_row = np.argsort(order)[group] % FOLDS
    for fold in range(FOLDS):
        rows, others = np.flatnonzero(fold_of_row == fold), np.flatnonzero(fold_of_row != fold)
        yield rows, site.take(rows), site.take(others)
