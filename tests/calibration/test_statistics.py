"""Familiarity, drift and prior shift, on made-up features and logits."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from scipy.special import softmax

from calitune.calibration.bundle import (
    open_bundle,
    save_bundle,
    unfamiliar_in,
    unfamiliar_in_validation,
    with_familiarity,
)
from calitune.calibration.decisions import decide
from calitune.calibration.familiarity import fit_familiarity, fit_statistics, patterns
from calitune.calibration.fitting import fit_calibration
from calitune.calibration.params import DecisionParams
from calitune.calibration.single import estimate_prevalences, fit_offsets, shift_to_prevalences
from calitune.core.outputs import Outputs
from calitune.core.pool import Pool
from calitune.core.split import Split, numbered_rows
from calitune.core.task import SingleLabel
from calitune.deployment.refit import refit

WIDTHS = [16, 48]
MIXING, CENTRES = np.split(np.random.default_rng(0).normal(size=(9, 64)), [6])


def features_of(count, random):
    targets = np.arange(count) % 3
    spread = random.normal(size=(count, 6)) @ MIXING + random.normal(size=(count, 64))
    return (3 + CENTRES[targets] + spread / 3).astype(np.float32), targets


def pool_of(targets, validation):
    split = Split([None] * len(targets), targets, pd.DataFrame({"id": range(len(targets))}))
    rows = np.arange(len(targets))
    return Pool.of(split.take(rows[validation:]), split.take(rows[:validation]))


def outputs_of(shares, count, seed=0, offsets=0.0, scale=1.0):
    """Logits that are calibrated for equal shares, before `offsets` and `scale` spoil them."""
    random = np.random.default_rng(seed)
    targets = random.choice(len(shares), count, p=shares)
    logits = 1.5 * (1.5 * np.eye(len(shares))[targets] + random.normal(size=(count, len(shares))))
    task = SingleLabel(tuple("abc"[: len(shares)]))
    return Outputs((logits - offsets) * scale, targets, numbered_rows(count), task)


def test_the_distance_is_mahalanobis():
    features, targets = features_of(300, np.random.default_rng(1))
    fitted = fit_statistics(features, targets, WIDTHS)
    scaled = (patterns(features, fitted.stages) - fitted.centre) * fitted.scale
    precision = np.eye(64) - fitted.directions @ fitted.directions.T
    expected = cdist(scaled, fitted.means, "mahalanobis", VI=precision).min(axis=1) / 8
    np.testing.assert_allclose(fitted.distances(features), expected, rtol=1e-3)
    assert np.mean(expected**2) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("rows", "validation"), [(120, 20), (600, 200)])
def test_about_the_stated_share_of_new_ordinary_rows_is_unfamiliar(rows, validation):
    random, shares = np.random.default_rng(2), []
    for _ in range(15):
        features, targets = features_of(rows, random)
        pool = pool_of(targets, validation)
        found, fitted = fit_familiarity(pool, np.roll(features, -validation, 0), WIDTHS, 0.05)
        new = features_of(500, random)[0]
        shares.append((fitted.distances(new) > found.threshold).mean())
        assert (fitted.distances(new[:, ::-1]) > found.threshold).all()
    assert 0.015 < np.mean(shares) < 0.065


def test_no_training_row_can_be_read_from_the_statistics():
    features, targets = features_of(24, np.random.default_rng(3))
    targets[0] = 3  # a class of one row
    fitted = fit_statistics(features, targets, WIDTHS)
    scaled = (patterns(features, fitted.stages) - fitted.centre) * fitted.scale
    span = np.vstack([fitted.means, fitted.directions.T]).T
    missing = scaled.T - span @ np.linalg.lstsq(span, scaled.T)[0]
    assert np.linalg.norm(missing, axis=0).min() > 1


def test_too_few_rows_give_no_threshold():
    features, targets = features_of(40, np.random.default_rng(4))
    assert fit_familiarity(pool_of(targets, 10), features, WIDTHS, 0.02) is None


@pytest.mark.parametrize(
    ("far", "images", "warns"), [(1, 1, False), (2, 10, False), (100, 1000, False), (30, 60, True)]
)
def test_drift_is_more_unfamiliar_images_than_noise_explains(made, far, images, warns):
    bundle = open_bundle(made)
    assert bool(bundle.drift_warning(far, images)) == warns


def test_offsets_are_found_where_they_are_and_only_there():
    spoilt = outputs_of([1 / 3] * 3, 4000, offsets=np.array([1, 0, -1]), scale=2)
    fit, offsets = fit_offsets(spoilt, np.zeros(3))
    assert fit.temperature == pytest.approx(2, rel=0.08)
    np.testing.assert_allclose(offsets - np.mean(offsets), [1, 0, -1], atol=0.12)
    old = fit_calibration(outputs_of([1 / 3] * 3, 1000, seed=1), DecisionParams())
    assert refit(old, spoilt.take(np.arange(400)), DecisionParams()).offsets
    assert refit(old, outputs_of([1 / 3] * 3, 400, scale=2), DecisionParams()).offsets is None


def test_prevalences_are_estimated_without_labels():
    calibration = fit_calibration(outputs_of([1 / 3] * 3, 3000), DecisionParams())
    site = outputs_of([0.8, 0.15, 0.05], 3000, seed=1)
    estimate = estimate_prevalences(calibration, softmax(site.logits, axis=1))
    np.testing.assert_allclose(estimate, [0.8, 0.15, 0.05], atol=0.03)


@pytest.mark.parametrize("rule", ["balanced", "sensitivity"])
def test_a_new_prevalence_changes_no_label_under_the_other_rules(rule):
    calibration = fit_calibration(outputs_of([0.5, 0.5], 500), DecisionParams(rule=rule))
    shifted, site = (
        shift_to_prevalences(calibration, np.array([0.97, 0.03])),
        outputs_of([0.5, 0.5], 500, 1),
    )
    old, new = (decide(each, site.task, site.logits) for each in (calibration, shifted))
    np.testing.assert_array_equal(new.labels, old.labels)
    assert (new.probabilities[:, 1] < old.probabilities[:, 1]).all()


@pytest.mark.parametrize(("regime", "is_moved"), [("probe", True), ("finetune", False)])
def test_a_fine_tunes_top_stage_plays_no_part(made, regime, is_moved):
    bundle = open_bundle(made)
    bundle = bundle.replace(provenance=bundle.provenance.replace(regime=regime))
    features, targets = features_of(600, np.random.default_rng(0))
    _, statistics = with_familiarity(bundle, pool_of(targets, 200), features, WIDTHS)
    strange_top, strange_bottom = features.copy(), features.copy()
    strange_top[:, WIDTHS[0] :] *= -1
    strange_bottom[:, : WIDTHS[0]] *= -1
    ordinary = statistics.distances(features)
    assert (statistics.distances(strange_top) > 2 * ordinary).all() == is_moved
    assert (statistics.distances(strange_top) == ordinary).all() != is_moved
    assert (statistics.distances(strange_bottom) > 2 * ordinary).all()


@pytest.mark.parametrize("regime", ["probe", "finetune"])
def test_under_folds_validation_rows_are_as_unfamiliar_as_new_ones(made, tmp_path, regime):
    bundle = open_bundle(made)
    bundle = bundle.replace(provenance=bundle.provenance.replace(regime=regime))
    features, targets = features_of(99, np.random.default_rng(0))
    pool = pool_of(targets, 0).cross_validated()
    bundle, statistics = with_familiarity(bundle, pool, features, WIDTHS)
    save_bundle(tmp_path / "bundle", bundle, made, statistics)
    # The threshold for 5% is the fifth largest of 99 distances.
    assert unfamiliar_in_validation(tmp_path / "bundle", pool, features).sum() == 4
    assert unfamiliar_in(tmp_path / "bundle", features).sum() < 4
