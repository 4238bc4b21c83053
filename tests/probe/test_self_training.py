"""Self-training: what it gains, and that no fold's labels reach the model that they judge."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import make_blobs

import calitune
from calitune.core.digests import content_of
from calitune.core.errors import CalituneError
from calitune.core.outputs import Outputs
from calitune.core.pool import Pool
from calitune.core.split import Split, numbered_rows
from calitune.core.task import UNKNOWN, SingleLabel
from calitune.core.workspace import Workspace
from calitune.finetune import loop
from calitune.finetune.params import FinetuneParams
from calitune.finetune.run import choose_recipe, finetune
from calitune.network.inference import logits_of
from calitune.pipeline.params import parse_params
from calitune.probe import self_training
from calitune.probe.guessing import aligned, class_proportions, most_confident, self_train
from calitune.probe.logistic import Solver
from calitune.probe.probe import train_probe
from calitune.probe.self_training import beats, load_teachers, scores_of, try_self_training


@pytest.fixture(scope="module")
def few(digits):
    return Pool.of(digits[1].take(np.arange(40)), digits[1].take(np.arange(40, 60)), True)


@pytest.fixture(scope="module")
def unlabelled(digits):
    images = digits[0].images[:120]
    rows = numbered_rows(len(images)).assign(content=list(map(content_of, images)))
    return Split(images, np.full(len(images), UNKNOWN), rows)


@pytest.fixture(scope="module")
def plain(_tiny, few):
    return train_probe(_tiny, few, "all")


@pytest.fixture
def through_files(tmp_path, monkeypatch):
    """The teachers, as the fine-tune's stage gets them."""

    def through_files(learnt, unlabelled):
        monkeypatch.setattr(Workspace, "unlabelled", lambda _: unlabelled)
        learnt.save(Workspace(tmp_path))
        return load_teachers(Workspace(tmp_path))

    return through_files


def test_unlabelled_points_make_up_for_few_labels():
    x, y = make_blobs(1200, 40, centers=4, cluster_std=2.0, center_box=(-2, 2), random_state=0)
    x, task = x.astype(np.float32), SingleLabel(tuple("abcd"))
    labelled = np.concatenate([np.flatnonzero(y == k)[:2] for k in range(4)])
    alone = Solver(x[labelled], y[labelled], task).solve(1.0)
    guessed = self_train(x[labelled], y[labelled], x[100:700], [40], task, np.full(4, 0.25))
    before, after = (task.hits(h.logits(x[700:]), y[700:]).mean() for h in (alone, guessed.head))
    assert after > before + 0.1
    assert (guessed.guesses == UNKNOWN).mean() == pytest.approx(0.1, abs=0.01)


def test_proportions_are_evened_out_only_as_far_as_chance_explains():
    assert class_proportions(np.array([11, 9, 0, 10])) == pytest.approx([1 / 3, 1 / 3, 0, 1 / 3])
    assert class_proportions(np.array([90, 7, 3])) == pytest.approx([0.9, 0.07, 0.03], abs=0.01)


def test_a_class_that_is_seldom_guessed_gets_more_guesses_and_keeps_its_surest():
    rare = np.linspace(0.01, 0.55, 100)
    probabilities = np.stack([1 - rare, rare, np.zeros(100)], axis=1)
    assert np.flatnonzero(most_confident(probabilities, 0.5) == 1).tolist() == [95, 96, 97, 98, 99]
    assert 15 < (aligned(probabilities, np.array([0.5, 0.5, 0])).argmax(1) == 1).sum() < 50


def test_a_gain_on_the_common_class_does_not_make_up_for_the_rare_one():
    targets = np.repeat([0, 1], [95, 5])

    def scores(common, rare):
        margins = np.concatenate([common, rare])
        logits = np.stack([np.zeros(100), np.where(targets, margins, -margins)], axis=1)
        return scores_of(Outputs(logits, targets, numbered_rows(100), SingleLabel(("a", "b"))))

    fair, lopsided = scores([2] * 80 + [-1] * 15, [2] * 5), scores([2] * 95, [-1] * 5)
    assert lopsided.nll < fair.nll and not beats(lopsided, fair)
    assert beats(scores([2] * 94 + [-1], [2] * 5), fair)


def test_a_folds_own_labels_reach_neither_its_guesses_nor_its_logits(
    _tiny, few, plain, unlabelled, through_files
):
    def run(pool, probe):
        probe, learnt = try_self_training(probe, pool, unlabelled, True)
        recipe = choose_recipe(probe, pool, FinetuneParams(epochs=1, flips="none"))
        tuned = finetune(probe, pool, recipe, 0, teachers=through_files(learnt, unlabelled))
        assert tuned.cost.images_seen > 3 * len(pool.split) + 4 * 100  # the guesses were used
        assert tuned.model.card.training["self_training"] is True
        return [model.guesses for model in learnt.models], probe.val.logits, tuned.val.logits

    own, targets = few.folds[0].validation, few.split.targets.copy()
    targets[own] = (targets[own] + 1) % 10
    relabelled = replace(few, split=replace(few.split, targets=targets))
    guesses, *logits = run(few, plain)
    other_guesses, *other_logits = run(relabelled, train_probe(_tiny, relabelled, "all"))
    assert list(map(np.array_equal, guesses, other_guesses)) == [True, False, False, False]
    for first, second in zip(logits, other_logits, strict=True):
        assert np.flatnonzero((first == second).all(axis=1)).tolist() == own.tolist()


