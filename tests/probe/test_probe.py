import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from calitune.core.pool import Pool
from calitune.core.split import Split, numbered_rows
from calitune.core.task import SingleLabel
from calitune.network.inference import logits_of
from calitune.probe.logistic import INVERSE_PENALTIES, Solver, best_penalty
from calitune.probe.probe import solve_probe, train_probe


def halves(images, labels):
    """A pool whose first half trains, and which can be cross-validated in four folds."""
    rows = numbered_rows(len(labels)).assign(fold=np.arange(len(labels)) // 2 % 4)
    split = Split(images, labels, rows)
    return Pool.of(*map(split.take, np.split(np.arange(len(labels)), 2)))


def task_of(classes):
    return SingleLabel(tuple(map(str, range(classes))))


@pytest.mark.parametrize("classes", [2, 4])
def test_the_head_is_the_exact_solution_with_the_best_validation_loss(classes):
    x, y = make_classification(400, 30, n_informative=8, n_classes=classes, random_state=0)
    x = (5 * x + 3).astype(np.float32)
    best = best_penalty(x, halves(x, y), task_of(classes))

    standard = (x - x[:200].mean(0)) / x[:200].std(0, ddof=1).mean()
    exact = {
        c: LogisticRegression(C=c, solver="newton-cg", tol=1e-9)
        .fit(standard[:200].astype(float), y[:200])
        .predict_proba(standard[200:])
        for c in INVERSE_PENALTIES
    }
    assert best.inverse_penalty == min(exact, key=lambda c: log_loss(y[200:], exact[c]))
    ours = best.outputs.task.probabilities(best.outputs.logits)
    np.testing.assert_allclose(ours, exact[best.inverse_penalty], atol=3e-3)


def test_out_of_fold_logits_are_scikit_learns():
    x, y = make_classification(400, 30, n_informative=8, n_classes=3, random_state=0)
    x = (x / x.std(0).mean()).astype(np.float32)
    pool = halves(x, y).cross_validated()
    ours = best_penalty(x, pool, task_of(3), [0.1]).outputs
    folds = PredefinedSplit(pool.split.rows["fold"])
    theirs = cross_val_predict(LogisticRegression(C=0.1), x, y, cv=folds, method="predict_proba")
    assert (ours.targets == y).all()
    np.testing.assert_allclose(ours.task.probabilities(ours.logits), theirs, atol=0.01)


@pytest.mark.parametrize("present", [[1], [0, 3], [0, 1, 3]])
def test_a_class_that_a_fold_lacks_gets_a_small_probability(present):
    labels = np.repeat(present, 20)
    x = (np.eye(4)[labels] + np.random.default_rng(0).normal(0, 0.1, (len(labels), 4))).astype("f4")
    logits = Solver(x, labels, task_of(4)).solve(1.0).logits(x)
    assert (logits.argmax(1) == labels).all()
    assert 0 < task_of(4).probabilities(logits)[:, 2].max() < 1 / 20


@pytest.mark.filterwarnings("error::UserWarning")
def test_one_image_a_class_is_learnt_without_a_warning():
    labels, x = np.arange(25), np.eye(25, dtype="f4")
    assert (Solver(x, labels, task_of(25)).solve(1.0).logits(x).argmax(1) == labels).all()


@pytest.mark.parametrize("stages", ["last", "all"])
def test_the_model_gives_the_logits_that_were_solved_for(tiny, pool, digits, stages):
    before = copy.deepcopy(tiny)
    probe = train_probe(tiny, pool, stages)
    np.testing.assert_allclose(
        logits_of(probe.model, digits[1].images), probe.val.logits, atol=2e-3
    )
    assert probe.model.head.in_features == (
        sum(tiny.widths) if stages == "all" else tiny.widths[-1]
    )
    assert tiny.card == before.card
    for model, original in ((tiny, before), (probe.model.backbone, before.backbone)):
        torch.testing.assert_close(model.state_dict(), original.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("telling", "expected"), [(slice(0, 10), "all"), (slice(-10, None), "last")]
)
def test_auto_reads_every_stage_only_where_that_validates_better(tiny, pool, telling, expected):
    features = np.random.default_rng(0).normal(size=(520, sum(tiny.widths))).astype(np.float32)
    features[:, telling] += 3 * np.eye(10)[pool.split.targets]
    assert solve_probe(tiny, features, pool, "auto")[0].card.features == expected


def test_under_folds_no_row_is_judged_by_a_head_that_saw_its_label(tiny, pool):
    """Random labels can be learnt by heart, but not predicted."""
    labels = np.random.default_rng(0).permutation(pool.split.targets)
    shuffled = replace(pool, split=replace(pool.split, targets=labels)).cross_validated()
    probe = train_probe(tiny, shuffled, "all")
    assert len(probe.val) == probe.cost.images_seen == 520
    assert probe.val.hits().mean() < 0.16
    assert (logits_of(probe.model, pool.split.images).argmax(1) == labels).mean() > 0.16
