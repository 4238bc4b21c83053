"""The answer claims what the held-out images show, and its commands work for whoever reads it."""

import re
import shlex
import textwrap
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import binomtest

from calitune.core.callers import Caller, FitCaller, SiteCaller, advising
from calitune.evaluation.intervals import check_target, proportion
from calitune.evaluation.run import evaluate_model
from calitune.pipeline.params import apply_overrides
from calitune.reporting.answer import answer_of, growth_to_settle
from calitune.reporting.findings import message_of, needing_action
from calitune.reporting.page import render
from calitune.reporting.terminal import closing_text, details_text
from tests.evaluation.simulated import QUICK, fitted, outputs, two_classes
from tests.reporting.conftest import HOSTILE, with_code

AWKWARD = """my "new" $(images) 'here'"""


def of(count, rows):
    return proportion(np.arange(rows) < count, None)


def with_counts(evaluation, right, decided, images):
    shipped = evaluation.shipped.replace(
        accuracy=of(right, images),
        referred=of(images - decided, images),
        decided_accuracy=of(right, decided),
        targets={"accuracy": check_target(0.95, 0.5, of(right, decided))},
    )
    return evaluation.replace(shipped=shipped)


def judged(val, test, **targets):
    return evaluate_model(fitted(val, **targets), val, test, QUICK)


@pytest.mark.parametrize(
    ("right", "decided", "status"),
    [(31, 32, "likely"), (72, 72, "likely"), (73, 73, "shown"), (30, 32, "doubtful"),
     (25, 32, "missed"), (0, 0, "no rows")],
)  # fmt: skip
def test_a_target_is_shown_only_by_its_whole_interval(alone, right, decided, status):
    [target] = answer_of(with_counts(alone.evaluation, right, decided, 80), []).targets
    assert target.status == status
    assert (target.images_needed is not None) == (status in ("likely", "doubtful"))


def test_31_of_32_is_nowhere_called_met(alone):
    evaluation = with_counts(alone.evaluation, 31, 32, 40)
    assert evaluation.shipped.targets["accuracy"].verdict == "met"
    page = re.sub(r'"data:[^"]*"', "", render(replace(alone, evaluation=evaluation)))
    closing = closing_text(evaluation, [])
    assert "decides 80, about 2 of those wrongly, and 20 go to a person" in closing
    assert "from 84.3% to 99.8%. About 610 more held-out images" in closing
    assert not re.search(r"\bmet\b", page + closing + details_text(evaluation, []), re.IGNORECASE)


@pytest.mark.parametrize("right", [9, 29])
def test_two_groups_call_for_more_groups_however_far_the_target_is(alone, right):
    measured = proportion(np.arange(30) < right, np.arange(30) % 2)
    targets = {"accuracy": check_target(0.95, 0.5, measured)}
    shipped = alone.evaluation.shipped.replace(targets=targets)
    [target] = answer_of(alone.evaluation.replace(shipped=shipped, grouped=True), []).targets
    assert target.evidence.endswith("from more groups.") and target.images_needed is None


@pytest.mark.parametrize(("right", "rows"), [(31, 32), (20, 20), (30, 32), (194, 200), (185, 200)])
def test_the_images_asked_for_settle_a_target_and_far_fewer_do_not(right, rows):
    def is_settled(growth):
        more = round(rows * growth)
        low, high = binomtest(round(more * right / rows), more).proportion_ci(method="wilson")
        return not low < 0.95 < high

    growth = growth_to_settle(of(right, rows), 0.95)
    assert is_settled(1.15 * growth) and not is_settled(0.8 * growth)


def test_a_figure_on_its_target_cannot_be_settled(alone):
    [target] = answer_of(with_counts(alone.evaluation, 95, 100, 100), []).targets
    assert target.images_needed is None and "too close" in target.evidence


def test_a_hundred_images_add_up_and_rounding_hides_nobody(alone):
    rng = np.random.default_rng(0)
    drawn = (sorted(rng.integers(1, 400, 3)) for _ in range(100))
    for right, decided, images in [(0, 0, 5), (0, 1, 999), (997, 998, 999), (5, 5, 5), *drawn]:
        hundred = answer_of(with_counts(alone.evaluation, right, decided, images), []).hundred
        squares = np.array([hundred.right, hundred.wrong, hundred.referred])
        exact = 100 * np.array([right, decided - right, images - decided]) / images
        assert squares.sum() == 100 and squares.min() >= 0 and abs(squares - exact).max() <= 1
        assert ("none goes" in hundred.sentence) == (decided == images)
        assert ("no mistake" in hundred.sentence) == (right == decided > 0)