@pytest.mark.parametrize("stages", ["last", "all"])
def test_the_saved_model_is_the_one_that_validation_judged(_tiny, digits, unlabelled, stages):
    pool = Pool.of(digits[1].take(np.arange(40)), digits[1].take(np.arange(40, 80)))
    plain = train_probe(_tiny, pool, stages)
    probe, learnt = try_self_training(plain, pool, unlabelled, True)
    logits = logits_of(probe.model, pool.split.take(pool.validation).images)
    assert logits == pytest.approx(probe.val.logits, abs=0.01)
    assert probe.model.card.training["self_training"] is True and len(learnt.models) == 1
    [found] = learnt.findings
    assert found.before.accuracy == plain.val.hits().mean()
    assert found.after.accuracy == probe.val.hits().mean()


def test_no_fold_learns_from_the_groups_that_validate_it(plain, few, unlabelled, monkeypatch):
    monkeypatch.setattr(self_training, "MOST_IMAGES", 100)
    rows = few.split.rows.assign(group=few.split.rows["fold"].astype(str))
    grouped = replace(few, split=replace(few.split, rows=rows))
    groups = np.arange(len(unlabelled)) % 4
    unlabelled = replace(unlabelled, rows=unlabelled.rows.assign(group=groups.astype(str)))
    _, learnt = try_self_training(plain, grouped, unlabelled, True)
    guessed = [set(groups[model.guesses != UNKNOWN]) for model in learnt.models]
    assert guessed == [{1, 2, 3}, {0, 2, 3}, {0, 1, 3}, {0, 1, 2, 3}]
    [found] = learnt.findings
    assert (found.used, found.unlabelled) == (100, 120)


def test_auto_keeps_the_plain_probe_where_validation_prefers_it(plain, few, unlabelled):
    perfect = replace(plain.val, logits=np.eye(10)[plain.val.targets])
    probe, learnt = try_self_training(replace(plain, val=perfect), few, unlabelled, "auto")
    [found] = learnt.findings
    assert not found.is_on and found.obstacle is None and found.before.accuracy == 1
    assert probe.val is perfect and probe.model.head is plain.model.head and not learnt.models
    assert probe.model.card.training["self_training"] is False
    assert "self_training" not in plain.model.card.training


def test_with_no_unlabelled_image_nothing_changes(plain, few, unlabelled, through_files):
    none = unlabelled.take(np.arange(0))
    probe, learnt = try_self_training(plain, few, none, "auto")
    assert probe is plain and not learnt.findings and through_files(learnt, none) == []


@pytest.mark.parametrize(
    ("setting", "images", "task", "reason"),
    [
        (False, 120, "single", "turned off"),
        (True, 0, "single", "too few images"),
        ("auto", 120, "multi", "multi-label"),
    ],
)
def test_the_finding_says_why_self_training_was_not_tried(
    plain, few, unlabelled, setting, images, task, reason
):
    probe = replace(plain, model=plain.model.rebuilt(task_name=task))
    _, learnt = try_self_training(probe, few, unlabelled.take(np.arange(images)), setting)
    [found] = learnt.findings
    assert not learnt.models and not found.is_on
    assert (found.obstacle, found.unlabelled) == (reason, images)


def test_successive_epochs_cycle_through_the_pseudo_labels(few, unlabelled, monkeypatch):
    monkeypatch.setattr(loop, "GUESSES_PER_EPOCH", 50)
    epochs = [loop.with_guesses(few.split, unlabelled, 0, epoch) for epoch in range(3)]
    assert all(len(e) == 110 and (e.ids[:60] == few.split.ids).all() for e in epochs)
    assert {name for epoch in epochs for name in epoch.ids[60:]} == set(unlabelled.ids)


def test_model_self_training_is_true_false_or_auto():
    for typed, meant in [(True, True), (False, False), ("Auto", "auto")]:
        assert parse_params({"model": {"self_training": typed}}).model.self_training == meant
    with pytest.raises(CalituneError, match="it accepts true, false, or auto"):
        parse_params({"model": {"self_training": "often"}})


@pytest.mark.slow
def test_fit_learns_from_a_folder_of_unlabelled_images_and_reports_it(digits, tmp_path):
    images, targets = digits[0].images, digits[0].targets
    for number in range(220):
        folder = tmp_path / (f"labelled/{targets[number] % 2}" if number < 60 else "others")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[number]).save(folder / f"{number}.png")
    params = {
        "data": {"image_size": 32, "folds": 2},
        "model": {"backbone": "timm:test_resnet", "weights": "random", "self_training": True},
        "finetune": {"epochs": 1},
    }
    result = calitune.fit(
        tmp_path / "labelled", tmp_path / "out", params, unlabelled=tmp_path / "others"
    )
    [message] = [finding.message for finding in result.findings if finding.code == "self_training"]
    assert message.startswith("Self-training is on.")
    assert "Self-training is on." in result.report.read_text(encoding="utf-8")
