"""Self-train the probe in each fold, and let validation say whether that helped.

A fold's pseudo-labels come from its training labels alone, so nothing leaks from its validation.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from calitune.core import paths, progress
from calitune.core.digests import content_of
from calitune.core.files import atomic, reading
from calitune.core.outputs import Outputs
from calitune.core.pool import Fold, Pool
from calitune.core.progress import Stopwatch
from calitune.core.records import write
from calitune.core.split import Split
from calitune.core.task import UNKNOWN, Task
from calitune.core.workspace import Workspace
from calitune.network.feature_cache import frozen_features
from calitune.probe.facts import FEWEST_IMAGES, Obstacle, SelfTraining, ValidationScores
from calitune.probe.guessing import Guessed, class_proportions, self_train
from calitune.probe.logistic import Head
from calitune.probe.probe import Probe, with_head_on_features

MOST_IMAGES = 10_000  # the time to find neighbours grows with the square of their number
LEAST_GAIN = 0.05  # of the validation NLL; a smaller one is usually chance

Setting = bool | Literal["auto"]


@dataclass(frozen=True)
class SelfTrained:
    """`models` has one per fold and then the final one, or none where self-training is off."""

    models: Sequence[Guessed] = ()
    findings: Sequence[SelfTraining] = ()

    def save(self, workspace: Workspace) -> None:
        write(workspace / paths.SELF_TRAINING, list(self.findings))
        with atomic(workspace / paths.GUESSES) as scratch, scratch.open("wb") as file:
            np.savez_compressed(
                file,
                weights=[model.head.weight for model in self.models],
                biases=[model.head.bias for model in self.models],
                guesses=[model.guesses for model in self.models],
            )


@dataclass(frozen=True)
class Teacher:
    """What a self-trained probe hands to one run of the fine-tune."""

    head: Head
    guessed: Split  # the confidently pseudo-labelled images, with those labels as targets

    def digest(self) -> str:
        parts = self.head.weight, self.guessed.targets, self.guessed.rows["content"].to_numpy(str)
        return "".join(map(content_of, parts))


def load_teachers(workspace: Workspace) -> list[Teacher]:
    """One teacher for each of the saved `SelfTrained.models`."""
    with reading(workspace / paths.GUESSES), np.load(workspace / paths.GUESSES) as arrays:
        stored = list(zip(arrays["weights"], arrays["biases"], arrays["guesses"], strict=True))
    teachers = []
    for weight, bias, guesses in stored:
        guessed = replace(workspace.unlabelled(), targets=guesses)
        teachers.append(
            Teacher(Head(weight, bias), guessed.take(np.flatnonzero(guesses != UNKNOWN)))
        )
    return teachers


def try_self_training(
    probe: Probe, pool: Pool, unlabelled: Split, setting: Setting, cache: Path | None = None
) -> tuple[Probe, SelfTrained]:
    """The self-trained probe if `model.self_training` or validation says so, else the plain one."""
    task = probe.model.card.task
    if not len(unlabelled) and setting is not True:
        return probe, SelfTrained()
    if obstacle := _obstacle(setting, task, len(unlabelled)):
        return _concluded(probe, [], SelfTraining(unlabelled=len(unlabelled), obstacle=obstacle))

    stopwatch = Stopwatch(probe.cost.seconds)
    with stopwatch.running():
        # By their contents, so that the sample stays the same as images come and go.
        used = np.argsort(unlabelled.rows["content"].to_numpy(str), kind="stable")[:MOST_IMAGES]
        sample = unlabelled.take(used)
        features = frozen_features(
            probe.model, sample.images, cache, "unlabelled features", stopwatch
        )

        def learnt_in(fold: Fold) -> Guessed:
            unrelated = pool.unrelated(sample, fold)
            guessed = _self_train(probe, pool, fold.training, features[unrelated])
            guesses = np.full(len(unlabelled), UNKNOWN)
            guesses[used[unrelated]] = guessed.guesses
            return Guessed(guessed.head, guesses)

        models = list(map(learnt_in, progress.track(pool.folds, "self-training", len(pool.folds))))
        read = probe.features[:, -probe.model.width :]
        logits = [
            m.head.logits(read[f.validation]) for m, f in zip(models, pool.folds, strict=True)
        ]
        val = pool.outputs(logits, task)
        before, after = scores_of(probe.val), scores_of(val)
        is_on = setting is True or beats(after, before)
        if is_on and pool.is_cross_validated:
            models.append(learnt_in(Fold(pool.training, validation=np.empty(0, int))))

    seen = probe.cost.images_seen + len(sample)
    probe = replace(probe, cost=probe.cost.replace(seconds=stopwatch.seconds, images_seen=seen))
    if is_on:
        probe = replace(probe, model=with_head_on_features(probe.model, models[-1].head), val=val)
    found = SelfTraining(
        unlabelled=len(unlabelled), used=len(sample), is_on=is_on, before=before, after=after
    )
    return _concluded(probe, models if is_on else [], found)


def images_used(setting: Setting, task: Task, unlabelled: int) -> int:
    """How many of the unlabelled images self-training would use."""
    return 0 if _obstacle(setting, task, unlabelled) else min(unlabelled, MOST_IMAGES)


def _obstacle(setting: Setting, task: Task, images: int) -> Obstacle | None:
    if setting is False:
        return "turned off"
    if not task.exclusive:
        return "multi-label"
    return "too few images" if images < FEWEST_IMAGES else None


def _self_train(probe: Probe, pool: Pool, training: np.ndarray, unlabelled: np.ndarray) -> Guessed:
    """Self-train on the rows `training`, with the backbone stages that the probe's head reads."""
    model, targets = probe.model, pool.split.targets[training]
    task, read = model.card.task, slice(-model.width, None)
    widths = model.widths if model.card.features == "all" else model.widths[-1:]
    # Chosen images show that a class exists, but not how common it is.
    has = task.one_hot(targets)
    counts = np.maximum(has[~pool.chosen[training]].sum(0), has.any(0))
    labelled, proportions = probe.features[training, read], class_proportions(counts)
    return self_train(labelled, targets, unlabelled[:, read], widths, task, proportions)


def scores_of(val: Outputs) -> ValidationScores:
    hits = val.hits()
    recalls = [hits[val.targets == label].mean() for label in np.unique(val.targets)]
    nll = val.least_nll()
    return ValidationScores(
        rows=len(val), accuracy=hits.mean(), balanced_accuracy=np.mean(recalls), nll=nll
    )


def beats(new: ValidationScores, old: ValidationScores) -> bool:
    """Whether NLL is clearly lower, and not by giving up rare classes for the common ones."""
    return new.nll < (1 - LEAST_GAIN) * old.nll and new.balanced_accuracy >= old.balanced_accuracy


def _concluded(
    probe: Probe, models: list[Guessed], found: SelfTraining
) -> tuple[Probe, SelfTrained]:
    """The result, with the decision noted on the model's card."""
    model = copy.copy(probe.model)
    model.update_card(training=model.card.training | {"self_training": found.is_on})
    return replace(probe, model=model), SelfTrained(models, [found])
