"""Each score against scikit-learn, SciPy or a worked example."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import binomtest, norm
from sklearn import metrics

from calitune.evaluation import forecasts, scores
from calitune.evaluation.intervals import Bootstrap, Mean
from calitune.evaluation.run import assess
from calitune.evaluation.scores import Predictions
from calitune.proportions import proportion_interval, wilson
from tests.evaluation.simulated import QUICK, evaluated, fitted, outputs, softmax_model, two_classes


def ece(confidence, correct, bins=15, binning=forecasts.equal_width_bins):
    confidence = np.array(confidence)
    return forecasts.ece(confidence, np.array(correct), binning(confidence, bins))


def test_a_confidence_of_one_is_in_the_last_bin():
    assert ece([0.95, 1.0], [True, False]) == pytest.approx(0.475)
    assert ece([1.0, 1.0], [False, False]) == 1.0


def test_a_confidence_on_an_edge_is_in_the_lower_bin():
    assert forecasts.equal_width_bins(np.array([0.3, 0.6, 0.61, 1]), 10).tolist() == [2, 5, 6, 9]


def test_equal_mass_bins_hold_equal_numbers_and_keep_ties_together():
    confidence, correct = [0.6, 0.7, 0.8, 0.9], [True, True, False, True]
    assert ece(confidence, correct, 2, forecasts.equal_mass_bins) == pytest.approx(0.35)
    assert ece([0.5] * 4, [True, True, False, False], 2, forecasts.equal_mass_bins) == 0


def test_the_ece_floor_is_what_calibrated_models_show():
    models = [Predictions.of(softmax_model(seed, 500)) for seed in range(100)]
    measured = np.mean([ece(p.confidence, p.correct) for p in models])
    bins = [(p.confidence, forecasts.equal_width_bins(p.confidence, 15)) for p in models[:10]]
    assert np.mean([forecasts.perfect_eces(*each) for each in bins]) == pytest.approx(measured, 0.1)


def perfect_model_on_groups(seed, correlation, subjects=110, views=6):
    """A subject's views share this much of their confidence and of their luck."""
    rng, groups = np.random.default_rng(seed), np.arange(subjects).repeat(views)
    shared, own = rng.normal(size=(2, subjects))[:, groups], rng.normal(size=(2, len(groups)))
    ease, luck = norm.cdf(correlation**0.5 * shared + (1 - correlation) ** 0.5 * own)
    confidence = 1 - ease**2 / 2
    return forecasts.Forecasts(confidence, luck < confidence, luck < confidence, groups, QUICK)


@pytest.mark.parametrize("correlation", [0, 0.9, 1])
def test_the_ece_floor_is_what_calibrated_models_show_on_groups(correlation):
    models = [perfect_model_on_groups(seed, correlation) for seed in range(200)]
    floor = np.mean([model.ece_floor().value for model in models[:20]])
    assert floor == pytest.approx(np.mean([model.ece() for model in models]), rel=0.1)


def test_the_ece_interval_tells_a_bad_model_from_a_perfect_one():
    split = softmax_model(0, 2000, scale=3)
    intervals = assess(fitted(split), split, None, QUICK).val.intervals
    assert intervals["ece_before"][0] > 0.05 > intervals["ece_after"][1]
    assert intervals["ece_after"][0] == 0


