"""Advice is followed here: it mends what it was given for, and is then not given again."""

import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from calitune.checks.facts import FeatureDrift
from calitune.core.callers import SiteCaller, advising
from calitune.deployment.refit import refit
from calitune.evaluation.facts import BelowProbe, UnknownClasses
from calitune.evaluation.run import evaluate_model
from calitune.evaluation.stored import Training
from calitune.pipeline.params import apply_overrides
from calitune.reporting.answer import answer_of
from calitune.reporting.findings import needing_action
from calitune.reporting.metric_files import model_json
from calitune.reporting.tables import choice_rows
from calitune.reporting.terminal import model_text
from tests.evaluation.simulated import QUICK, fitted, outputs, softmax_model, two_classes
from tests.reporting.conftest import with_code

AT_A_SITE = SiteCaller(Path(), Path("site"))


def settings_in(command):
    words = shlex.split(command)
    return apply_overrides({}, [words[n + 1] for n, word in enumerate(words) if word == "-S"])


def run(val, test, **decision):
    """The evaluation, and its steps by their findings' codes."""
    return judged(fitted(val, "probe", **decision), val, test)


def judged(calibration, val, test, earlier=()):
    evaluation, findings = evaluate_model(calibration, val, test, QUICK, earlier)
    steps = answer_of(evaluation, findings).steps
    return evaluation, {step.finding and step.finding.code: step for step in steps}


@pytest.mark.parametrize("limit", [None, 0.2])
def test_each_other_target_does_what_its_row_says(limit):
    val = softmax_model(0, 500, classes=6, spread=3.5)
    evaluation, _ = run(val, val, max_referred=limit)
    assert sum(choice.is_in_use for choice in evaluation.choices) == 1
    assert any(0.2 < choice.decided < 0.8 for choice in evaluation.choices)
    for choice, row in zip(evaluation.choices, choice_rows(evaluation), strict=True):
        decision = {"max_referred": limit} | settings_in(row.cells[-1][0]).get("decision", {})
        figures = evaluate_model(fitted(val, **decision), val, None, QUICK)[0].shipped_val
        assert 1 - figures.referred.value == pytest.approx(choice.decided)
        assert figures.missed == choice.missed


def test_a_lower_target_that_lets_defects_pass_is_warned_of_and_mended():
    val, test = (two_classes(seed, 700, 0.15, apart=1.5) for seed in (0, 1))
    evaluation, steps = run(val, test, target_accuracy=0.76)
    assert answer_of(evaluation, []).worst.wrong > 15
    advised = settings_in(steps["errors_escape_referral"].command)["decision"]
    mended, steps = run(val, test, target_accuracy=0.76, **advised)
    assert mended.shipped.missed < 0.1 and "errors_escape_referral" not in steps


def test_the_balanced_rule_mends_a_class_that_is_never_predicted():
    val, test = (two_classes(seed, 1000, 0.03, apart=0.8) for seed in (0, 1))
    advised = settings_in(run(val, test)[1]["class_never_predicted"].command)["decision"]
    mended, steps = run(val, test, **advised)
    assert mended.shipped.per_class.recall[1] > 0.4 and "class_never_predicted" not in steps


def test_the_images_of_a_class_that_are_asked_for_are_enough():
    every, test = (two_classes(seed, 1000, 0.1, apart=4) for seed in (0, 1))
    common, rare = (np.flatnonzero(every.targets == label) for label in (0, 1))
    step = run(every.take(np.r_[common, rare[:6]]), test)[1]["targets_estimated"]
    assert "13 more of 'class1'" in step.action and "data/unlabelled" in step.action
    assert "targets_estimated" not in run(every.take(np.r_[common, rare[:19]]), test)[1]


def test_an_estimate_that_held_out_images_bear_out_calls_for_nothing():
    val = two_classes(0, 60, apart=5)
    for rows, is_open in [(40, True), (600, False)]:
        evaluation, found = evaluate_model(fitted(val), val, two_classes(1, rows, apart=5), QUICK)
        assert "targets_estimated" in {each.code for each in found}
        assert (
            "targets_estimated" in {f.code for f in needing_action(evaluation, found)}
        ) == is_open


def test_cross_validation_is_advised_until_it_is_in_use():
    val, test = two_classes(0, 60, apart=4), two_classes(1, 300, apart=4)
    assert settings_in(run(val, test)[1]["small_validation"].command) == {"data": {"folds": 3}}
    _, steps = run(replace(val, rows=val.rows.assign(fold=np.arange(60) % 3)), test)
    assert not any("folds" in step.command for step in steps.values())


