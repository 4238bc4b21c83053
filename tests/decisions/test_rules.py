"""A rule that is only registered reaches the fit, the evaluation, the report and the graph."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from calitune import CalituneError
from calitune.decisions import rules
from calitune.decisions.decide import decide
from calitune.deployment.export import Decider
from calitune.pipeline.params import parse_params
from calitune.reporting.terminal import model_text
from calitune.reporting.words import how_good
from tests.evaluation.simulated import evaluated, fitted, several_labels, two_classes


class Eager(rules.Rule):
    name = title = "eager"
    sentence = "A miss costs three false alarms."
    multi_label_sentence = "Each label is given from a quarter."

    def label_weights(self, calibration):
        return [1.0, 3.0]

    def label_thresholds(self, prevalences, for_sensitivity):
        return np.full(len(prevalences), 0.25)


@pytest.fixture
def eager():
    rules.register(Eager)
    yield
    del rules.RULES["eager"]


def graph_outputs(calibration, split):
    """The details of the graph's second half, which is given logits as its features."""
    bundle = SimpleNamespace(
        calibration=calibration,
        task_name=split.task.name,
        is_unfamiliar=lambda _: torch.tensor(False),
    )
    decider = Decider(lambda logits: (logits, ()), bundle)
    return [part.numpy() for part in decider(torch.tensor(split.logits, dtype=torch.float32))[1:6]]


def in_graph(calibration, split):
    return graph_outputs(calibration, split)[0]


def test_a_new_rule_decides_a_single_label_task(eager):
    val, test = two_classes(0, 300, positives=0.3), two_classes(1, 300, positives=0.3)
    calibration = fitted(val, rule="eager")
    decisions = decide(calibration, test.task, test.logits)
    expected = decisions.probabilities[:, 1] > 0.25
    assert (expected != test.logits.argmax(1)).any()
    assert (decisions.labels == expected).all() and (in_graph(calibration, test) == expected).all()

    evaluation, _ = evaluated(val, test, rule="eager")
    assert evaluation.shipped.accuracy.value == (expected == test.targets).mean()
    assert evaluation.shipped.two_classes.threshold == 0.25
    assert Eager.sentence in how_good(evaluation)
    assert "Rule: eager (in use)" in model_text(evaluation, [])


def test_a_new_rule_decides_a_multi_label_task(eager):
    val, test = several_labels(0, 300, (0.5, 0.1)), several_labels(1, 300, (0.5, 0.1))
    calibration = fitted(val, rule="eager")
    decisions = decide(calibration, test.task, test.logits)
    expected = decisions.probabilities >= 0.25
    assert (decisions.labels == expected).all() and (in_graph(calibration, test) == expected).all()
    assert Eager.multi_label_sentence in how_good(evaluated(val, test, rule="eager")[0])


@pytest.mark.parametrize("rule", rules.RULES)
def test_weights_and_threshold_give_a_rules_own_labels(rule):
    calibration, test = fitted(two_classes(0, 300, positives=0.2), rule=rule), two_classes(1, 300)
    decisions = decide(calibration, test.task, test.logits)
    threshold = calibration.rule.positive_threshold(calibration.fitted, 1)
    assert (decisions.labels == (decisions.probabilities[:, 1] >= threshold)).all()
    assert (decisions.labels == in_graph(calibration, test)).all()


def test_unknown_and_repeated_rule_names_are_refused():
    with pytest.raises(CalituneError, match="'eager'; it accepts one of most_probable, balanced"):
        parse_params({"decision": {"rule": "eager"}})
    with pytest.raises(ValueError, match="already a rule named 'balanced'"):
        rules.register(type("Unnamed", (rules.Balanced,), {}))
    assert parse_params({"decision": {"rule": "Balanced"}}).decision.rule == "balanced"