@pytest.mark.parametrize("classes", [2, 5])
def test_scores_agree_with_scikit_learn(classes):
    model = softmax_model(0, 600, classes, spread=1.5)
    logits = np.round(2 * model.logits + np.arange(classes) / 2)  # whole numbers, so that rows tie
    labels, predicted = model.targets, logits.argmax(axis=1)
    split = outputs(logits, labels)
    calibration = fitted(split)
    ours = assess(calibration, split, split, QUICK).test

    expected = {
        "accuracy": metrics.accuracy_score(labels, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
        "macro_f1": metrics.f1_score(labels, predicted, average="macro"),
    }
    for when, temperature in (("before", 1), ("after", calibration.temperature)):
        p = softmax(logits / temperature, axis=1).round(12)
        p = p[:, 1] if classes == 2 else p
        expected[f"nll_{when}"] = metrics.log_loss(labels, p)
        expected[f"brier_{when}"] = metrics.brier_score_loss(labels, p)
        expected[f"auroc_{when}"] = metrics.roc_auc_score(labels, p, multi_class="ovr")
    assert {name: getattr(ours, name) for name in expected} == pytest.approx(expected, abs=1e-5)
    for name, (low, high) in ours.intervals.items():
        assert low < getattr(ours, name) < high

    by_class = metrics.precision_recall_fscore_support(labels, predicted)
    for name, values in zip(("precision", "recall", "f1", "rows"), by_class, strict=True):
        assert getattr(ours.per_class, name) == pytest.approx(values)
    matrix, cells = np.zeros((classes, classes)), ours.confusion
    matrix[cells.true, cells.predicted] = cells.count
    assert (matrix == metrics.confusion_matrix(labels, predicted)).all()


@pytest.mark.parametrize("rows", [60, 5000])
def test_ranking_curves_agree_with_scikit_learn(rows):
    split = two_classes(0, rows, positives=0.2)
    score, positive = split.logits[:, 1].round(2), split.targets == 1
    roc, precision_recall = forecasts.ranking_curves(score, positive)
    average = scores.average_precision(Predictions.of_label(score, positive)).value
    assert average == pytest.approx(metrics.average_precision_score(positive, score))
    area = metrics.roc_auc_score(positive, score)
    assert np.trapezoid(roc.y, roc.x) == pytest.approx(area, abs=1e-3)
    precision, recall, _ = metrics.precision_recall_curve(positive, score)
    points = zip(precision_recall.x, precision_recall.y, strict=True)
    assert set(points) <= set(zip(recall, precision, strict=True))
    assert len(roc.x) <= 201


def test_absent_classes_are_left_out_of_averages():
    labels, predicted = np.array([0, 0, 1]), np.array([0, 2, 1])
    assert scores.mean_recall(labels, labels == predicted).value == pytest.approx((1 / 2 + 1) / 2)
    assert scores.macro_f1(labels, predicted, 4).value == pytest.approx((2 / 3 + 1 + 0) / 3)
    assert scores.auroc(Predictions.of(outputs(np.eye(2), [0, 0]))) is None


def test_the_risk_coverage_curve_of_a_worked_example():
    curve = forecasts.risk_coverage(np.array([0.9, 0.8, 0.7, 0.6]), np.array([1, 1, 0, 1], bool))
    assert curve.coverage == [1, 0.75, 0.5, 0.25]
    assert curve.risk == pytest.approx([1 / 4, 1 / 3, 0, 0])


@pytest.mark.parametrize("right", [0, 7, 20])
def test_wilson_agrees_with_scipy(right):
    expected = binomtest(right, 20).proportion_ci(method="wilson")
    assert wilson(right / 20, 20) == pytest.approx(expected)


def test_without_a_mistake_a_group_counts_once():
    assert proportion_interval(np.ones(100, bool), np.arange(100) // 10) == wilson(1, 10)


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "accuracy"), [(10, 0.85), (30, 0.97)])
def test_a_proportion_covers_where_mistakes_cluster_in_groups(groups, accuracy):
    rng, group = np.random.default_rng(0), np.arange(20 * groups) // 20
    covered, estimates, widths = [], [], []
    for _ in range(300):
        difficulty = 0.9 * rng.normal(size=groups)[group] + 0.436 * rng.normal(size=len(group))
        hits = difficulty < norm.ppf(accuracy)
        intervals = proportion_interval(hits, group), proportion_interval(hits)
        covered.append([low <= accuracy <= high for low, high in intervals])
        estimates.append(hits.mean())
        widths.append(np.ptp(intervals[0]))
    knowing_groups, ignoring_them = np.mean(covered, axis=0)
    assert knowing_groups >= 0.92 and ignoring_them < 0.6
    # It is narrower than the exact interval of one row per group, and near the estimate's spread.
    one_per_group = binomtest(round(accuracy * groups), groups).proportion_ci()
    assert np.median(widths) < min(np.ptp(one_per_group), 1.5 * 2 * 1.96 * np.std(estimates))


@pytest.mark.parametrize("right", [0, 7, 20])
def test_the_bootstrap_of_a_proportion_is_clopper_and_pearson(right):
    hits = (np.arange(20) < right).astype(float)
    (found,) = Bootstrap(None, 20, 20_000).intervals([Mean(hits, (0, 1))])
    assert found == pytest.approx(binomtest(right, 20).proportion_ci(), abs=0.006)


def test_one_positive_classified_rightly_gives_wide_intervals():
    test = outputs([[0, 5]] + [[0, -5]] * 99, [1] + [0] * 99)
    evaluation, _ = evaluated(two_classes(0, 400, positives=0.2), test)
    figures = evaluation.regimes["model"].test
    assert figures.balanced_accuracy == figures.auroc_after == pytest.approx(1)
    assert figures.intervals["balanced_accuracy"][0] < 0.55
    assert figures.intervals["auroc_after"][0] < 0.55
    assert figures.after.rules["most_probable"].intervals["sensitivity"][0] < 0.1


def test_an_interval_that_would_not_hold_is_withheld_with_the_reason():
    split = two_classes(0, 100, group_size=20)
    assessment = assess(fitted(split), split, split, QUICK)
    assert assessment.temperature_interval is None
    assert assessment.temperature_withheld == "there are fewer than 30 groups"
    assert assessment.test.intervals["nll_after"] is None
    assert assessment.test.withheld["nll_after"] == "there are fewer than 10 groups"
    assert assessment.test.intervals["accuracy"] is not None


def test_the_temperature_interval_is_the_likelihood_ratio_s():
    # With one logit for all rows, the fit is a binomial probability, and 45 of 50 are right.
    split = outputs(np.tile([0.0, 3.0], (50, 1)), [0] * 5 + [1] * 45)
    for end in assess(fitted(split), split, None, QUICK).temperature_interval:
        probability = softmax([0, 3 / end])[1]
        deviance = 2 * (45 * np.log(0.9 / probability) + 5 * np.log(0.1 / (1 - probability)))
        assert deviance == pytest.approx(2.01**2, rel=0.05)  # Student's t for 50 rows
