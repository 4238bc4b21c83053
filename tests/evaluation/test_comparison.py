import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.stats import binomtest

from calitune.evaluation.comparison import compare, permutation_test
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
def test_verdicts(wins, losses, groups, higher_is_better, verdict):
    found = compare(*contest(wins, losses), groups, higher_is_better=higher_is_better)
    assert (found.verdict, found.difference) == (verdict, pytest.approx((wins - losses) / 270))


@settings(max_examples=50)
@given(st.integers(1, 100), st.integers(0, 100))
def test_hits_get_mcnemar_s_exact_test(wins, losses):
    found = compare(*contest(wins, losses), None, higher_is_better=True, resamples=100)
    assert found.p_value == pytest.approx(binomtest(wins, wins + losses).pvalue)


@pytest.mark.parametrize(
    ("count", "decimals", "tolerance"), [(14, 0, 0), (9, 3, 0), (14, 3, 0.015)]
)
def test_groups_get_the_permutation_test(count, decimals, tolerance):
    totals = np.random.default_rng(0).normal(1.5, 4, count).round(decimals)
    exact = stats.permutation_test([totals], np.sum, permutation_type="samples", n_resamples=np.inf)
    assert permutation_test(totals) == pytest.approx(exact.pvalue, abs=tolerance + 1e-12)


@pytest.mark.slow
def test_equally_good_models_cannot_be_told_apart_in_groups():
    rng, groups = np.random.default_rng(0), np.arange(200) // 20
    verdicts = []
    for _ in range(300):
        first, second = rng.random((2, 200)) < rng.beta(8, 2, (2, 10))[:, groups]
        verdicts.append(compare(first, second, groups, higher_is_better=True, resamples=100))
    assert np.mean([each.verdict == "cannot tell" for each in verdicts]) >= 0.94


def test_sharpening_is_not_praised_because_few_rows_hold_no_mistake():
    # The model is calibrated, so halving its temperature can only hurt.
    sharper = fitted(two_classes(0, 400)).replace(temperature=0.5)
    tests = [two_classes(seed, 50, apart=3.76) for seed in range(30)]
    assert sum(test.hits().all() for test in tests) >= 3
    verdicts = [assess(sharper, None, test, QUICK).test.calibration_verdict for test in tests]
    assert "better" not in [each.verdict for each in verdicts]
