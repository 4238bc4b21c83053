"""The policy's promises, checked on new rows in seeded simulations. `-s` shows the figures."""

import os
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logit, ndtri

from calitune import CalituneError
from calitune.decisions.decide import decide
from calitune.decisions.fitting import CALIBRATORS, scale_temperature
from calitune.decisions.params import DecisionParams
from calitune.decisions.rules import RULES
from calitune.pipeline.params import parse_params
from tests.decisions.test_rules import graph_outputs
from tests.evaluation.simulated import (
    by_code,
    fitted,
    outputs,
    several_labels,
    softmax_model,
    two_classes,
)

RUNS = int(os.environ.get("SIMULATIONS", 100))


@dataclass(frozen=True)
class World:
    """Two unit normals, `apart`. A group's rows share their class and half of their noise."""

    rare: float
    apart: float
    group_size: int = 1
    bias: float = 0.0  # added to the log odds, which no temperature undoes
    flipped: float = 0.0  # the proportion of wrong labels, at any confidence

    def logits(self, classes, noise):
        log_odds = self.apart * (self.apart * (classes - 0.5) + noise) + logit(self.rare)
        return 1.7 * np.c_[np.zeros(len(classes)), log_odds + self.bias]

    def validation(self, seed, rows):
        rng, groups = np.random.default_rng(seed), np.arange(rows) // self.group_size
        classes = (groups < max(round(self.rare * rows / self.group_size), 1)).astype(int)
        noise = (rng.normal(size=rows) + rng.normal(size=rows)[groups]) / np.sqrt(2)
        labels = classes ^ (rng.random(rows) < self.flipped)
        return outputs(self.logits(classes, noise), labels, groups if self.group_size > 1 else None)

    def simulate(self, rows, **targets):
        """By run: the proportion decided, its accuracy, the rare class's misses, and "shown"."""
        # An even grid of each class's quantiles stands for all new images, without sampling noise.
        classes = np.repeat([0, 1], 1000)
        logits = self.logits(classes, np.tile(ndtri((np.arange(1000) + 0.5) / 1000), 2))
        weights, runs = np.where(classes, self.rare, 1 - self.rare) / 1000, []
        for seed in range(RUNS):
            policy = policy_for(val := self.validation(seed, rows), **targets)
            new = decide(policy, val.task, logits)
            kept, wrong = ~new.unsure, new.labels != classes
            right = np.where(wrong, self.flipped, 1 - self.flipped)
            decided, shown = weights @ kept, not policy.thresholds.is_accuracy_estimated
            accuracy = weights @ (kept * right) / decided if decided else 1
            runs.append((decided, accuracy, (kept & wrong)[classes == 1].mean(), shown))
        decided, accuracy, missed, shown = np.array(runs).T
        print(
            f"\n{self}, {rows} rows: {decided.mean():.0%} decided, {accuracy.mean():.1%} right, "
            f"{missed.mean():.1%} missed; shown in {shown.mean():.0%}, below 95% in "
            f"{np.mean(accuracy < 0.95):.1%}, and both in {np.mean(shown * (accuracy < 0.95)):.1%}"
        )
        return decided, accuracy, missed, shown == 1


def policy_for(val, **targets):
    """As `fitted`, without the findings and the thresholds for comparison."""
    draft = scale_temperature(val, DecisionParams(**targets))
    return draft.replace(thresholds=CALIBRATORS[val.task.name].choose_thresholds(draft, val))


