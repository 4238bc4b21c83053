"""Unfamiliar images and drifted batches, on made-up features."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

from calitune.bundle import (
    open_bundle,
    save_bundle,
    unfamiliar_in_validation,
    with_familiarity,
)
from calitune.core.card import CARD, Card
from calitune.core.pool import Pool
from calitune.core.split import Split
from calitune.familiarity.mahalanobis import Novelty, fit_statistics, patterns, taken, unmeasured
from calitune.familiarity.thresholds import PoolFeatures, choose_thresholds

WIDTHS = [16, 48]
MIXING, CENTRES = np.split(np.random.default_rng(0).normal(size=(9, 64)), [6])


def features_of(count, random):
    targets = np.arange(count) % 3
    spread = random.normal(size=(count, 6)) @ MIXING + random.normal(size=(count, 64))
    return (3 + CENTRES[targets] + spread / 3).astype(np.float32), targets


def pool_of(targets, validation):
    split = Split([None] * len(targets), targets, pd.DataFrame({"id": range(len(targets))}))
    rows = np.arange(len(targets))
    split.rows["fold"] = np.roll(rows % 5, validation)
    return Pool.of(split.take(rows[validation:]), split.take(rows[:validation]))


def known(features, targets, validation):
    """`pool_of` puts the first rows, which validate, last."""
    return PoolFeatures(pool_of(targets, validation), np.roll(features, -validation, 0), WIDTHS)


def between_classes(count, random):
    """A new class of the same kind: it is like each of the three, and far from none."""
    features, targets = features_of(count, random)
    return features + 0.8 * (CENTRES.mean(0) - CENTRES[targets]).astype(np.float32)


@pytest.fixture(scope="module")
def plain(made):
    return open_bundle(made)


def as_regime(bundle, regime):
    return bundle.replace(provenance=bundle.provenance.replace(regime=regime))


def test_the_distance_is_mahalanobis():
    features, targets = features_of(300, np.random.default_rng(1))
    fitted = fit_statistics(features, targets, WIDTHS)
    scaled = (patterns(features, fitted.stages) - fitted.centre) * fitted.scale
    precision = np.eye(64) - fitted.directions @ fitted.directions.T
    expected = cdist(scaled, fitted.means, "mahalanobis", VI=precision) / 8
    novelty = fitted.novelty(features)
    np.testing.assert_allclose(novelty.distances, expected.min(1), rtol=1e-3)
    np.testing.assert_allclose(novelty.ratios, expected.min(1) / expected.mean(1), rtol=1e-3)
    np.testing.assert_array_equal(novelty.nearest, targets)
    assert np.mean(expected.min(1) ** 2) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("rows", "validation"), [(120, 20), (600, 200)])
def test_about_the_stated_proportion_of_new_ordinary_rows_is_unfamiliar(rows, validation):
    random, proportions = np.random.default_rng(2), []
    for _ in range(15):
        found, fitted = known(*features_of(rows, random), validation).fit(0.05)
        new = features_of(500, random)[0]
        proportions.append(found.is_unfamiliar(fitted.novelty(new)).mean())
        assert found.is_unfamiliar(fitted.novelty(new[:, ::-1])).all()
    assert 0.015 < np.mean(proportions) < 0.065


def test_the_ratio_finds_a_new_class_that_is_far_from_nothing():
    random = np.random.default_rng(0)
    ordinary = Novelty(
        random.lognormal(0, 0.2, 500), random.normal(0.6, 0.05, 500), np.zeros(500, int)
    )
    new = Novelty(np.array([1.0, 3.0, 1.0]), np.array([0.9, 0.6, 0.6]), np.zeros(3, int))
    both, by_distance = (
        choose_thresholds(ordinary, None, 0.02, by_ratio) for by_ratio in (True, False)
    )
    assert both.is_unfamiliar(new).tolist() == [True, True, False]
    assert (
        by_distance.is_unfamiliar(new).tolist() == [False, True, False]
        and by_distance.reference is None
    )
    assert both.is_unfamiliar(ordinary).sum() == by_distance.is_unfamiliar(ordinary).sum() == 9


def test_no_training_row_can_be_read_from_the_statistics():
    features, targets = features_of(24, np.random.default_rng(3))
    targets[0] = 3  # a class of one row
    _, fitted = PoolFeatures(pool_of(targets, 0).cross_validated(), features, WIDTHS).fit(0.05)
    scaled = (patterns(features, fitted.stages) - fitted.centre) * fitted.scale
    span = np.vstack([fitted.means, fitted.directions.T]).T
    missing = scaled.T - span @ np.linalg.lstsq(span, scaled.T)[0]
    assert np.linalg.norm(missing, axis=0).min() > 1


def test_under_folds_new_rows_rank_no_higher_than_validations():
    random, ranks = np.random.default_rng(0), []
    for _ in range(30):
        features, targets = features_of(60, random)
        found, fitted = PoolFeatures(pool_of(targets, 0).cross_validated(), features, WIDTHS).fit(
            0.05
        )
        ratios = fitted.novelty(features_of(200, random)[0]).ratios
        ranks.append(np.mean(ratios[:, None] > found.reference.quantiles))
    assert np.mean(ranks) == pytest.approx(0.5, abs=0.03)


def test_too_few_rows_give_no_threshold():
    assert known(*features_of(40, np.random.default_rng(4)), 10).fit(0.02) is None


def test_with_one_mean_the_distance_alone_counts():
    features, _ = features_of(60, np.random.default_rng(4))
    found, fitted = known(features, np.arange(60) // 3, 0).fit(0.05)
    assert len(fitted.means) == 1 and found.ratio_threshold is found.reference is None


def test_a_fold_that_lacks_a_class_keeps_the_numbers_of_the_others():
    features, targets = features_of(90, np.random.default_rng(4))
    pool = pool_of(targets, 0)
    pool.split.rows["fold"] = np.where(targets == 0, 0, np.arange(90) % 5)
    folded = pool.cross_validated()
    nearest = PoolFeatures(folded, features, WIDTHS).out_of_fold_novelty(folded).nearest
    np.testing.assert_array_equal(nearest[targets > 0], targets[targets > 0])


@pytest.mark.parametrize(("regime", "is_moved"), [("probe", True), ("finetune", False)])
def test_a_fine_tunes_top_stage_plays_no_part(plain, regime, is_moved):
    features, targets = features_of(600, np.random.default_rng(0))
    _, fitted = with_familiarity(as_regime(plain, regime), pool_of(targets, 200), features, WIDTHS)
    strange_top, strange_bottom = features.copy(), features.copy()
    strange_top[:, WIDTHS[0] :] *= -1
    strange_bottom[:, : WIDTHS[0]] *= -1
    ordinary, top, bottom = (
        fitted.novelty(each).distances for each in (features, strange_top, strange_bottom)
    )
    assert (top > 2 * ordinary).all() == is_moved and (top == ordinary).all() != is_moved
    assert (bottom > 2 * ordinary).all()


@pytest.mark.parametrize("regime", ["probe", "finetune"])
def test_under_folds_validation_rows_are_as_unfamiliar_as_new_ones(plain, made, tmp_path, regime):
    features, targets = features_of(99, np.random.default_rng(0))
    pool = pool_of(targets, 0).cross_validated()
    bundle, statistics = with_familiarity(as_regime(plain, regime), pool, features, WIDTHS)
    save_bundle(tmp_path / "bundle", bundle, made, statistics)
    Card.load(made / CARD).replace(widths=WIDTHS).save(tmp_path / "bundle" / CARD)
    # The threshold for 5% is the fifth largest of 99 scores.
    assert unfamiliar_in_validation(tmp_path / "bundle", pool, features).sum() == 4
    assert bundle.is_unfamiliar(statistics.novelty(features)).sum() < 4


@pytest.mark.parametrize("validation", [0, 60])
def test_rows_that_a_fine_tune_has_trained_on_never_stand_for_new_ones(plain, validation):
    random = np.random.default_rng(0)
    fresh, targets = features_of(300, random)
    pool = pool_of(targets, validation) if validation else pool_of(targets, 0).cross_validated()

    def trained_on(rows):
        """Training draws these rows towards their class."""
        features = fresh.copy()
        features[rows] = (fresh[rows] + 3 + CENTRES[targets[rows]]) / 2
        return features

    final = trained_on(pool.training)
    by_fold = [] if validation else [trained_on(fold.training) for fold in pool.folds]
    bundle, fitted = with_familiarity(as_regime(plain, "finetune"), pool, final, WIDTHS, by_fold)
    new = fitted.novelty(features_of(300, random)[0])
    assert bundle.is_unfamiliar(new).mean() < 0.12 and not bundle.new_batch().add(new).drift()
    assert bundle.new_batch().add(fitted.novelty(between_classes(60, random))).drift()
    if not validation:
        without, _ = with_familiarity(as_regime(plain, "finetune"), pool, final, WIDTHS)
        assert without.familiarity.reference is None


def scores(count, random, proportions=(0.5, 0.3, 0.2), new=0, group_size=1):
    """The classes differ in their usual ratio. The first `new` rows are of a new class."""
    groups = count // group_size
    nearest = random.choice(3, groups, p=proportions).repeat(group_size)
    noise = random.normal(0, 0.04, groups).repeat(group_size) + random.normal(0, 0.02, count)
    ratios = np.array([0.5, 0.6, 0.7])[nearest] + noise + 0.1 * (np.arange(count) < new)
    return Novelty(random.lognormal(0, 0.1, count), ratios, nearest)


@pytest.mark.parametrize(
    ("batch", "least", "most"),
    [
        ({"count": 300}, 0, 0.03),
        ({"count": 12}, 0, 0.04),
        ({"count": 10_000}, 0, 0.04),
        ({"count": 300, "proportions": (0, 0, 1)}, 0, 0.05),
        ({"count": 300, "group_size": 20}, 0, 0.05),
        ({"count": 300, "new": 60}, 0.8, 1),
    ],
)
def test_the_drift_test_seldom_warns_falsely_and_finds_a_new_class(plain, batch, least, most):
    random, size, warned = np.random.default_rng(0), batch.get("group_size", 1), []
    for _ in range(200):
        ordinary = scores(500, random, group_size=size)
        familiarity = choose_thresholds(ordinary, np.arange(500) // size, 0.05, by_ratio=True)
        bundle = plain.model_copy(update={"familiarity": familiarity})
        warned.append(bool(bundle.new_batch().add(scores(random=random, **batch)).drift()))
    assert least <= np.mean(warned) <= most


def test_a_batch_may_come_in_parts(plain):
    random = np.random.default_rng(0)
    bundle = plain.replace(familiarity=choose_thresholds(scores(500, random), None, 0.05, True))
    novelty, in_parts = scores(100, random, new=60), bundle.new_batch()
    assert in_parts.warning() is None
    for rows in np.array_split(np.arange(100), 7):
        in_parts.add(taken(novelty, rows))
    whole = bundle.new_batch().add(novelty)
    assert in_parts == replace(whole, total_score=pytest.approx(whole.total_score))
    assert "a new class" in whole.warning() and "%" not in whole.warning()


@pytest.mark.parametrize(
    ("far", "images", "warns"), [(1, 1, False), (2, 10, False), (100, 1000, False), (30, 60, True)]
)
@pytest.mark.parametrize("is_unlike", [True, False])
def test_more_far_images_than_noise_explains_are_drift(plain, far, images, warns, is_unlike):
    by_distance = plain.familiarity.replace(ratio_threshold=None, reference=None)
    batch, marked = plain.replace(familiarity=by_distance).new_batch(), np.arange(images) < far
    if is_unlike:
        batch.add(unmeasured(images), marked)
    else:
        batch.add(unmeasured(images)._replace(distances=100.0 * marked))
    assert bool(batch.drift()) == warns
