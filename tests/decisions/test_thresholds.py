"""Thresholds are checked by how they do on new rows, in seeded simulations. `-s` shows figures."""

import os

import numpy as np
import pytest
from scipy.special import logit
from scipy.stats import norm

from calitune.decisions.decide import decide
from calitune.decisions.thresholds import conformal_threshold, referral_threshold
from tests.evaluation.simulated import by_code, fitted, outputs, softmax_model, two_classes

RUNS = int(os.environ.get("SIMULATIONS", 100))


def test_the_conformal_threshold_is_the_order_statistic_for_n_plus_one():
    assert conformal_threshold(np.arange(1, 20) / 20, None, 0.9) == 0.1
    assert conformal_threshold(np.arange(1, 10) / 20, None, 0.9) == 0.05
    assert conformal_threshold(np.arange(1, 9) / 20, None, 0.9) is None


def test_copies_count_once_in_the_conformal_rank():
    groups = np.repeat(np.arange(1, 20), 5)
    assert conformal_threshold(groups / 20, groups, 0.9) == 0.1
    assert conformal_threshold(groups[:40] / 20, groups[:40], 0.9) is None


@pytest.mark.slow
def test_referral_is_usable_from_240_rows():
    new = softmax_model(10**6, 10_000, classes=10, spread=10)
    assert new.hits().mean() == pytest.approx(0.89, abs=0.01)
    decided, met = [], []
    for seed in range(RUNS):
        calibration = fitted(softmax_model(seed, 240, 10, 10), target_accuracy=0.9)
        kept = ~decide(calibration, new.task, new.logits).unsure
        decided.append(kept.mean())
        met += [new.hits()[kept].mean() >= 0.9] if kept.any() else []
    print(f"\n{np.mean(decided):.1%} decided; target met in {np.mean(met):.1%} of {len(met)} runs")
    assert np.mean(decided) >= 0.8 and np.mean(met) >= 0.92


@pytest.mark.parametrize("rule", ["balanced", "sensitivity"])
def test_referral_meets_its_target_for_the_labels_of_the_rule(rule):
    new = two_classes(10**6, 20_000, positives=0.15)
    met = []
    for seed in range(20):
        decisions = decide(fitted(two_classes(seed, 3000, 0.15), rule=rule), new.task, new.logits)
        hits = decisions.labels == new.targets
        assert hits.mean() < 0.87 and 0.5 < (~decisions.unsure).mean() < 0.9
        met.append(hits[~decisions.unsure].mean() >= 0.95)
    assert np.mean(met) >= 0.9
    assert (decisions.confidence == decisions.probabilities[range(20_000), decisions.labels]).all()


@pytest.mark.parametrize(("rows", "group_size", "is_shown"), [(73, 1, 1), (72, 1, 0), (200, 4, 0)])
def test_showing_a_target_needs_enough_independent_rows(rows, group_size, is_shown):
    labels = np.arange(rows) % 2
    val = outputs(3 * np.eye(2)[labels], labels, np.arange(rows) // group_size)
    calibration = fitted(val)
    assert not decide(calibration, val.task, val.logits).unsure.any()
    assert calibration.thresholds.is_accuracy_estimated != is_shown
    assert ("targets_estimated" in by_code(calibration.findings)) != is_shown


@pytest.mark.slow
@pytest.mark.parametrize(("positives", "rows"), [(0.1, 1000), (0.01, 3000), (0.01, 400)])
def test_prediction_sets_cover_the_rare_class_too(positives, rows):
    new = two_classes(10**6, 50_000, positives)
    new = new.take(np.flatnonzero((new.targets == 1) | (np.arange(len(new)) < 2000)))
    coverage = []
    for seed in range(RUNS // 2):
        val = two_classes(seed, rows, positives)
        sets = decide(fitted(val, max_missed=None), new.task, new.logits).sets
        if seed == 0:  # the bound on misses only adds to a set
            assert (decide(fitted(val), new.task, new.logits).sets >= sets).all()
        coverage.append([sets[new.targets == label, label].mean() for label in (0, 1)])
    common, rare = np.mean(coverage, axis=0)
    print(f"\n{rows} rows, {positives:.0%} positive: sets cover {common:.1%} and {rare:.1%}")
    assert common == pytest.approx(0.9, abs=0.02)
    assert 0.88 <= rare <= (1 if rows == 400 else 0.94)


def test_classes_too_rare_for_their_own_set_threshold_are_named():
    lopsided = fitted(two_classes(0, 400, positives=0.01))
    assert lopsided.thresholds.conformal_by_class[1] == 0
    assert by_code(lopsided.findings)["coverage_unsupported"].classes == ["class1"]
    assert by_code(lopsided.findings)["coverage_unsupported"].always_in_set

    new = softmax_model(1, 3000, classes=100)
    many = [fitted(softmax_model(seed, 400, classes=100), max_missed=None) for seed in range(10)]
    sets = np.array([decide(each, new.task, new.logits).sets for each in many])
    assert sets[:, range(3000), new.targets].mean() == pytest.approx(0.9, abs=0.015)
    assert sets.sum(axis=2).mean() < 10
    pooled = by_code(many[0].findings)["coverage_unsupported"]
    assert len(pooled.classes) > 90 and not pooled.always_in_set


@pytest.mark.slow
@pytest.mark.parametrize(
    ("group_size", "label_by_group"), [(1, False), (10, False), (10, True)], ids=str
)
def test_sensitivity_is_met_on_average(group_size, label_by_group):
    reached, estimated = [], 0
    for seed in range(RUNS):
        options = {"group_size": group_size, "label_by_group": label_by_group, "alike": 0.7}
        calibration = fitted(two_classes(seed, 500, positives=0.1, **options))
        estimated += "sensitivity_unsupported" in by_code(calibration.findings)
        if (threshold := calibration.thresholds.sensitivity) is not None:
            least = logit(threshold) * calibration.temperature
            reached.append(norm.sf(least, loc=2 - np.log(9), scale=2))  # positives' logits
    print(f"\n{group_size=}, {label_by_group=}: {np.mean(reached):.1%} in {len(reached)} runs")
    assert 0.935 <= np.mean(reached) <= 0.98 and len(reached) > 0.8 * RUNS
    assert estimated == (RUNS if label_by_group else 0)


@pytest.mark.parametrize(
    ("right", "wrong", "expected"),
    [(35, 0, (0.99, True)), (34, 0, (0.99, False)), (32, 3, (0.99, False)), (30, 5, (None, False))],
)
def test_a_threshold_is_shown_or_estimated_or_refuted_by_the_sure_rows(right, wrong, expected):
    hits = np.repeat([True, False, False], [right, wrong, 65])
    confidence = np.repeat([0.99, 0.6], [right + wrong, 65])
    assert referral_threshold(confidence, confidence, hits, None, target=0.9) == expected
