"""Faults are planted in real fine-tunes of the pretrained ResNet-18."""

import re
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import ortho_group
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from calitune.checks.diagnosis import similarity
from calitune.core.pool import Fold
from calitune.core.split import Split, numbered_rows
from calitune.core.task import SingleLabel
from calitune.finetune.params import FinetuneParams
from calitune.finetune.run import choose_recipe, finetune
from calitune.probe.probe import solve_probe, train_probe
from calitune.probe.ridge import fresh_probe
from calitune.reporting.findings import message_of
from tests.checks.diagnosing import diagnosed

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def examine(probe, pool):
    def examine(images=320, **settings):
        fewer = pool.only(Fold(pool.training[:images], pool.validation))
        params = FinetuneParams(**{"epochs": 3} | settings)
        run = finetune(probe, fewer, choose_recipe(probe, fewer, params), seed=0)
        return run, diagnosed(probe, run, fewer)

    return examine


def codes(diagnosis):
    return {finding.code for finding in diagnosis.findings}


def test_a_rate_of_a_tenth_is_diagnosed_and_the_advice_recovers_the_run(examine):
    planted = {"base_lr": 0.1, "decay": 1}
    _, diagnosis = examine(**planted)
    assert codes(diagnosis) == {"below_probe", "feature_drift", "forgetting"}
    advice = dict(re.findall(r"-S finetune\.(\w+)=(\S+)", message_of(diagnosis.findings[0])))
    run, diagnosis = examine(**planted | advice)
    assert codes(diagnosis) == set()
    assert run.history[-1].val_accuracy > 0.9


def test_forgetting_is_judged_on_the_stages_that_the_head_reads(probe, pool):
    model, *_ = solve_probe(probe.model, probe.features, pool, "all")
    start = replace(probe, model=model)
    run = finetune(
        start, pool, choose_recipe(start, pool, FinetuneParams(epochs=1, freeze_stages=4)), seed=0
    )
    shuffled, top = np.random.default_rng(0).permutation(run.features), model.widths[-1]
    without_top = np.hstack([run.features[:, :-top], 0 * run.features[:, -top:]])
    assert "forgetting" not in codes(diagnosed(start, replace(run, features=without_top), pool))
    assert "forgetting" in codes(diagnosed(start, replace(run, features=shuffled), pool))


def test_a_random_head_at_too_low_a_rate_is_below_the_probe_and_nothing_else(examine):
    _, diagnosis = examine(base_lr=1e-5, head_init="random", epochs=1, freeze_stages=2)
    assert codes(diagnosis) == {"below_probe"}
    assert diagnosis.findings[0].advice["finetune.head_init"] == "probe"
    stem = diagnosis.stages[0]
    assert (stem.rate, stem.similarity, stem.weight_change) == (0, pytest.approx(1), 0)


def test_without_batchnorm_no_policy_is_advised(create, pool):
    model = create("timm:test_convnext")
    start = train_probe(model, pool, "last")
    params = FinetuneParams(epochs=1, bn_policy="groupnorm", freeze_stages=4)
    run = finetune(start, pool, choose_recipe(start, pool, params), seed=0)
    right = replace(start.val, logits=np.eye(10)[start.val.targets])
    diagnosis = diagnosed(replace(start, val=right), run, pool)
    [finding] = diagnosis.findings
    assert not diagnosis.has_batchnorm and "finetune.bn_policy" not in finding.advice


@pytest.mark.parametrize(
    "settings",
    [
        {"images": 100, "epochs": 1, "batch_size": 2},
        {"batch_size": 160, "head_init": "random", "base_lr": 0.01},
    ],
    ids=["tiny batches", "six batches"],
)
def test_statistics_from_tiny_or_few_batches_are_a_batchnorm_collapse(examine, settings):
    _, diagnosis = examine(bn_policy="train", **settings)
    [finding] = [f for f in diagnosis.findings if f.code == "bn_collapse"]
    assert finding.advice == {"finetune.bn_policy": "frozen_stats"}


def test_similarity_is_linear_cka():
    x, y = np.random.default_rng(0).normal(size=(2, 300, 6))
    assert similarity(x, 3 * x @ ortho_group.rvs(6, random_state=0) + 1) == pytest.approx(1)
    assert similarity(x, np.ones((300, 6))) == 0
    a, b, norm = x - x.mean(0), y - y.mean(0), np.linalg.norm
    assert similarity(x, y) == pytest.approx(norm(a.T @ b) ** 2 / norm(a.T @ a) / norm(b.T @ b))


@pytest.mark.parametrize("group_size", [1, 4])
def test_the_fresh_probe_matches_refitting_without_each_group(group_size):
    labels, groups = np.arange(45) % 3, np.arange(45) // group_size
    x = np.random.default_rng(0).normal(size=(45, 8)) + np.eye(8)[labels]
    centred = x - x.mean(0)
    design = np.c_[centred / np.sqrt((centred**2).sum(1).mean()), np.ones(45)]
    wanted, ridge = 2 * np.eye(3)[labels] - 1, Ridge(fit_intercept=False)
    expected = cross_val_predict(ridge, design, wanted, groups=groups, cv=LeaveOneGroupOut())
    split = Split(x, labels, numbered_rows(45).assign(group=groups.astype(str)))
    ours = fresh_probe(x, split, SingleLabel(tuple("abc")))
    np.testing.assert_allclose(ours.logits, expected, atol=1e-8)
