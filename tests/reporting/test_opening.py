"""The answer opens with the class that fares worst, and with what a constant answer scores."""

import re
import textwrap
from dataclasses import replace

import numpy as np
import pytest

from calitune.decisions.decide import decide
from calitune.deployment.unknown_classes import UnknownClass, counting_unknown
from calitune.reporting.answer import answer_of
from calitune.reporting.opening import against_a_constant
from calitune.reporting.tables import brief_rows
from calitune.reporting.terminal import answer_text, closing_text, details_text
from tests.evaluation.simulated import evaluated, fitted, outputs, softmax_model, two_classes

VAL = softmax_model(0, 600, classes=3)


def with_fates(*classes, unfamiliar=None):
    """An evaluation in which each class has so many images caught, referred and missed."""
    logits, labels = [], []
    for label, counts in enumerate(classes):
        own = np.eye(3)[label]
        logits += np.repeat([30 * own, 0.1 * own, 30 * np.roll(own, 1)], counts, axis=0).tolist()
        labels += [label] * sum(counts)
    return evaluated(VAL, outputs(logits, labels), unfamiliar)[0]


@pytest.mark.parametrize(
    ("classes", "name", "hundred"),
    [
        ([(300, 0, 20), (16, 5, 14), (50, 0, 0)], "'class1', which fares worst", (46, 14, 40)),
        ([(31, 500, 0), (0, 60, 0), (0, 49, 1)], "'class2', which fares worst", (0, 98, 2)),
        ([(150, 10, 0), (23, 0, 0), (99, 1, 0)], "'class1', the model", (100, 0, 0)),
        ([(90, 0, 10), (1, 0, 1), (50, 0, 0)], "'class0', which fares worst", (90, 0, 10)),
    ],
    ids=["most missed", "one escapes", "the rarest if none is missed", "not by one image of two"],
)
def test_the_class_that_fares_worst_comes_first(classes, name, hundred):
    evaluation = with_fates(*classes)
    worst = answer_of(evaluation, []).worst
    assert (worst.right, worst.referred, worst.wrong) == hundred and name in worst.sentence
    assert answer_text(evaluation, []).splitlines()[1] == worst.sentence


@pytest.mark.parametrize(
    ("second", "ending"),
    [((0, 0, 42), "58.0%, which is no more."), ((2, 0, 40), "60.0%, which is hardly more."),
     ((40, 0, 2), "98.0%.")],
)  # fmt: skip
def test_the_model_is_set_beside_the_commonest_class(second, ending):
    said = against_a_constant(with_fates((58, 0, 0), second))
    assert "'class0' gets 58.0% right" in said and said.endswith(ending)


def test_the_prominent_figures_are_those_of_the_rule_in_use():
    val, test = (two_classes(seed, 400, 0.1) for seed in (0, 1))
    evaluation, _ = evaluated(val, test, rule="balanced")
    right = decide(fitted(val, rule="balanced"), test.task, test.logits).labels == test.targets
    assert right.mean() < test.hits().mean() - 0.02
    assert brief_rows(evaluation)[0].cells == [(f"{right.mean():.1%}", "")]
    assert f"labels get {right.mean():.1%}" in against_a_constant(evaluation)


@pytest.mark.parametrize("rule", ["most_probable", "balanced", "sensitivity"])
def test_two_thresholds_part_the_images_that_pass_are_referred_and_are_flagged(rule):
    val, test = (two_classes(seed, 800, 0.15, apart=2.5) for seed in (0, 1))
    evaluation, _ = evaluated(val, test, rule=rule)
    low, high = evaluation.shipped.two_classes.band
    decisions = decide(fitted(val, rule=rule), test.task, test.logits)
    band = np.digitize(decisions.probabilities[:, 1], [low, high])
    assert (band == np.where(decisions.unsure, 1, 2 * decisions.labels)).all()
    assert set(band) == {0, 1, 2}
    assert f"under {low:.3g}, is decided as 'class1' from {high:.3g}" in details_text(
        evaluation, []
    )


def test_too_few_positives_for_a_sensitivity_are_the_one_cause_that_is_given():
    val, test = (two_classes(seed, 400, 0.1, apart=1.5) for seed in (0, 1))
    evaluation, found = evaluated(val, test, rule="sensitivity", target_sensitivity=0.98)
    step = answer_of(evaluation, list(found.values())).steps[0]
    assert f"{49 - val.targets.sum()} more of 'class1'" in step.action
    short = found["sensitivity_unsupported"]
    assert (short.classes, short.needed) == ({"class1": val.targets.sum()}, 49)
    assert not found.keys() & {"class_never_predicted", "referral_unsupported", "target_missed"}


def test_images_of_an_unknown_class_count_as_wrong_unless_they_are_referred():
    evaluation = with_fates((36, 0, 4), (40, 0, 0))
    shipped = counting_unknown(evaluation.shipped, {"new": UnknownClass(rows=20, referred=0.25)})
    answer = answer_of(evaluation.replace(shipped=shipped), [])
    assert (answer.hundred.right, answer.hundred.wrong, answer.hundred.referred) == (76, 19, 5)
    assert answer.targets[0].status == "missed"


def test_unfamiliar_images_lead_where_they_are_many():
    many, few = (
        with_fates((50, 0, 0), (50, 0, 0), unfamiliar=np.arange(100) < n) for n in (100, 5)
    )
    assert answer_text(many, []).splitlines()[1].startswith("100 of these 100 images are unlike")
    assert not answer_of(few, []).alarm


def test_a_limit_on_referrals_is_shown_with_its_cost_in_misses():
    val, test = (two_classes(seed, 1000, 0.05) for seed in (0, 1))
    free, limited = (evaluated(val, test, max_referred=each)[0] for each in (None, 0.1))
    before, after = free.shipped_val.missed, limited.shipped_val.missed
    answer = answer_of(limited, [])
    assert after > 2 * before and f"from {before:.1%} to {after:.1%}." in answer.remarks[-1]
    assert not any("Label more" in step.action for step in answer.steps)


def test_a_limit_that_overrules_nothing_hides_no_finding():
    val, test = (two_classes(seed, 600, 0.2, apart=4) for seed in (0, 1))
    evaluation, found = evaluated(val, replace(test, logits=-test.logits), max_referred=0.5)
    assert "accuracy" in found["target_missed"].missed and "errors_escape_referral" in found
    assert "max_referred" not in answer_text(evaluation, [])


@pytest.mark.parametrize(
    ("apart", "rows", "has_scores", "has_choices"),
    [(6, 600, True, False), (1.5, 300, False, True), (0.9, 300, False, True)],
)
def test_the_last_screen_has_the_scores_or_the_other_targets(
    apart, rows, has_scores, has_choices, monkeypatch
):
    monkeypatch.setenv("COLUMNS", "80")
    evaluation, found = evaluated(*(two_classes(seed, rows, 0.3, apart) for seed in (0, 1)))
    text = closing_text(evaluation, list(found.values()))
    assert sum(len(textwrap.wrap(line, 80)) or 1 for line in text.splitlines()) <= 24
    assert ("AUROC" in text) == has_scores
    assert re.findall(r"target_accuracy=(\S+)", text) == ["0.9", "0.8"] * has_choices