@pytest.mark.parametrize("name", ["two", "alone", "several"])
def test_a_run_ends_with_one_screen(name, request, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("DVC_ROOT", "/projects/leaves")  # as under a queued experiment
    run = request.getfixturevalue(name)
    text = closing_text(run.evaluation, run.findings)
    assert sum(len(textwrap.wrap(line, 80)) or 1 for line in text.splitlines()) <= 24
    assert f"\nleaves: {len(run.evaluation.classes)} " in f"\n{text}"
    printed = details_text(run.evaluation, run.findings) + text
    assert printed.count("ECE of a perfect model") == printed.count("What other targets") == 1
    assert text.endswith("report.html: open it in a browser.")


@pytest.mark.parametrize(("rule", "leads"), [("most_probable", False), ("sensitivity", True)])
def test_a_missed_target_leads_only_if_its_rule_is_in_use(rule, leads):
    val, test = two_classes(0, 600, apart=4.5), two_classes(1, 600, apart=4.5)
    overlooked = (test.targets == 1) & (np.arange(600) % 5 == 0)
    test = replace(test, logits=np.where(overlooked[:, None], [0.1, 0], test.logits))
    targets = {"target_accuracy": 0.7, "coverage": 0.1, "positive_class": "class1"}
    evaluation, findings = judged(val, test, rule=rule, **targets)
    [missed] = [finding for finding in findings if finding.code == "target_missed"]
    assert (missed in needing_action(evaluation, findings)) == leads
    assert missed.is_rule_unused != leads


@pytest.mark.parametrize(("images", "action"), [(19, "Label more"), (20, "Recalibrate")])
def test_at_another_site_a_missed_target_calls_for_recalibration(alone, images, action):
    evaluation = with_counts(alone.evaluation, images // 2, images, images)
    with advising(SiteCaller(Path("model.onnx"), Path("site"))):
        for findings in ([with_code("target_missed")], []):
            [step] = answer_of(evaluation, findings).steps
            assert step.action.startswith(action)
            assert step.command == "calitune recalibrate BUNDLE site --out site-bundle"


def test_only_a_project_is_sent_to_the_labelling_command(alone):
    def actions():
        steps = answer_of(alone.evaluation, [with_code("small_validation")]).steps
        return " ".join(step.action for step in steps)

    assert "`calitune label`" in actions()
    with advising(SiteCaller(Path("model.onnx"), Path("site"))):
        assert "`calitune label`" not in actions()


def ignoring_a_class(images):
    labels = np.repeat([0, 1, 2], [40, 40, images])
    split = outputs(4 * np.eye(3)[labels % 2], labels)
    return {finding.code: finding for finding in judged(split, split)[1]}["class_never_predicted"]


@pytest.mark.parametrize(("also_in_validation", "is_named"), [(False, False), (True, True)])
def test_one_missed_image_does_not_show_that_its_class_is_ignored(also_in_validation, is_named):
    val, test = np.repeat([0, 1, 2], 40), np.repeat([0, 1, 2], [40, 40, 1])
    answers = val % 2 if also_in_validation else val
    splits = outputs(4 * np.eye(3)[answers], val), outputs(4 * np.eye(3)[test % 2], test)
    assert ("class_never_predicted" in {f.code for f in judged(*splits)[1]}) == is_named


def test_labelling_more_is_one_step_whatever_calls_for_it(alone):
    findings = [with_code(code) for code in ("class_never_predicted", "target_missed")]
    steps = answer_of(alone.evaluation, findings).steps
    assert sum(step.action.startswith("Label more") for step in steps) == 1


def test_the_balanced_rule_is_advised_only_for_a_rare_class_and_in_the_caller_s_terms():
    common, rare = ignoring_a_class(40), ignoring_a_class(5)
    assert (rare.advice, common.advice) == ({"decision.rule": "balanced"}, {})
    assert "balanced" not in message_of(common)
    assert "Try: dvc exp run -S decision.rule=balanced" in message_of(rare)
    with advising(FitCaller("images", Path("out"), {})):
        assert 'params={"decision.rule": "balanced"}' in message_of(rare)
    with advising(SiteCaller(Path(), Path("site"))):
        message = message_of(rare)
    assert "calitune recalibrate . site" in message and "training" not in message


def test_users_text_in_a_command_stays_text():
    changes = {"data.table": AWKWARD, "data.label_column": [HOSTILE, "null"], "data.folds": 5}
    words = shlex.split(Caller().run_again(changes))
    assert apply_overrides({}, words[4::2])["data"] == {
        key.removeprefix("data."): value for key, value in changes.items()
    }

    command = FitCaller(AWKWARD, Path("out"), {"seed": 1}, Path(AWKWARD)).run_again(changes)
    calitune = SimpleNamespace(fit=lambda *given, **named: (given, named))
    named = {"params": {"seed": 1, **changes}, "corrections": AWKWARD}
    assert eval(command, {"calitune": calitune}) == ((AWKWARD, "out"), named)

    command = SiteCaller(Path("m.onnx"), Path(AWKWARD), "a b.csv", ["data.x=a b"]).run_again()
    assert shlex.split(command)[2:] == ["m.onnx", AWKWARD, "--table", "a b.csv", "-S", "data.x=a b"]
