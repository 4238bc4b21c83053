"""Held-out images with relatives in training, and too few subjects, flatter no answer."""

import numpy as np
import pytest
from scipy.stats import binomtest

from calitune.evaluation.intervals import is_significantly_lower, proportion
from calitune.evaluation.run import evaluate_run
from calitune.reporting.answer import answer_of
from calitune.reporting.terminal import answer_text, details_text
from tests.evaluation.simulated import QUICK, fitted, outputs, two_classes


def judged(right, groups=None, learnt=()):
    """A confident model that is right on these held-out rows, and nearly always in validation."""
    labels = np.arange(len(right)) % 2
    test = outputs(20 * np.eye(2)[np.where(right, labels, 1 - labels)], labels, groups)
    val = two_classes(0, 400, apart=5)
    models = [{"probe": each} for each in (fitted(val, "probe"), val, test)]
    return evaluate_run(*models, QUICK, learnt=list(map(str, learnt)))[0]


@pytest.mark.parametrize(("wrong", "is_worse"), [(0, False), (1, False), (15, True)])
def test_the_answer_rests_on_unrelated_images_only_where_they_fare_worse(wrong, is_worse):
    evaluation = judged(np.arange(500) >= wrong, learnt=range(100, 500))
    unrelated, answer = evaluation.unrelated, answer_of(evaluation, [])
    assert (unrelated.related.count, unrelated.related.rows) == (400, 400)
    assert (unrelated.shipped.accuracy.count, unrelated.is_worse) == (100 - wrong, is_worse)
    assert evaluation.shipped_figures("test").accuracy == pytest.approx(1 - wrong / 500)
    assert evaluation.leading.accuracy.rows == (100 if is_worse else 500)
    assert answer.hundred.wrong == (15 if is_worse else 0)
    assert answer.targets[0].status == ("missed" if is_worse else "shown")
    assert "400 of the 500 held-out images have a relative" in answer_text(evaluation, [])


def test_without_relatives_nothing_is_said():
    evaluation = judged(np.ones(100, bool), learnt=["another"])
    assert evaluation.unrelated is None and "relative" not in answer_text(evaluation, [])


def test_a_relative_that_can_move_no_figure_is_left_to_the_details():
    evaluation = judged(np.ones(500, bool), learnt=[0])
    assert "relative" not in answer_text(evaluation, [])
    assert "1 of the 500 held-out images" in details_text(evaluation, [])


@pytest.mark.parametrize(("subjects", "learnt"), [(9, 0), (100, 91), (100, 100)])
def test_under_ten_new_subjects_show_no_target(subjects, learnt):
    groups = np.arange(900) % subjects
    evaluation = judged(np.ones(900, bool), groups, range(learnt))
    assert evaluation.shipped.targets["accuracy"].verdict == "too few groups"
    assert answer_of(evaluation, []).targets[0].status == "too few groups"
    assert "more subjects" in answer_text(evaluation, [])


def test_ten_subjects_are_judged_and_fewer_can_still_miss_a_target():
    ten, nine = (np.arange(900) // 2 % count for count in (10, 9))
    assert judged(np.ones(900, bool), ten).shipped.targets["accuracy"].verdict == "met"
    assert judged(np.arange(900) % 2 == 0, nine).shipped.targets["accuracy"].verdict == "missed"


@pytest.mark.parametrize("count", range(60, 90, 3))
def test_the_difference_has_newcombes_interval(count):
    low, high = (
        binomtest(*each).proportion_ci(method="wilson") for each in [(count, 100), (170, 200)]
    )
    upper = count / 100 - 0.85 + np.hypot(low.high - count / 100, 0.85 - high.low)
    found = proportion(np.arange(100) < count, None), proportion(np.arange(200) < 170, None)
    assert is_significantly_lower(*found) == (upper < 0)