def fates(calibration, new):
    """The proportion decided, and (K,) the proportion of each class that is missed."""
    decisions, truth = decide(calibration, new.task, new.logits), new.task.one_hot(new.targets) == 1
    missed = truth & (new.task.one_hot(decisions.labels) != 1) & ~decisions.unsure[:, None]
    return 1 - decisions.unsure.mean(), missed.sum(axis=0) / truth.sum(axis=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "rows"),
    [
        (World(0.02, 2.5), 1000),
        (World(0.02, 1.2), 1000),
        (World(0.02, 2.0, bias=-2), 1000),
        (World(0.02, 2.5, group_size=5), 1000),
        (World(0.2, 2.0, group_size=5), 100),
        (World(0.2, 2.0, group_size=5), 500),
        (World(0.1, 2.0, group_size=10), 400),
        (World(0.1, 3.0), 200),
        (World(0.4, 3.0), 50),
        (World(0.5, 1.5), 400),
    ],
    ids=str,
)
def test_a_class_of_19_images_keeps_its_bound_on_average_and_shown_is_seldom_wrong(world, rows):
    assert world.validation(0, rows).targets.sum() >= 19
    decided, accuracy, missed, shown = world.simulate(rows)
    assert missed.mean() <= 0.06 and np.mean(shown & (accuracy < 0.95)) <= 0.05
    assert decided.mean() > 0.1 and accuracy.mean() >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "rows"),
    [
        (World(0.5, 6.0, flipped=0.051), 200),
        (World(0.5, 6.0, flipped=0.051), 1000),
        (World(0.5, 3.2, group_size=5), 1000),
    ],
    ids=str,
)
def test_a_model_just_short_of_the_target_is_seldom_shown_to_reach_it(world, rows):
    _, accuracy, _, shown = world.simulate(rows)
    assert np.mean(shown & (accuracy < 0.95)) <= 0.05


@pytest.mark.slow
def test_a_model_with_a_fifth_of_the_allowed_mistakes_is_shown():
    decided, _, _, shown = World(0.5, 2 * ndtri(0.99)).simulate(1000)
    assert shown.mean() > 0.9 and decided.mean() > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("rare", [0.02, 0.5])
@pytest.mark.parametrize("rows", [50, 1000])
def test_a_model_that_knows_nothing_decides_next_to_nothing(rare, rows):
    decided, *_ = World(rare, 0.001).simulate(rows)
    assert decided.mean() < 0.07


@pytest.mark.slow
@pytest.mark.parametrize(("rare", "group_size", "rows"), [(0.1, 1, 50), (0.125, 8, 192)])
def test_a_good_model_decides_most_images_from_few_images_or_groups(rare, group_size, rows):
    decided, accuracy, missed, shown = World(rare, 4.0, group_size).simulate(rows)
    assert decided.mean() > 0.7 and accuracy.mean() > 0.95 and missed.mean() < 0.1
    assert not shown.any()


