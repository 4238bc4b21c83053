"""Fitting a calibration, its findings, its file, and the decisions that it gives."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from calitune import CalituneError
from calitune.decisions.decide import decide
from calitune.decisions.fitting import complete
from calitune.decisions.params import DecisionParams
from calitune.decisions.single import fit_probabilities
from calitune.decisions.stored import Calibration
from calitune.migrations import bundles as migrations
from calitune.reporting.findings import message_of
from tests.evaluation.simulated import (
    by_code,
    evaluated,
    fitted,
    outputs,
    softmax_model,
    two_classes,
)

FORMAT_1 = {
    "format": 1,
    "temperature": 2.0,
    "outcome": "minimum",
    "val_nll": 0.4,
    "targets": {
        "target_accuracy": 0.95,
        "coverage": 0.9,
        "target_sensitivity": 0.95,
        "positive_class": None,
    },
    "thresholds": {"referral": 0.8, "conformal": 0.25, "sensitivity": 0.05},
    "uncalibrated_thresholds": {"referral": 0.9, "conformal": 0.1, "sensitivity": 0.01},
    "frequencies": [0.9, 0.1],
    "positive": 1,
    "findings": [{"code": "small_validation", "regime": None, "message": "Few rows."}],
}


@pytest.fixture
def load(tmp_path):
    def load(values):
        (tmp_path / "calibration.json").write_text(json.dumps(values))
        return Calibration.load(tmp_path / "calibration.json", migrations.calibration)

    return load


def test_a_migrated_calibration_of_format_1_decides_as_it_did(load):
    split = outputs([[0, -4], [0, -1], [0, 4]], [0, 0, 1])
    decisions = decide(load(FORMAT_1), split.task, split.logits)
    assert decisions.probabilities == pytest.approx(softmax(split.logits / 2, axis=1))
    assert decisions.labels.tolist() == [0, 0, 1]
    assert decisions.unsure.tolist() == [False, True, False]
    assert decisions.sets.tolist() == [[True, False], [True, True], [False, True]]


@pytest.mark.parametrize("stored_format", [1, 2])
def test_the_bound_on_misses_is_not_applied_to_an_old_calibration(load, stored_format):
    calibration, new = load(FORMAT_1 | {"format": stored_format}), two_classes(0, 500, scale=2)
    unsure = softmax(new.logits / 2, axis=1).max(axis=1) < 0.8
    assert (decide(calibration, new.task, new.logits).unsure == unsure).all()
    assert calibration.safe_confidence == 0.8


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": 0},
        {"temperature": float("nan")},
        {"frequencies": [0.5, 0.3, 0.2]},
        {"frequencies": [1.0, 0.0]},
        {"positive": 2},
        {"positive": None},
        {"offsets": [0.1]},
        {"thresholds": {"referral": 1.5, "conformal": None, "sensitivity": None}},
        {"thresholds": {}},
        {"thresholds": FORMAT_1["thresholds"] | {"ruled_out": [0.5]}},
    ],
    ids=str,
)
def test_a_damaged_calibration_file_is_named(load, change):
    with pytest.raises(CalituneError, match=r"calibration\.json is damaged"):
        load(FORMAT_1 | change)


def test_a_calibration_for_other_classes_is_damaged(load):
    split = softmax_model(0, 5)
    with pytest.raises(CalituneError, match="damaged: it has 2 frequencies"):
        decide(load(FORMAT_1), split.task, split.logits)


def test_a_calibration_survives_its_file_and_keeps_the_released_keys(tmp_path, load):
    calibration = fitted(softmax_model(0, 50))
    calibration.save(tmp_path / "saved.json")
    saved = json.loads((tmp_path / "saved.json").read_text())
    assert load(saved) == calibration
    assert set(FORMAT_1) <= set(saved) and set(FORMAT_1["thresholds"]) <= set(saved["thresholds"])
    with pytest.raises(CalituneError, match="Upgrade"):
        load(saved | {"format": Calibration.FORMAT + 1})


def test_the_balanced_and_sensitivity_rules_find_more_of_a_rare_class():
    evaluation, _ = evaluated(*(two_classes(seed, 5000, positives=0.1) for seed in (0, 1)))
    rules = evaluation.regimes["model"].test.after.rules
    plain, balanced = rules["most_probable"], rules["balanced"]
    assert plain.sensitivity < 0.6 and plain.accuracy > balanced.accuracy
    assert balanced.balanced_accuracy == pytest.approx(0.841, abs=0.02)  # Φ(1), the best
    assert rules["target_sensitivity"].sensitivity == pytest.approx(0.95, abs=0.025)


def test_the_sensitivity_rule_without_a_positive_rules_nothing_out():
    val = two_classes(0, 400, positives=0.02, apart=4)
    calibration = fitted(val.take(np.flatnonzero(val.targets == 0)), rule="sensitivity")
    decisions = decide(calibration, val.task, val.logits)
    assert (decisions.labels == 1).all() and decisions.unsure.all()
    assert by_code(calibration.findings)["sensitivity_unsupported"].classes == {"class1": 0}


def test_the_sensitivity_rule_estimates_its_threshold_from_few_positives():
    val, new = (two_classes(seed, rows, 0.02, apart=4) for seed, rows in [(0, 400), (1, 10_000)])
    calibration = fitted(val, rule="sensitivity")
    decisions = decide(calibration, new.task, new.logits)
    assert decisions.labels[new.targets == 1].mean() > 0.9 and decisions.unsure.mean() < 0.3
    found = by_code(calibration.findings)["sensitivity_unsupported"]
    assert (found.classes, found.needed) == ({"class1": val.targets.sum()}, 19)


def test_settings_for_two_classes_are_checked():
    two = two_classes(0, 300, positives=0.1)
    assert (fitted(two).positive, fitted(two, positive_class="class0").positive) == (1, 0)
    with pytest.raises(CalituneError, match="accepts 'class0' or 'class1'"):
        fitted(two, positive_class="cat")
    for setting in ({"positive_class": "class1"}, {"rule": "sensitivity"}):
        with pytest.raises(CalituneError, match="for two classes"):
            fitted(softmax_model(0, 300), **setting)


def test_offsets_are_added_after_the_temperature():
    val, offsets = softmax_model(0, 500), [1.0, 0.0, -2.0, 0.5]
    calibration = complete(
        fit_probabilities(val, DecisionParams()).replace(temperature=2.0, offsets=offsets), val
    )
    expected = softmax(val.logits / 2 + offsets, axis=1)
    decisions = decide(calibration, val.task, val.logits)
    assert decisions.probabilities == pytest.approx(expected)
    assert (decisions.labels == expected.argmax(axis=1)).all()
    assert calibration.val_nll == pytest.approx(-np.log(expected[range(500), val.targets]).mean())


def test_a_tiny_validation_set_without_a_mistake_supports_no_target():
    found = by_code(fitted(outputs([[0, 3], [2, 0], [0, 5]], [1, 0, 1])).findings)
    assert found["temperature_unidentified"].answers == 3
    assert "4/5" in message_of(found["temperature_unidentified"])  # the wording works this out
    assert found["small_validation"].sample.rows == 3
    assert (found["coverage_unsupported"].needed, found["coverage_unsupported"].classes) == (9, [])
    assert found["sensitivity_unsupported"].needed == 19


def test_folds_are_suggested_only_where_they_can_help():
    val = softmax_model(0, 60)
    out_of_fold = replace(val, rows=val.rows.assign(fold=np.arange(60) % 5))
    cases = [
        (fitted(val, "probe"), "validation", True, True),
        (fitted(val), "validation", False, False),
        (fitted(out_of_fold, "probe"), "cross-validation", True, False),
    ]
    for calibration, source, in_pipeline, suggests_folds in cases:
        small = by_code(calibration.findings)["small_validation"]
        assert (small.sample.source, small.in_pipeline) == (source, in_pipeline)
        assert ("-S data.folds=3" in message_of(small)) == suggests_folds
        assert ("label more" in message_of(small)) == (source == "cross-validation")


def test_unrelated_opposed_and_constant_logits_are_no_better_than_chance():
    model = softmax_model(0, 500)
    logits, labels = model.logits, model.targets
    unrelated = [softmax_model(seed, 500).logits for seed in range(1, 20)]
    common = np.minimum(labels, 1)  # for a model that only knows which class is common
    cases = [(-logits, labels), (0 * logits, labels), (unrelated[0] + [0, 9, 0, 0], common)]
    for case in cases + [(other, labels) for other in unrelated]:
        calibration = fitted(outputs(*case))
        assert "no_better_than_chance" in by_code(calibration.findings)
        assert (decide(calibration, model.task, case[0]).labels == case[0].argmax(1)).all()


def test_a_class_absent_from_validation_is_named():
    test = softmax_model(0, 500)
    evaluation, found = evaluated(test.take(np.flatnonzero(test.targets != 2)), test)
    assert found["class_absent"].classes == ["class2"]
    assert evaluation.regimes["model"].val.per_class.recall[2] is None


def test_deciding_needs_no_heavy_library():
    heavy = "{'scipy', 'sklearn', 'torch'}"
    code = f"import sys, calitune.decisions.decide; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
