"""Intervals and verdicts are checked by how often they are right in seeded simulations."""

import numpy as np
import pytest
from scipy.stats import binomtest

from calitune import fit_temperature
from calitune.calibration.intervals import Bootstrap, accuracy_interval, percentiles, wilson
from calitune.calibration.scores import Predictions, mean

RUNS, ROWS, RESAMPLES = 300, 1000, 300


def holds(interval, truth):
    return interval[0] <= truth <= interval[1]


def nll_interval(bootstrap, predictions):
    return percentiles(bootstrap.draws(lambda w: {"nll": mean(predictions.nll, w)})["nll"])


@pytest.fixture(scope="module")
def truth(simulate):
    population = Predictions.of(*simulate(10**6, 500_000))
    assert population.correct.mean() == pytest.approx(0.85, abs=0.015)
    return population.correct.mean(), population.nll.mean()


@pytest.mark.parametrize("right", [0, 7, 20])
def test_wilson_agrees_with_scipy(right):
    assert wilson(right / 20, 20) == pytest.approx(
        binomtest(right, 20).proportion_ci(method="wilson")
    )


def test_intervals_cover_the_truth(simulate, truth):
    bootstrap = Bootstrap(ROWS, None, RESAMPLES)
    covered = []
    for seed in range(RUNS):
        logits, labels = simulate(seed, ROWS)
        predictions = Predictions.of(logits, labels)
        fitted = fit_temperature(2 * logits, labels).temperature
        covered.append(
            (
                holds(accuracy_interval(predictions.correct), truth[0]),
                holds(nll_interval(bootstrap, predictions), truth[1]),
                holds(bootstrap.temperature_interval(2 * logits, labels, fitted), 2),
            )
        )
    assert np.mean(covered, axis=0) == pytest.approx([0.95] * 3, abs=0.03)


def test_copies_in_groups_do_not_narrow_the_intervals(simulate, truth):
    groups = np.repeat(np.arange(250), 4)
    bootstrap = Bootstrap(ROWS, groups, 200)
    covered = []
    for seed in range(RUNS):
        logits, labels = simulate(seed, 250)
        predictions = Predictions.of(logits[groups], labels[groups])
        covered.append(
            (
                holds(accuracy_interval(predictions.correct, groups), truth[0]),
                holds(nll_interval(bootstrap, predictions), truth[1]),
                holds(accuracy_interval(predictions.correct), truth[0]),
            )
        )
    accuracy, nll, ignoring_groups = np.mean(covered, axis=0)
    assert min(accuracy, nll) > 0.9 and ignoring_groups < 0.8


def test_without_a_mistake_a_group_counts_once():
    assert accuracy_interval(np.ones(100, bool), np.arange(100) // 10) == wilson(1, 10)


def test_the_temperature_interval_is_that_of_refitting(simulate):
    logits, labels = simulate(0, 300)
    bootstrap = Bootstrap(300, None, 200)
    resamples = (np.repeat(np.arange(300), w.astype(int)) for w in bootstrap.weights())
    refitted = [fit_temperature(logits[rows], labels[rows]).temperature for rows in resamples]
    found = bootstrap.temperature_interval(
        logits, labels, fit_temperature(logits, labels).temperature
    )
    assert found == pytest.approx(percentiles(refitted), rel=0.005)


def test_one_mistake_puts_no_lower_bound_on_the_temperature():
    logits, labels = np.tile([0.0, 3.0], (50, 1)), np.array([0] + [1] * 49)
    fitted = fit_temperature(logits, labels).temperature
    low, high = Bootstrap(50, None, 200).temperature_interval(logits, labels, fitted)
    assert low == 0 and high > fitted


@pytest.mark.parametrize("disagreement", [1.0, 0.02])
def test_equally_good_models_cannot_be_told_apart(disagreement):
    rng = np.random.default_rng(0)
    bootstrap = Bootstrap(ROWS, None, RESAMPLES)
    verdicts = []
    for _ in range(RUNS):
        first, other = rng.random((2, ROWS)) < 0.85
        second = np.where(rng.random(ROWS) < disagreement, other, first)
        verdicts.append(bootstrap.compare(first, second, higher_is_better=True).verdict)
    assert verdicts.count("cannot tell") / RUNS >= 0.92


@pytest.mark.parametrize(
    ("wins", "groups", "higher_is_better", "verdict"),
    [
        (0, None, True, "cannot tell"),
        (4, None, True, "cannot tell"),
        (20, None, True, "better"),
        (20, None, False, "worse"),
        (20, np.arange(200) // 10, True, "cannot tell"),  # all the wins are two patients'
    ],
)
def test_verdicts(wins, groups, higher_is_better, verdict):
    new, old = np.ones(200, bool), np.arange(200) >= wins
    found = Bootstrap(200, groups, 1000).compare(new, old, higher_is_better=higher_is_better)
    assert (found.verdict, found.difference) == (verdict, wins / 200)
