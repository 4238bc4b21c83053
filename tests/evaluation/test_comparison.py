import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

from calitune.evaluation.comparison import compare
from calitune.evaluation.run import assess
from tests.evaluation.simulated import QUICK, fitted, two_classes


def contest(wins, losses, rows=270):
    row = np.arange(rows)
    return (row < wins) | (row >= wins + losses), row >= wins


@pytest.mark.parametrize(
    ("wins", "losses", "groups", "higher_is_better", "verdict"),
    [
        (0, 0, None, True, "cannot tell"),
        (0, 4, None, True, "cannot tell"),
        (20, 9, None, True, "cannot tell"),  # p = 0.061
        (21, 9, None, True, "better"),  # p = 0.043
        (21, 9, None, False, "worse"),
        (20, 0, np.arange(270) // 10, True, "cannot tell"),  # all the wins are two patients'
    ],
)
def test_a_verdict_needs_significantly_more_wins_than_losses(
    wins, losses, groups, higher_is_better, verdict
):
    found = compare(*contest(wins, losses), groups, higher_is_better=higher_is_better)
    assert (found.verdict, found.difference) == (verdict, pytest.approx((wins - losses) / 270))


@settings(max_examples=50)
@given(st.integers(1, 100), st.integers(0, 100))
def test_hits_get_mcnemar_s_exact_test(wins, losses):
    found = compare(*contest(wins, losses), None, higher_is_better=True, resamples=100)
    assert found.p_value == pytest.approx(binomtest(wins, wins + losses).pvalue, abs=0.012)


@pytest.mark.parametrize(
    ("count", "verdict"), [(1, "cannot tell"), (5, "cannot tell"), (6, "better")]
)
def test_few_groups_that_all_agree_get_the_sign_test(count, verdict):
    groups = np.arange(10 * count) // 10
    found = compare(np.zeros(len(groups)), np.ones(len(groups)), groups, higher_is_better=False)
    assert (found.verdict, found.interval) == (verdict, None)
    assert found.p_value == pytest.approx(binomtest(count, count).pvalue, abs=0.005)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 10**6),
    units=st.integers(10, 60),
    size=st.integers(1, 4),
    of_hits=st.booleans(),
    alpha=st.sampled_from([0.05, 0.005]),
)
def test_the_verdict_the_interval_and_the_p_value_agree(seed, units, size, of_hits, alpha):
    rng, groups = np.random.default_rng(seed), np.arange(units * size) // size
    new, old = rng.exponential(size=(2, len(groups))) ** 2
    new *= 1 + rng.uniform(0, 20) / np.sqrt(len(groups))  # often on the edge of significance
    if of_hits:
        new, old = new > 0.5, old > 0.5
    found = compare(new, old, groups, higher_is_better=True, resamples=100, alpha=alpha)
    low, high = found.interval
    assert low <= found.difference <= high
    assert found.verdict == ("better" if low > 0 else "worse" if high < 0 else "cannot tell")
    assert (found.p_value <= alpha) == (found.verdict != "cannot tell")


@pytest.mark.slow
def test_equally_good_models_cannot_be_told_apart_in_groups():
    rng, groups = np.random.default_rng(0), np.arange(200) // 20
    verdicts = []
    for _ in range(300):
        first, second = rng.random((2, 200)) < rng.beta(8, 2, (2, 10))[:, groups]
        verdicts.append(compare(first, second, groups, higher_is_better=True, resamples=100))
    assert np.mean([each.verdict == "cannot tell" for each in verdicts]) >= 0.94
    spread = 2 * 1.96 * np.std([each.difference for each in verdicts])
    assert np.median([np.ptp(each.interval) for each in verdicts]) < 1.5 * spread


def test_sharpening_is_not_praised_because_few_rows_hold_no_mistake():
    # The model is calibrated, so halving its temperature can only hurt.
    sharper = fitted(two_classes(0, 400)).replace(temperature=0.5)
    tests = [two_classes(seed, 50, apart=3.76) for seed in range(30)]
    assert sum(test.hits().all() for test in tests) >= 3
    verdicts = [assess(sharper, None, test, QUICK).test.calibration_verdict for test in tests]
    assert "better" not in [each.verdict for each in verdicts]