@pytest.mark.slow
@pytest.mark.parametrize("model", [softmax_model, several_labels])
def test_every_class_and_every_label_keeps_the_bound_on_average(model):
    new = model(10**6, 20_000)
    runs = [fates(policy_for(model(seed, 600)), new) for seed in range(RUNS // 2)]
    decided, missed = (np.mean(each, axis=0) for each in zip(*runs, strict=True))
    assert decided > 0.3 and missed.max() <= 0.06


RARE, NEW = two_classes(0, 3000, 0.04), two_classes(1, 30_000, 0.04)


def test_without_the_bound_most_of_a_rare_class_passes_although_accuracy_is_met():
    unbounded = policy_for(RARE, max_missed=None)
    assert unbounded.thresholds.ruled_out is None and fates(unbounded, NEW)[1][1] > 0.4
    assert not unbounded.thresholds.is_accuracy_estimated
    decided, missed = fates(policy_for(RARE), NEW)
    assert decided > 0.4 and missed[1] < 0.09


@pytest.mark.parametrize("bound", [0.02, 0.05, 0.2])
def test_a_class_s_bound_is_spent_on_wrong_decisions(bound):
    missed = fates(policy_for(RARE, max_missed={"class1": bound}), RARE)[1][1]
    assert missed == pytest.approx(bound, abs=1 / RARE.targets.sum())


def test_auto_follows_the_target_for_each_class_that_a_mapping_omits():
    def bounds(**values):
        return parse_params({"decision": values}).decision.miss_bounds("abc").tolist()

    assert bounds() == [0.05] * 3 and bounds(target_accuracy=0.8) == [0.2] * 3
    assert bounds(max_missed=0.01, target_accuracy=0.8) == [0.01] * 3
    np.testing.assert_equal(bounds(max_missed={"a": 0.02, "c": None}), [0.02, 0.05, np.nan])
    assert np.isnan(bounds(max_missed=None)).all()


def test_a_class_that_is_a_number_can_be_named():
    decision = parse_params({"decision": {"max_missed": {1: 0.02}}}).decision
    assert decision.miss_bounds(["0", "1"]).tolist() == [0.05, 0.02]


@pytest.mark.parametrize(
    "values",
    [{"max_missed": 5}, {"max_missed": 0}, {"max_missed": {"a": "5%"}}, {"max_referred": 20}],
    ids=str,
)
def test_a_bound_out_of_range_is_refused(values):
    with pytest.raises(CalituneError, match=f"decision.{next(iter(values))}"):
        parse_params({"decision": values})


def test_a_bound_for_an_unknown_class_is_refused():
    with pytest.raises(CalituneError, match=r"names 'defect'\. The classes are 'class0', 'class1'"):
        fitted(RARE, max_missed={"defect": 0.02})


def test_too_few_images_are_named_with_the_number_that_would_do():
    def estimate(count):
        common, rare = (np.flatnonzero(RARE.targets == label) for label in (0, 1))
        val = RARE.take(np.r_[common[:1000], rare[:count]])
        return by_code(fitted(val).findings).get("targets_estimated")

    assert (estimate(5).more, estimate(5).more_by_class) == (0, {"class1": 14})
    assert estimate(18).more_by_class == {"class1": 1} and estimate(19) is None


@pytest.mark.parametrize("model", [two_classes, softmax_model, several_labels])
@pytest.mark.parametrize("limit", [0, 0.1, 0.25])
def test_a_limit_on_referrals_overrules_the_targets_and_is_used_up(model, limit):
    val, new = model(0, 2000), model(1, 10_000)
    targets = {"target_accuracy": 0.995, "unfamiliar_share": 0}
    free, limited = (policy_for(val, max_referred=each, **targets) for each in (None, limit))
    (before, fewer), (after, more) = fates(free, new), fates(limited, new)
    assert limited.thresholds.is_loosened and before < after and fewer.max() < more.max()
    assert 1 - after == pytest.approx(limit, abs=0.025) and 1 - fates(limited, val)[0] <= limit


@pytest.mark.parametrize("limit", [0.9, 1])
def test_a_limit_that_the_targets_keep_changes_nothing(limit):
    limited = policy_for(RARE, max_referred=limit, unfamiliar_share=0)
    assert limited.thresholds == policy_for(RARE).thresholds


def test_unfamiliar_images_take_their_part_of_the_limit_even_for_a_useless_model():
    val = two_classes(0, 2000, apart=0.3)
    assert policy_for(val).thresholds.referral is None
    decided, _ = fates(policy_for(val, max_referred=0.3, unfamiliar_share=0.1), val)
    assert decided == pytest.approx(0.8, abs=0.002)


@settings(max_examples=30)
@given(
    st.sampled_from([two_classes, softmax_model, several_labels]),
    st.sampled_from([8, 40, 300]),
    st.sampled_from(list(RULES)),
    st.sampled_from([None, 0.01, "auto"]),
    st.sampled_from([None, 0.2]),
)
def test_the_graph_decides_alike_and_one_threshold_never_refers_less(
    model, rows, rule, max_missed, max_referred
):
    rule = "balanced" if model is softmax_model and rule == "sensitivity" else rule
    policy = policy_for(model(0, rows), rule=rule, max_missed=max_missed, max_referred=max_referred)
    new = model(1, 300)
    new = replace(new, logits=new.logits.astype(np.float32))
    expected = decide(policy, new.task, new.logits)
    labels, confidence, refer, _, sets = graph_outputs(policy, new)
    assert (labels == expected.labels).all() and (refer == expected.unsure).all()
    assert (sets == expected.sets).all()
    safe = np.inf if policy.safe_confidence is None else policy.safe_confidence
    assert (confidence < safe)[expected.unsure].all()
