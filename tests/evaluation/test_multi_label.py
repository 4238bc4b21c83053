"""Multi-label classification, from calibration to the verdicts."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics

from calitune import CalituneError
from calitune.core.task import UNKNOWN, SingleLabel
from calitune.decisions.decide import decide
from calitune.decisions.stored import Calibration
from calitune.evaluation import scores
from calitune.evaluation.comparison import compare_models
from calitune.evaluation.forecasts import Forecasts, LabelForecasts
from calitune.evaluation.metrics import main_score
from calitune.evaluation.params import CalibrationParams
from calitune.evaluation.scores import Predictions
from calitune.evaluation.stored import Evaluation
from tests.evaluation.simulated import by_code, evaluated, fitted, several_labels


def test_each_label_gets_its_own_scale_and_offset_where_it_needs_them():
    truth = several_labels(0, 6000)
    distorted = replace(truth, logits=truth.logits * [2, 2, 4, 2, 1] + [0, 5, 0, 0, -2])
    probabilities = decide(fitted(distorted), truth.task, distorted.logits).probabilities
    assert np.abs(probabilities - expit(truth.logits)).mean(axis=0).max() < 0.006


def test_labels_stay_at_the_shared_temperature_where_they_need_nothing_else():
    fits = [fitted(several_labels(seed, 300, scale=2)) for seed in range(10)]
    assert np.mean([fit.temperature for fit in fits]) == pytest.approx(2, rel=0.05)
    assert np.abs([fit.offsets for fit in fits]).mean() < 0.06


@pytest.mark.parametrize("rule", ["most_probable", "balanced", "sensitivity"])
def test_a_label_with_too_few_positives_is_named_and_not_fitted(rule):
    val = several_labels(0, 300, proportions=(0.5, 0.3, 0.01))
    calibration = fitted(replace(val, logits=val.logits + 2), rule=rule)
    counts = by_code(calibration.findings)["label_too_rare"].counts
    assert counts == {"label2": (val.targets[:, 2].sum(), 300)}
    assert (calibration.scales[2], calibration.offsets[2]) == (1, 0)
    assert calibration.thresholds.present[2] == 0.5 and calibration.offsets[0] < -0.5


def test_the_rules_give_each_label_a_threshold():
    val, new = several_labels(0, 3000), several_labels(1, 20_000)
    assert fitted(val).thresholds.present == [0.5] * 5
    balanced = fitted(val, rule="balanced").thresholds.present
    assert balanced == pytest.approx([0.5, 0.3, 0.2, 0.1, 0.05], abs=0.02)
    given = decide(fitted(val, rule="sensitivity"), new.task, new.logits).labels
    sensitivity = metrics.recall_score(new.targets, given, average=None)
    assert sensitivity == pytest.approx([0.95] * 5, abs=0.03)
    few = fitted(val.take(np.arange(200)), rule="sensitivity")
    assert by_code(few.findings)["sensitivity_unsupported"].classes == {"label4": 6}
    copies = val.take(np.arange(3000) % 10)
    grouped = fitted(replace(copies, rows=val.rows.assign(group=copies.ids)), rule="sensitivity")
    counts = {name: n for name, n in zip(val.classes, val.targets[:10].sum(0), strict=True) if n}
    assert by_code(grouped.findings)["sensitivity_unsupported"].classes == counts


def test_an_image_is_referred_when_any_label_is_unsure():
    new, met = several_labels(10**6, 10_000, apart=2.6), []
    for seed in range(30):
        calibration = fitted(several_labels(seed, 300, apart=2.6, unknown=0.3))
        decisions = decide(calibration, new.task, new.logits)
        hits = decisions.labels == new.targets
        assert hits.mean() < 0.94
        if not decisions.unsure.all():
            assert decisions.unsure.mean() < 0.85
            met.append(hits[~decisions.unsure].mean() >= 0.95)
    assert len(met) >= 27 and np.mean(met) >= 0.9

    in_doubt = decide(calibration, new.task, np.array([[0, 30, -30, -30, -30]]))
    assert in_doubt.unsure[0] and in_doubt.confidence[0] < 0.6
    assert in_doubt.sets.tolist() == [[True, True, False, False, False]]


def test_a_few_images_do_not_show_a_target_however_many_labels_they_have():
    calibration = fitted(several_labels(0, 40, proportions=[0.3] * 30, apart=12))
    assert calibration.thresholds.is_accuracy_estimated
    assert by_code(calibration.findings)["targets_estimated"].more > 73 - 40


def test_knowing_only_the_labels_prevalences_is_no_better_than_chance():
    val = several_labels(0, 500, apart=0.01)
    assert "no_better_than_chance" in by_code(fitted(val).findings)
    assert fitted(several_labels(0, 500)).findings == []


@pytest.mark.parametrize("unknown", [0, 0.3])
def test_multi_label_scores_agree_with_scikit_learn(unknown):
    val, test = (several_labels(seed, 400, scale=2, unknown=unknown) for seed in (0, 1))
    test = replace(test, logits=test.logits.round())  # with ties
    evaluation, _ = evaluated(val, test)
    p = decide(fitted(val), test.task, test.logits).probabilities
    known = test.targets != UNKNOWN
    pairs = [(y[rows], q[rows]) for y, q, rows in zip(test.targets.T, p.T, known.T, strict=True)]
    expected = {
        "average_precision": [metrics.average_precision_score(y, q) for y, q in pairs],
        "auroc": [metrics.roc_auc_score(y, q) for y, q in pairs],
        "f1": [metrics.f1_score(y, q > 0.5) for y, q in pairs],
        "nll": [metrics.log_loss(y, q) for y, q in pairs],
    }
    for name, values in expected.items():
        assert [x.scores[name].value for x in evaluation.shipped.labels] == pytest.approx(values)

    found = evaluation.regimes["model"].test
    assert found.mean_average_precision == pytest.approx(np.mean(expected["average_precision"]))
    assert found.mean_average_precision == pytest.approx(main_score(test))
    assert found.auroc_after == pytest.approx(np.mean(expected["auroc"]))
    assert found.macro_f1 == pytest.approx(np.mean(expected["f1"]))
    assert found.per_class.f1 == pytest.approx(expected["f1"])
    balanced = [metrics.balanced_accuracy_score(y, q > 0.5) for y, q in pairs]
    assert found.balanced_accuracy == pytest.approx(np.mean(balanced))
    y, q = test.targets[known], p[known]
    assert found.nll_after == pytest.approx(metrics.log_loss(y, q))
    assert found.brier_after == pytest.approx(metrics.brier_score_loss(y, q))
    in_bins = [(low / 15 < q) & (q <= (low + 1) / 15) for low in range(15)]
    assert found.ece_after == pytest.approx(sum(abs((q - y)[b].sum()) for b in in_bins) / len(y))
    filled = np.where(known, test.targets, p > 0.5)
    assert evaluation.shipped.accuracy.value == metrics.accuracy_score(filled, p > 0.5)


def test_a_row_s_part_in_average_precision_is_the_slope_of_its_weight():
    split = several_labels(0, 60, apart=1.5)
    score, truth = split.logits[:, 1].round(), split.targets[:, 1]
    mean = scores.average_precision(Predictions.of_label(score, truth))
    nudged = [
        metrics.average_precision_score(truth, score, sample_weight=1 + 1e-6 * row)
        for row in np.eye(60)
    ]
    slopes = (np.array(nudged) - mean.value) / 1e-6
    assert mean.weights * (mean.values - mean.value) == pytest.approx(slopes, abs=1e-6)


def test_logits_of_unknown_cells_change_no_fit_and_no_score():
    def with_other_logits(split):
        return replace(split, logits=np.where(split.targets == UNKNOWN, 40.0, split.logits))

    val, test = (several_labels(seed, 400, scale=2, unknown=0.3) for seed in (0, 1))
    first, second = fitted(val), fitted(with_other_logits(val))
    assert (first.scales, first.offsets) == (second.scales, second.offsets)
    runs = evaluated(val, test)[0], evaluated(*map(with_other_logits, (val, test)))[0]
    # Whether an image is referred does hang on all its logits, since `predict` knows no labels.
    first, second = (
        run.regimes["model"].model_dump(exclude={"test": {"before", "after"}}) for run in runs
    )
    assert first == second
    first, second = ([label.scores for label in run.shipped.labels] for run in runs)
    assert first == second


def test_labels_that_are_never_present_or_never_known_are_left_out_of_the_means(tmp_path):
    val, test = several_labels(0, 400), several_labels(1, 400)
    test.targets[:, 3], test.targets[:, 4] = 0, UNKNOWN
    evaluation, _ = evaluated(val, test, rule="sensitivity")
    expected = metrics.average_precision_score(test.targets[:, :3], test.logits[:, :3])
    assert evaluation.regimes["model"].test.mean_average_precision == pytest.approx(expected)
    assert "auroc" not in evaluation.shipped.labels[3].scores
    assert evaluation.shipped.labels[4].scores == {}
    evaluation.save(tmp_path / "details.json")
    assert Evaluation.load(tmp_path / "details.json") == evaluation

    test.targets[:] = 0
    assert evaluated(val, test)[0].regimes["model"].test.mean_average_precision is None
    test.targets[:] = UNKNOWN
    for splits in ((val, test), (test, val)):
        with pytest.raises(CalituneError, match="is unknown"):
            evaluated(*splits)


def test_the_worst_errors_of_a_label_are_listed():
    val, test = several_labels(0, 400), several_labels(1, 400)
    test.logits[[7, 8], 1], test.targets[[7, 8], 1] = (-50, 50), (1, 0)
    shipped = evaluated(val, test)[0].shipped
    assert shipped.labels[1].misses.row[0] == 7 and shipped.labels[1].false_alarms.row[0] == 8
    assert (shipped.mistakes.row[0], shipped.mistakes.predicted[0]) == (8, 1)


def test_a_label_that_fails_at_another_site_is_named():
    val, test = several_labels(0, 1000), several_labels(1, 1000)
    assert evaluated(val, test)[1].keys() <= {"calibration_hurt", "errors_escape_referral"}
    test.logits[:, 2] = -20
    found = evaluated(val, test)[1]
    assert "target_missed" in found
    assert found["class_never_predicted"].rows == {"label2": test.targets[:, 2].sum()}
    assert "label2" in found["errors_escape_referral"].counts
    assert evaluated(val, test, rule="sensitivity")[1]["target_missed"].weakest_label == "label2"


def test_multi_label_models_are_compared_by_mean_average_precision():
    def noisy(split, rng, noise):
        return replace(split, logits=split.logits + noise * rng.normal(size=split.logits.shape))

    alike, apart = [], []
    for seed in range(60):
        split, rng = several_labels(seed, 200), np.random.default_rng([seed, 1])
        first, second, worse = (noisy(split, rng, noise) for noise in (1.5, 1.5, 5))
        alike.append(compare_models(first, second, 200).verdict)
        apart.append(compare_models(worse, first, 200))
    assert alike.count("cannot tell") >= 57
    assert [each.verdict for each in apart].count("worse") >= 54
    spread = 2 * 1.96 * np.std([each.difference for each in apart])
    assert np.median([np.ptp(each.interval) for each in apart]) < 1.5 * spread
    precisions = [metrics.average_precision_score(x.targets, x.logits) for x in (worse, first)]
    assert apart[-1].difference == pytest.approx(precisions[0] - precisions[1])


def test_a_multi_label_calibration_survives_its_file_and_keeps_to_its_task(tmp_path):
    val = several_labels(0, 200, proportions=(0.5, 0.3))
    fitted(val).save(tmp_path / "calibration.json")
    assert Calibration.load(tmp_path / "calibration.json") == fitted(val)
    with pytest.raises(CalituneError, match="damaged"):
        decide(fitted(val), SingleLabel(val.classes), val.logits)
    with pytest.raises(CalituneError, match="Leave it unset"):
        fitted(val, positive_class="label0")


@pytest.mark.parametrize("prevalence", [0.003, 0.05, 0.4])
def test_drawing_by_bin_gives_the_ece_figures_of_drawing_every_row(prevalence):
    split, settings = several_labels(0, 1500, [prevalence] * 2), CalibrationParams(resamples=2000)
    question = scores.Predictions.of_label(split.logits[:, 0], split.targets[:, 0])
    forecasts = np.exp(question.log_probabilities[:, 1]), question.labels == 1, question.correct
    exact, quick = (kind(*forecasts, None, settings) for kind in (Forecasts, LabelForecasts))
    ends, quick_ends = (np.array(each.ece_estimate().interval) for each in (exact, quick))
    assert (np.abs(quick_ends - ends) <= 0.04 * np.diff(ends)).all()
    assert quick.ece_floor().value == pytest.approx(exact.ece_floor().value, rel=0.1)
