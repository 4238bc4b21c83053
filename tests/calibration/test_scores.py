import numpy as np
import pytest
from sklearn import metrics

from calitune.calibration import scores
from calitune.calibration.assessment import assess
from calitune.calibration.fitted import Calibration
from calitune.params.calibration import CalibrationParams
from calitune.params.decision import DecisionParams


def ece(confidence, correct, bins=15, binning=scores.equal_width_bins):
    confidence = np.array(confidence)
    bin_ = binning(confidence, bins)
    return scores.ece(confidence, np.array(correct), bin_, np.ones(len(confidence)))


def test_a_confidence_of_one_is_in_the_last_bin():
    assert ece([0.95, 1.0], [True, False]) == pytest.approx(0.475)
    assert ece([1.0, 1.0], [False, False]) == 1.0


def test_a_confidence_on_an_edge_is_in_the_lower_bin():
    assert scores.equal_width_bins(np.array([0.3, 0.6, 0.61, 1]), 10).tolist() == [2, 5, 6, 9]


def test_equal_mass_bins_hold_equal_numbers_and_keep_ties_together():
    confidence, correct = [0.6, 0.7, 0.8, 0.9], [True, True, False, True]
    assert ece(confidence, correct, 2, scores.equal_mass_bins) == pytest.approx(0.35)
    assert ece([0.5] * 4, [True, True, False, False], 2, scores.equal_mass_bins) == 0


def test_the_ece_floor_is_what_calibrated_models_show(simulate):
    measured, floors = [], []
    for seed in range(100):
        p = scores.Predictions.of(*simulate(seed, 500))
        measured.append(ece(p.confidence, p.correct))
        floors.append(scores.ece_floor(p.confidence, scores.equal_width_bins(p.confidence, 15), 20))
    assert np.mean(floors) == pytest.approx(np.mean(measured), rel=0.1)


@pytest.mark.parametrize("classes", [2, 5])
def test_scores_agree_with_scikit_learn(simulate, as_split, classes):
    logits, labels = simulate(0, 600, classes, spread=1.5)
    logits = np.round(2 * logits + np.arange(classes) / 2)  # whole numbers, so that rows tie
    split = as_split(logits, labels)
    calibration = Calibration.fit(split, DecisionParams())
    ours = assess(calibration, split, split, CalibrationParams(resamples=100))["test"]

    predicted = logits.argmax(axis=1)
    expected = {
        "accuracy": metrics.accuracy_score(labels, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
        "macro_f1": metrics.f1_score(labels, predicted, average="macro"),
    }
    for when, temperature in (("before", 1), ("after", calibration.temperature)):
        p = np.exp(scores.log_softmax(logits, temperature))
        p = p[:, 1] if classes == 2 else p
        expected[f"nll_{when}"] = metrics.log_loss(labels, p)
        expected[f"brier_{when}"] = metrics.brier_score_loss(labels, p)
        expected[f"auroc_{when}"] = metrics.roc_auc_score(labels, p, multi_class="ovr")
    assert {name: ours[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    for name, (low, high) in ours["intervals"].items():
        assert low < ours[name] < high

    by_class = metrics.precision_recall_fscore_support(labels, predicted)
    for name, values in zip(("precision", "recall", "f1", "rows"), by_class, strict=True):
        assert ours["per_class"][name] == pytest.approx(values)
    matrix, cells = np.zeros((classes, classes)), ours["confusion"]
    matrix[cells["true"], cells["predicted"]] = cells["count"]
    assert (matrix == metrics.confusion_matrix(labels, predicted)).all()


def test_absent_classes_are_left_out_of_averages():
    counts = scores.ClassCounts.of(np.array([0, 0, 1]), np.array([0, 2, 1]), 4, np.ones(3))
    assert counts.balanced_accuracy() == pytest.approx((1 / 2 + 1) / 2)
    assert counts.macro_f1() == pytest.approx((2 / 3 + 1 + 0) / 3)
    assert scores.auroc(scores.Predictions.of(np.eye(2), np.array([0, 0]))) is None


def test_risk_against_coverage():
    logits = np.array([[0, 4], [0, 3], [0, 2], [0, 1]])
    curve = scores.risk_coverage(scores.Predictions.of(logits, np.array([1, 1, 0, 1])))
    assert curve["coverage"] == [1, 0.75, 0.5, 0.25]
    assert curve["risk"] == pytest.approx([1 / 4, 1 / 3, 0, 0])
