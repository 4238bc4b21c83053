import json

import numpy as np
import pytest

from calitune import CalituneError
from calitune.calibration import decisions
from calitune.calibration.assessment import assess, held_out_findings
from calitune.calibration.fitted import Calibration
from calitune.calibration.scores import Predictions
from calitune.core.files import to_json
from calitune.params.calibration import CalibrationParams
from calitune.params.decision import DecisionParams

QUICK = CalibrationParams(resamples=200)


@pytest.fixture
def fit(as_split):
    def run(logits, labels, groups=None, **targets):
        return Calibration.fit(as_split(logits, labels, groups), DecisionParams(**targets))

    return run


def messages(calibration):
    return {finding.code: finding.message for finding in calibration.findings}


def rare_positives(seed, rows):
    """Calibrated logits for two classes, the first of which is a tenth of the rows."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(rows) > 0.1).astype(int)
    odds = 2 * (rng.normal(size=rows) + 2 * labels - 1) + np.log(9)
    return np.stack([np.zeros(rows), odds], axis=1), labels


def test_thresholds_keep_their_promises_on_new_rows(simulate, fit):
    new_logits, new_labels = simulate(10**6, 20_000)
    coverage, accuracy = [], []
    for seed in range(100):
        logits, labels = simulate(seed, 1000)
        calibration = fit(2 * logits, labels)
        new = Predictions.of(2 * new_logits, new_labels, calibration.temperature)
        coverage.append(decisions.measure_sets(new, calibration.thresholds.conformal)["coverage"])
        kept = ~calibration.refer(calibration.probabilities(2 * new_logits))
        accuracy.append(new.correct[kept].mean())
        assert kept.mean() > 0.4
    assert np.mean(coverage) == pytest.approx(0.9, abs=0.01)
    assert np.mean(np.array(accuracy) >= 0.95) >= 0.92


def test_the_conformal_rank():
    assert decisions.conformal_threshold(np.arange(1, 20) / 20, 0.9) == 0.1
    assert decisions.conformal_threshold(np.arange(1, 10) / 20, 0.9) == 0.05
    assert decisions.conformal_threshold(np.arange(1, 9) / 20, 0.9) is None


@pytest.mark.parametrize(("rows", "group_size", "supported"), [(73, 1, 1), (72, 1, 0), (200, 4, 0)])
def test_referral_needs_enough_independent_rows(simulate, fit, rows, group_size, supported):
    logits, _ = simulate(0, rows)
    calibration = fit(logits, logits.argmax(axis=1), np.arange(rows) // group_size)
    referred = calibration.refer(calibration.probabilities(logits))
    assert referred.tolist() == [not supported] * rows
    if not supported:
        assert "too small" in messages(calibration)["referral_unsupported"]
        assert "takes 73" in messages(calibration)["referral_unsupported"]


def test_rules_for_a_rare_class(fit, as_split):
    val, test = rare_positives(0, 5000), rare_positives(1, 5000)
    calibration = fit(*val)
    rules = assess(calibration, as_split(*val), as_split(*test), QUICK)["test"]["after"]["rules"]
    plain, balanced = rules["most_probable"], rules["balanced"]
    assert calibration.positive == 0
    assert plain["sensitivity"] < 0.6 and plain["accuracy"] > balanced["accuracy"]
    assert balanced["balanced_accuracy"] == pytest.approx(0.841, abs=0.02)  # Φ(1), the best
    assert rules["target_sensitivity"]["sensitivity"] == pytest.approx(0.95, abs=0.025)


def test_the_positive_class_is_checked(fit, simulate):
    assert fit(*rare_positives(0, 300), positive_class="class1").positive == 1
    with pytest.raises(CalituneError, match="accepts 'class0' or 'class1'"):
        fit(*rare_positives(0, 300), positive_class="cat")
    with pytest.raises(CalituneError, match="for two classes"):
        fit(*simulate(0, 300), positive_class="class1")


def test_a_healthy_model_has_no_findings(simulate, fit):
    assert fit(*simulate(0, 500)).findings == []


def test_a_tiny_perfect_validation_set(fit):
    found = messages(fit([[0, 3], [2, 0], [0, 5]], [1, 0, 1]))
    assert "4/5" in found["temperature_unidentified"]
    assert "only 3 rows" in found["small_validation"]
    assert "takes 9 rows" in found["coverage_unsupported"]
    assert "takes 19" in found["sensitivity_unsupported"]


def test_unrelated_opposed_and_constant_logits_are_no_better_than_chance(simulate, fit):
    logits, labels = simulate(0, 500)
    common = np.minimum(labels, 1)  # a model that only knows which class is common
    cases = [(-logits, labels), (0 * logits, labels), (simulate(1, 500)[0] + [0, 9, 0, 0], common)]
    for case in cases + [(simulate(seed, 500)[0], labels) for seed in range(1, 20)]:
        calibration = fit(*case)
        assert "no_better_than_chance" in messages(calibration)
        assert 0 < calibration.temperature < np.inf
        assert (calibration.probabilities(case[0]).argmax(1) == case[0].argmax(1)).all()


def test_a_class_absent_from_validation_is_named(simulate, fit, as_split):
    logits, labels = simulate(0, 500)
    val = logits[labels != 2], labels[labels != 2]
    calibration = fit(*val)
    assert "'class2'" in messages(calibration)["class_absent"]
    assessment = assess(calibration, as_split(*val), as_split(logits, labels), QUICK)
    assert json.loads(to_json(assessment))["val"]["per_class"]["recall"][2] is None


@pytest.mark.parametrize(("scale", "noise"), [(3, "beyond noise"), (1.05, "within noise")])
def test_calibration_that_hurts_is_reported_and_kept(simulate, fit, as_split, scale, noise):
    logits, labels = simulate(0, 500)
    logits /= fit(logits, labels).temperature  # held-out rows that need no temperature
    val, test = as_split(scale * logits, labels), as_split(logits, labels)
    assessment = assess(fit(val.logits, labels), val, test, QUICK)
    (finding,) = held_out_findings(assessment, test, "probe")
    assert finding.code == "calibration_hurt" and noise in finding.message
    assert assessment["temperature"] == pytest.approx(scale)


def test_a_calibration_survives_its_file(simulate, fit):
    calibration = fit(*simulate(0, 50))
    saved = json.loads(to_json(calibration.to_dict(), exact=True))
    assert Calibration.from_dict(saved) == calibration
    with pytest.raises(CalituneError, match="Upgrade"):
        Calibration.from_dict(saved | {"format": 2})
    with pytest.raises(CalituneError, match="damaged"):
        Calibration.from_dict({"format": 1})
