"""Self-train the probe in each fold, and let validation say whether that helped.

A fold's guesses come from its own training labels alone, so its validation labels can judge them.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from calitune.core import paths, progress
from calitune.core.files import atomic, reading
from calitune.core.outputs import Outputs
from calitune.core.pool import Fold, Pool
from calitune.core.progress import Stopwatch
from calitune.core.records import Finding, write
from calitune.core.split import Split, content_of
from calitune.core.task import UNKNOWN, Task
from calitune.core.workspace import Workspace
from calitune.network.feature_cache import frozen_features
from calitune.probe.guessing import Guessed, class_proportions, self_train
from calitune.probe.logistic import Head
from calitune.probe.probe import Probe, with_head_on_features

FEWEST_IMAGES = 50  # without a label, for their neighbours to mean anything
MOST_IMAGES = 10_000  # the time to find neighbours grows with the square of their number
LEAST_GAIN = 0.05  # of the validation NLL; a smaller one is usually chance
TEMPERATURES = np.geomspace(0.05, 20, 121)

Setting = bool | Literal["auto"]


@dataclass(frozen=True)
class SelfTraining:
    """`models` has one entry a fold, and last the final model's. It is empty when this is off."""

    models: Sequence[Guessed] = ()
    findings: Sequence[Finding] = ()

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
    guessed: Split  # the images that it is surest of, with its guesses as their targets

    def digest(self) -> str:
        parts = self.head.weight, self.guessed.targets, self.guessed.rows["content"].to_numpy(str)
        return "".join(map(content_of, parts))


def load_teachers(workspace: Workspace) -> list[Teacher]:
    """As `SelfTraining.models`: one a fold, and last the final model's; or none."""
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
) -> tuple[Probe, SelfTraining]:
    """The probe to go on with, and how that was decided. `setting` is `model.self_training`."""
    task = probe.model.card.task
    if not len(unlabelled) and setting is not True:
        return probe, SelfTraining()
    if obstacle := _obstacle(setting, task, len(unlabelled)):
        return _concluded(probe, [], setting, f"Self-training is off, as {obstacle}.")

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
        before, after = Scores.of(probe.val), Scores.of(val)
        is_on = setting is True or after.beats(before)
        if is_on and pool.is_cross_validated:
            models.append(learnt_in(Fold(pool.training, validation=np.empty(0, int))))

    seen = probe.cost.images_seen + len(sample)
    probe = replace(probe, cost=probe.cost.replace(seconds=stopwatch.seconds, images_seen=seen))
    if is_on:
        probe = replace(probe, model=with_head_on_features(probe.model, models[-1].head), val=val)
    images = f"{len(sample):,}" + (
        f" of the {len(unlabelled):,}" if len(used) < len(unlabelled) else ""
    )
    message = (
        f"Self-training is {'on' if is_on else 'off, as validation shows no clear gain'}. Learning "
        f"from {images} unlabelled images took the probe's accuracy on {len(val):,} validation "
        f"images from {before.accuracy:.1%} to {after.accuracy:.1%}, its balanced accuracy from "
        f"{before.balanced_accuracy:.1%} to {after.balanced_accuracy:.1%}, and its calibrated NLL "
        f"from {before.nll:.3f} to {after.nll:.3f}."
    )
    return _concluded(probe, models if is_on else [], setting, message)


def images_used(setting: Setting, task: Task, unlabelled: int) -> int:
    """How many of so many unlabelled images self-training would be tried on."""
    return 0 if _obstacle(setting, task, unlabelled) else min(unlabelled, MOST_IMAGES)


def _obstacle(setting: Setting, task: Task, images: int) -> str | None:
    if setting is False:
        return f"model.self_training is false, so {images:,} unlabelled images are not used"
    if not task.exclusive:
        return "it needs one label an image"
    if images < FEWEST_IMAGES:
        return f"it needs at least {FEWEST_IMAGES} unlabelled images, and has {images}"
    return None


def _self_train(probe: Probe, pool: Pool, training: np.ndarray, unlabelled: np.ndarray) -> Guessed:
    """On the backbone stages that the probe's head reads."""
    model, targets = probe.model, pool.split.targets[training]
    task, read = model.card.task, slice(-model.width, None)
    widths = model.widths if model.card.features == "all" else model.widths[-1:]
    # Chosen images show that a class exists, but not how common it is.
    has = task.one_hot(targets)
    counts = np.maximum(has[~pool.chosen[training]].sum(0), has.any(0))
    labelled, proportions = probe.features[training, read], class_proportions(counts)
    return self_train(labelled, targets, unlabelled[:, read], widths, task, proportions)


@dataclass(frozen=True)
class Scores:
    accuracy: float
    balanced_accuracy: float
    nll: float  # at the best temperature

    @classmethod
    def of(cls, val: Outputs) -> "Scores":
        hits = val.hits()
        recalls = [hits[val.targets == label].mean() for label in np.unique(val.targets)]
        nll = min(val.nll(temperature).mean() for temperature in TEMPERATURES)
        return cls(float(hits.mean()), float(np.mean(recalls)), float(nll))

    def beats(self, other: "Scores") -> bool:
        """By more than a little, and not by giving up rare classes for the common ones."""
        is_clearly_better = self.nll < (1 - LEAST_GAIN) * other.nll
        return is_clearly_better and self.balanced_accuracy >= other.balanced_accuracy


def _concluded(
    probe: Probe, models: list[Guessed], setting: Setting, message: str
) -> tuple[Probe, SelfTraining]:
    """Say what was decided, and note it on the model's card."""
    is_on = bool(models)
    progress.say(
        f"auto: self_training={str(is_on).lower()}. {message}" if setting == "auto" else message
    )
    model = copy.copy(probe.model)
    model.update_card(training=model.card.training | {"self_training": is_on})
    return replace(probe, model=model), SelfTraining(
        models, [Finding("self_training", None, message)]
    )