@pytest.mark.parametrize(
    ("finding", "rate"),
    [
        (BelowProbe(split="test", task_name="single", scores=(0.9, 0.37)), 0.002),
        (
            FeatureDrift(
                stage="stem", measure="similarity", value=0.1, advice={"finetune.base_lr": 1e-4}
            ),
            1e-4,
        ),
    ],
    ids=["only held-out images show it", "diagnosed"],
)
def test_a_failed_fine_tune_gets_a_setting_although_the_probe_ships(two, finding, rate):
    evaluation = two.evaluation.replace(training=Training(used={"finetune.base_lr": 0.006}))
    assert evaluation.bundled == "probe"
    step = answer_of(evaluation, [finding.replace(regime="finetune")]).steps[0]
    assert settings_in(step.command) == {"finetune": {"base_lr": rate}}


def test_the_worst_of_many_classes_a_little_over_its_bound_does_not_hold_a_model_back():
    labels = np.repeat([0, 1, 2, 3], 100)
    given = np.where(np.arange(400) < 7, 1, labels)
    evaluation, steps = run(softmax_model(0, 1000), outputs(9 * np.eye(4)[given], labels))
    assert [target.status for target in answer_of(evaluation, []).targets] == ["shown", "doubtful"]
    assert next(iter(steps.values())).action.startswith("Use the model")


def shifted(seed, rows):
    """A site at which the rare class is fainter."""
    site = two_classes(seed, rows, 0.2, apart=4)
    return replace(site, logits=site.logits - [0, 7])


def test_recalibrating_mends_a_site_and_is_not_advised_twice():
    old = fitted(two_classes(0, 60, 0.2, apart=4))
    with advising(AT_A_SITE):
        [step] = judged(old, None, shifted(1, 400))[1].values()
        assert step.command == "calitune recalibrate . site --out site-bundle"
        new = refit(old, shifted(1, 400), old.decision)
        [step] = judged(new, None, shifted(2, 400))[1].values()
        assert step.command.startswith("calitune predict")

        evaluation, findings = evaluate_model(old, None, shifted(1, 400), QUICK)
        [step] = answer_of(evaluation.replace(is_recalibrated=True), findings).steps
        assert step.command.startswith("calitune init")


def test_a_site_is_never_told_to_write_where_a_bundle_lies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("site-bundle", "site-bundle-2"):
        assert AT_A_SITE.refit().endswith(f"--out {name}")
        Path(name).mkdir()


def test_recalibrating_is_not_advised_on_images_that_it_would_refuse():
    old, site = fitted(two_classes(0, 300, 0.2, apart=4)), shifted(1, 400)
    one_class = site.take(np.flatnonzero(site.targets == 1))
    few_groups = outputs(site.logits, site.targets, np.arange(400) % 12)
    unknown = UnknownClasses(counts={"new": (25, 30)}, misspelt={})
    with advising(AT_A_SITE):
        for rows in (one_class, few_groups):
            [step] = judged(old, None, rows)[1].values()
            assert step.action.startswith("Label more")
        [step] = judged(old, None, site, [unknown])[1].values()
    assert step.finding == unknown and step.command.startswith("calitune init")


def test_where_every_image_is_unfamiliar_more_labels_are_not_the_advice():
    val, test = (two_classes(seed, 300, apart=4) for seed in (0, 1))
    drift = [with_code("unfamiliar_images")]
    with advising(AT_A_SITE):
        judgement = evaluate_model(fitted(val), None, test, QUICK, drift, np.ones(300, bool))
        [step] = answer_of(*judgement).steps
    assert step.action.startswith("Recalibrate")


def test_a_lower_target_that_gains_nothing_is_not_offered():
    val = two_classes(0, 400, apart=6)
    assert [choice.target for choice in run(val, val)[0].choices] == [0.99, 0.95]


def test_calibrate_gives_its_own_options_in_place_of_dvc_s():
    val, test = (two_classes(seed, 1000, 0.03, apart=0.8) for seed in (0, 1))
    judgement = evaluate_model(fitted(val, max_referred=0.5), val, test, QUICK)
    printed, as_json = model_text(*judgement), model_json(*judgement)
    assert "--target-accuracy 0.99 --max-referred 1" in printed and "--rule balanced" in as_json
    assert "dvc" not in printed + as_json
