"""Which images are picked, on features whose clusters are known."""

import numpy as np
import pytest

from calitune.core.task import UNKNOWN, task_named
from calitune.labelling.picking import pick_batch
from calitune.probe.embedding import embed

NONE = np.empty(0, int)


def clusters(sizes, seed=0, noise=0.5):
    random = np.random.default_rng(seed)
    truth = np.repeat(np.arange(len(sizes)), sizes)
    features = random.normal(size=(len(sizes), 24))[truth]
    features += noise * random.normal(size=features.shape)
    return embed(features.astype(np.float32), [8, 16]), truth


def pick(embedding, labelled=NONE, labels=NONE, classes="", kind="single", count=12, **changes):
    rest = np.setdiff1d(np.arange(len(embedding)), labelled)
    arguments = {"choosable": rest, "seed": 0} | changes
    task = task_named(kind, classes)
    return pick_batch(
        embedding, labelled=labelled, labels=labels, task=task, count=count, **arguments
    )


def indices(picks, *reasons):
    return [pick.index for pick in picks if pick.reason in reasons]


def test_the_first_batch_shows_every_cluster_however_small():
    embedding, truth = clusters([200, 200, 200, 15], noise=0.2)
    picks = pick(embedding)
    assert set(truth[indices(picks, "typical")]) == {0, 1, 2, 3}
    assert {pick.suggested for pick in picks} == {None}
    assert picks == pick(embedding) != pick(embedding, seed=1)


@pytest.mark.parametrize("known", [1, 2])
def test_a_rare_class_that_has_no_label_turns_up(known):
    embedding, truth = clusters([300] * known + [8])
    labelled = np.flatnonzero(truth < known)[::20]
    picks = pick(embedding, labelled, truth[labelled], "ab"[:known])
    assert known in truth[indices(picks, "unfamiliar")]


def test_unsure_images_lie_between_classes_and_suggestions_are_the_nearer_one():
    position = np.linspace(-1, 1, 801)
    embedding = np.stack([np.sin(position), np.cos(position)], axis=1).astype(np.float32)
    labelled = np.array([0, 100, 700, 800])
    picks = pick(embedding, labelled, np.array([0, 0, 1, 1]), "ab")
    assert np.abs(position[indices(picks, "unsure")]).max() < 0.2
    for chosen in picks:
        nearer = ("b",) if position[chosen.index] > 0 else ("a",)
        assert chosen.suggested == nearer


@pytest.mark.parametrize("labelled", [NONE, np.array([0, 199])])
def test_a_batch_spreads_over_subjects(labelled):
    embedding, truth = clusters([100, 100], noise=2)
    subjects = np.maximum(np.arange(200) - 150, 0) // 4  # one has most images, of 13 subjects
    picks = pick(embedding, labelled, truth[labelled], "ab", subjects=subjects, drawn=[1])
    assert sorted(subjects[[pick.index for pick in picks]]) == list(range(1, 13))


def test_a_multi_label_suggestion_holds_all_of_an_images_labels():
    embedding, truth = clusters([100, 100, 100], noise=0.2)
    labelled = np.arange(0, 300, 10)
    labels = np.array([[1, 1, UNKNOWN], [0, 1, UNKNOWN], [0, 0, UNKNOWN]], np.int8)[truth[labelled]]
    for chosen in pick(embedding, labelled, labels, "abc", "multi"):
        assert chosen.suggested == [("a", "b"), ("b",), ()][truth[chosen.index]]


@pytest.mark.parametrize("seed", range(30))
def test_a_batch_is_full_and_holds_only_what_is_allowed(seed):
    random = np.random.default_rng(seed)
    images, count = random.integers(1, 40, size=2).tolist()
    features = random.integers(1 + seed % 3, size=(images, 3)).astype(np.float32)  # many copies
    labelled = np.flatnonzero(random.random(images) < random.random() / 2)
    rest = np.setdiff1d(np.arange(images), labelled)
    choosable = rest[random.random(len(rest)) < random.random()]
    classes = "abc"[: random.integers(1, 4)]
    labels = random.integers(len(classes), size=len(labelled))
    picks = pick(embed(features, [3]), labelled, labels, classes, count=count, choosable=choosable)
    assert len({pick.index for pick in picks}) == len(picks) == min(count, len(choosable))
    assert set(indices(picks, "typical", "unsure", "unfamiliar")) <= set(choosable)
