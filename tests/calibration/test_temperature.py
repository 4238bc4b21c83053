import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax as scipy_log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator

from calitune import CalituneError, fit_temperature
from calitune.calibration.logits import checked, logits_from_probabilities
from calitune.calibration.temperature import mean_nll, nll_derivatives
from tests.evaluation.simulated import outputs, softmax_model

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def nll(logits, labels, temperature=1.0):
    return outputs(*checked(logits, labels)).nll(temperature).mean()


def log_softmax(logits, temperature=1.0):
    return scipy_log_softmax(logits / temperature, axis=1)


def simulate(*arguments, **options):
    model = softmax_model(*arguments, **options)
    return model.logits, model.targets


def test_the_worked_example_s_temperature_and_nlls():
    val = [4, 2, 1, -1, -2, -4], [1, 1, 0, 0, 1, 0]
    test = [3, 1.5, 0.5, -0.5, -1.5, -3], [1, 1, 1, 0, 0, 0]
    temperature = fit_temperature(*val).temperature
    found = [temperature, *(nll(*split, t) for split in (val, test) for t in (1, temperature))]
    assert np.round(found, 6).tolist() == [2.165733, 0.652780, 0.554059, 0.241359, 0.404455]


def test_the_solver_minimises_the_plain_objective():
    logits, labels = simulate(0, 500, scale=3)
    plain = minimize_scalar(lambda t: mean_nll(logits, labels, t), bounds=(0.1, 30))
    assert fit_temperature(logits, labels).temperature == pytest.approx(plain.x, rel=1e-4)
    assert plain.fun == pytest.approx(nll(logits, labels, plain.x))


class GivenLogits(ClassifierMixin, BaseEstimator):
    def fit(self, logits, labels):
        self.classes_ = np.unique(labels)
        return self

    def decision_function(self, logits):
        return logits

    def predict(self, logits):
        return logits.argmax(axis=1)


@pytest.mark.parametrize(("classes", "scale"), [(3, 0.29), (10, 1.0), (30, 2.5)])
def test_temperature_scaling_agrees_with_scikit_learn(classes, scale):
    logits, labels = simulate(classes, 1500, classes, spread=2)
    logits *= scale
    model = FrozenEstimator(GivenLogits().fit(logits, labels))
    theirs = CalibratedClassifierCV(model, method="temperature").fit(logits, labels)
    ours = np.exp(log_softmax(logits, fit_temperature(logits, labels).temperature))
    np.testing.assert_allclose(ours, theirs.predict_proba(logits), atol=1e-6)


def test_derivatives_match_finite_differences():
    logits, labels = simulate(0, 200)
    beta, step = 0.7, 1e-4
    below, at, above = (nll(logits, labels, 1 / (beta + h)) for h in (-step, 0, step))
    slopes, curvatures = nll_derivatives(logits, labels, beta)
    assert slopes.mean() == pytest.approx((above - below) / (2 * step), rel=1e-5)
    assert curvatures.mean() == pytest.approx((above - 2 * at + below) / step**2, rel=1e-5)


@pytest.mark.parametrize("scale", [3, 0.5])
def test_the_temperature_undoes_over_and_under_confidence(scale):
    logits, labels = simulate(1, 20_000, 10, spread=2)
    assert fit_temperature(scale * logits, labels).temperature == pytest.approx(scale, rel=0.05)


@pytest.mark.parametrize("scale", [1e-6, 500, 1e6])
def test_temperature_scales_with_the_logits(scale):
    logits, labels = simulate(2, 500)  # at 500, the largest are around ±10,000
    plain = fit_temperature(logits, labels).temperature
    with np.errstate(over="raise", invalid="raise"):
        assert fit_temperature(scale * logits, labels).temperature == pytest.approx(scale * plain)
        assert np.isfinite(nll(scale * logits, labels))


def test_float16_does_not_overflow():
    logits, labels = simulate(3, 500)
    half = (2500 * logits).clip(-60_000, 60_000).astype(np.float16)
    assert fit_temperature(half, labels) == fit_temperature(half.astype(float), labels)


def test_a_masked_class_changes_nothing():
    logits, labels = simulate(4, 500)
    masked = np.hstack([logits, np.full((500, 1), -1e9)])
    plain = fit_temperature(logits, labels).temperature
    assert fit_temperature(masked, labels).temperature == pytest.approx(plain)


def test_without_a_mistake_confidence_follows_the_rule_of_succession():
    logits, _ = simulate(5, 98)
    labels = logits.argmax(axis=1)
    fit = fit_temperature(logits, labels)
    assert fit.outcome == "no_mistakes"
    assert np.exp(log_softmax(logits, fit.temperature)).max(axis=1).mean() == pytest.approx(0.99)


