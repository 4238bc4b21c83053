"""Seeded models whose truth is known. Each gives `Outputs` with calibrated logits times `scale`."""

import numpy as np
from scipy.special import log_softmax

from calitune.core.outputs import Outputs
from calitune.core.split import numbered_rows
from calitune.core.task import UNKNOWN, MultiLabel, SingleLabel
from calitune.decisions.fitting import fit_calibration
from calitune.decisions.params import DecisionParams
from calitune.evaluation.params import CalibrationParams
from calitune.evaluation.run import evaluate_model

QUICK = CalibrationParams(resamples=200)


def outputs(logits, labels, groups=None):
    logits = np.asarray(logits, float)
    rows = numbered_rows(len(labels))
    if groups is not None:
        rows["group"] = np.asarray(groups).astype(str)
    task = SingleLabel(tuple(f"class{k}" for k in range(logits.shape[1])))
    return Outputs(logits, np.asarray(labels), rows, task)


def softmax_model(seed, rows, classes=4, spread=4.6, scale=1):
    """Labels drawn from softmax(z). The default is about 85% accurate."""
    rng = np.random.default_rng(seed)
    logits = spread * rng.normal(size=(rows, classes))
    labels = (log_softmax(logits, axis=1) + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return outputs(scale * logits, labels)


def two_classes(
    seed, rows, positives=0.5, apart=2.0, group_size=1, alike=0.5, label_by_group=False, scale=1
):
    """Two unit normals `apart` from each other; class1 is the positive one.

    A proportion `alike` of the noise is common to a group, and makes all its rows easier or harder.
    """
    rng = np.random.default_rng(seed)
    groups = np.arange(rows) // group_size
    labels = (rng.random(rows) < positives).astype(int)
    if label_by_group:
        labels = labels[groups]
    shared, own = rng.normal(size=(2, rows))
    noise = np.sqrt(alike) * shared[groups] + np.sqrt(1 - alike) * own
    log_odds = apart * (2 * labels - 1) * (apart / 2 + noise) + np.log(positives / (1 - positives))
    logits = np.column_stack([np.zeros(rows), scale * log_odds])
    return outputs(logits, labels, groups if group_size > 1 else None)


def fitted(val, regime=None, **targets):
    return fit_calibration(val, DecisionParams(**targets), regime)


def evaluated(val, test, unfamiliar=None, **targets):
    """The evaluation, and its findings' facts by code."""
    evaluation, found = evaluate_model(fitted(val, **targets), val, test, QUICK, (), unfamiliar)
    return evaluation, by_code(found)


def by_code(findings):
    return {finding.code: finding for finding in findings}


def several_labels(
    seed, rows, proportions=(0.5, 0.3, 0.2, 0.1, 0.05), apart=3.0, scale=1, unknown=0.0
):
    """Each label is two unit normals `apart`, and an image that is hard for one is hard for all."""
    rng = np.random.default_rng(seed)
    proportions = np.array(proportions)
    present = rng.random((rows, len(proportions))) < proportions
    noise = np.sqrt(0.2) * rng.normal(size=(rows, 1)) + np.sqrt(0.8) * rng.normal(
        size=present.shape
    )
    log_odds = apart * (2 * present - 1) * (apart / 2 + noise) + np.log(
        proportions / (1 - proportions)
    )
    targets = np.where(rng.random(present.shape) < unknown, UNKNOWN, present).astype(np.int8)
    task = MultiLabel(tuple(f"label{k}" for k in range(len(proportions))))
    return Outputs(scale * log_odds, targets, numbered_rows(rows), task)
