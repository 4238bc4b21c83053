"""Multi-label training, with some of the cells unknown."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.datasets import make_multilabel_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from calitune.core.task import UNKNOWN, MultiLabel
from calitune.evaluation.metrics import main_score
from calitune.finetune.params import FinetuneParams
from calitune.finetune.run import choose_recipe, finetune
from calitune.planning.lr_range import find_ranges
from calitune.probe.logistic import Solver
from calitune.probe.probe import train_probe
from tests.checks.diagnosing import diagnosed

pytestmark = pytest.mark.slow

TASK = MultiLabel(("even", "large", "loop"))


def hidden(cells):
    unknown = np.random.default_rng(0).random(cells.shape) < 0.3
    return np.where(unknown, UNKNOWN, cells).astype(np.int8)


def test_each_label_is_scikit_learns_regression_on_the_rows_where_it_is_known():
    x, y = make_multilabel_classification(300, 12, n_classes=3, random_state=0)
    x, y = (x / x.std(0, ddof=1).mean()).astype(np.float32), hidden(y)
    ours = TASK.probabilities(Solver(x, y, TASK).solve(0.1).logits(x))
    for label, column in enumerate(y.T):
        known = column != UNKNOWN
        theirs = LogisticRegression(C=0.1, tol=1e-8).fit(x[known], column[known]).predict_proba(x)
        np.testing.assert_allclose(ours[:, label], theirs[:, 1], atol=3e-3)


def test_a_label_that_is_never_present_always_present_or_never_known_stays_finite():
    x = np.random.default_rng(0).normal(size=(40, 5)).astype(np.float32)
    logits = Solver(x, np.tile([0, 1, UNKNOWN], (40, 1)), TASK).solve(1.0).logits(x)
    np.testing.assert_allclose(TASK.probabilities(logits)[0], [1 / 42, 41 / 42, 1 / 2], rtol=1e-5)


def test_an_unknown_cell_enters_no_loss():
    random = np.random.default_rng(0)
    values, cells = random.normal(size=(50, 3)), hidden(random.integers(2, size=(50, 3)))
    known, logits = cells != UNKNOWN, torch.tensor(values, requires_grad=True)
    expected = log_loss(cells[known], TASK.probabilities(values)[known])
    assert TASK.nll(values, cells).mean() == pytest.approx(expected)
    loss = TASK.training_loss(logits, torch.tensor(cells), smoothing=0.0)
    assert loss.item() / known.sum() == pytest.approx(expected)
    TASK.training_loss(logits, torch.tensor(cells), smoothing=0.1).backward()
    assert ((logits.grad != 0).numpy() == known).all()


@pytest.fixture(scope="module")
def tagged(pool):
    digit = pool.split.targets
    cells = np.c_[digit % 2 == 0, digit >= 5, np.isin(digit, [0, 6, 8, 9])]
    return replace(pool, split=replace(pool.split, targets=hidden(cells)))


@pytest.fixture(scope="module")
def tagging_probe(_tiny, tagged):
    blank = _tiny.rebuilt(classes=TASK.classes, task_name="multi")
    return train_probe(blank, tagged, "all")


@pytest.mark.parametrize(
    ("scheme", "policy"),
    [("stage", "frozen_stats"), ("layer", "train"), ("table", "frozen"), ("stage", "groupnorm")],
)
def test_every_scheme_and_policy_trains_a_multi_label_model(tagging_probe, tagged, scheme, policy):
    params = FinetuneParams(epochs=3, lr_scheme=scheme, bn_policy=policy, flips="none")
    run = finetune(tagging_probe, tagged, choose_recipe(tagging_probe, tagged, params), seed=0)
    assert run.history[-1].train_loss < run.history[0].train_loss
    assert main_score(run.val) > 0.75


def test_a_wrecked_run_is_diagnosed_by_mean_average_precision(tagging_probe, tagged):
    run = finetune(
        tagging_probe,
        tagged,
        choose_recipe(tagging_probe, tagged, FinetuneParams(epochs=1, base_lr=0.3, decay=1)),
        seed=0,
    )
    findings = {f.code: f for f in diagnosed(tagging_probe, run, tagged).findings}
    below = findings["below_probe"]
    assert below.task_name == "multi" and "feature_drift" in findings
    assert below.scores == pytest.approx((main_score(tagging_probe.val), main_score(run.val)))


def test_the_rate_test_finds_where_the_head_diverges(tagging_probe, tagged, recipe_for):
    model = tagging_probe.model
    head = find_ranges(model, recipe_for(model), tagged, seed=0)[-1]
    assert head.diverges_at > 1e-3 and head.losses[-1] > 1.5 * min(head.losses)