def test_opposed_logits_become_nearly_uniform_and_keep_their_labels():
    logits, labels = simulate(6, 500)
    fit = fit_temperature(-logits, labels)
    probabilities = np.exp(log_softmax(-logits, fit.temperature))
    assert fit.outcome == "no_signal"
    assert np.abs(probabilities - 1 / 4).max() < 0.01
    assert (probabilities.argmax(axis=1) == logits.argmin(axis=1)).all()


@pytest.mark.slow
def test_a_large_float32_fit_reaches_the_minimum_without_copying_the_logits():
    logits, labels = simulate(7, 5000, 1000, spread=3)
    single = (1.5 * logits).astype(np.float32)
    tracemalloc.start()
    temperature = fit_temperature(single, labels).temperature
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    slopes, curvatures = nll_derivatives(single.astype(float), labels, 1 / temperature)
    assert abs(slopes.mean() / curvatures.mean()) * temperature < 1e-5
    assert peak < single.nbytes / 4


@st.composite
def problems(draw):
    rows, classes = draw(st.integers(1, 20)), draw(st.integers(2, 5))
    # Eighths below -1: adding a constant is exact, and no row passes for probabilities.
    logits = draw(arrays(int, (rows, classes), elements=st.integers(-400, -9))) / 8
    labels = draw(arrays(int, rows, elements=st.integers(0, classes - 1)))
    right = draw(arrays(bool, rows))
    return logits, np.where(right, logits.argmax(axis=1), labels)


@seeded
@given(problems())
def test_a_temperature_is_positive_and_changes_no_label(problem):
    logits, labels = problem
    temperature = fit_temperature(logits, labels).temperature
    assert 0 < temperature < np.inf
    assert (log_softmax(logits, temperature).argmax(axis=1) == logits.argmax(axis=1)).all()


@seeded
@given(problems())
def test_a_finite_minimum_is_found_and_never_raises_nll(problem):
    fit = fit_temperature(*problem)
    if fit.outcome == "minimum":
        other = minimize_scalar(lambda u: nll(*problem, np.exp(u)), bounds=(-8, 12))
        assert nll(*problem, fit.temperature) <= min(nll(*problem), other.fun) + 1e-9


@seeded
@given(problems(), st.integers(0, 1000))
def test_row_order_and_a_constant_in_a_row_change_nothing(problem, seed):
    logits, labels = problem
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(labels))
    moved = (logits - rng.integers(10_000, size=(len(labels), 1)))[order]
    expected = fit_temperature(logits, labels).temperature
    assert fit_temperature(moved, labels[order]).temperature == pytest.approx(expected)


@pytest.mark.parametrize(
    ("logits", "labels", "message"),
    [
        ([[1, 2], [np.nan, 0]], [0, 1], "row 1 .* nan"),
        ([[1, 2], [3, 0], [0, -np.inf]], [0, 1, 0], "row 2 .* -inf"),
        ([[1, 2], [3, 0]], [0, 2], "row 1 .* label 2; .* 0 to 1"),
        ([[1, 2], [3, 0]], [-1, 0], "row 0 .* label -1"),
        ([[1, 2], [3, 0]], [0, 0.5], "row 1 .* label 0.5"),
        ([[1, 2], [3, 0]], [0], "2 rows of logits and 1 labels"),
        ([[1, 2], [3, 0]], [[0, 1], [1, 0]], "one-hot"),
        ([[1, 2], [3, 0]], ["cat", "dog"], "labels must be numbers"),
        ([[1, 2], [3]], [0, 1], "rectangular"),
        (np.zeros((0, 3)), [], "no rows"),
        (np.zeros((2, 2, 2)), [0, 1], "N×K"),
        ([[0.33, 0.33, 0.33], [0.9, 0.1, 0]], [0, 1], "probabilities.*--probabilities.*log"),
        ([0.2, 0.9], [0, 1], "probabilities"),
    ],
)
def test_bad_input_names_its_cause(logits, labels, message):
    with pytest.raises(CalituneError, match=message):
        fit_temperature(logits, labels)


def test_probabilities_can_be_passed_on_purpose():
    logits, labels = simulate(8, 500)
    again = logits_from_probabilities(np.exp(log_softmax(logits)))
    expected = fit_temperature(logits, labels).temperature
    assert fit_temperature(again, labels).temperature == pytest.approx(expected)
    assert np.isfinite(logits_from_probabilities([0.0, 1.0])).all()
    with pytest.raises(CalituneError, match=r"row 1 .* does not hold probabilities"):
        logits_from_probabilities([[0.5, 0.5], [2, -1]])


def test_fit_temperature_needs_no_torch():
    code = "import sys, calitune; calitune.fit_temperature([2, -1], [1, 1]); "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)
