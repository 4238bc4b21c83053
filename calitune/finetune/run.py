"""The fine-tune: one run of the loop or, under cross-validation, one per fold and one on all."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from calitune.core import progress
from calitune.core.card import Cost, Epoch
from calitune.core.outputs import Outputs
from calitune.core.pool import Pool
from calitune.core.work import GUESSES_PER_EPOCH
from calitune.finetune.checkpoint import Checkpoint, TrainingProgress, checkpoint_in, fingerprint
from calitune.finetune.flips import safe_flips
from calitune.finetune.loop import TrainingRun, require_finite, train
from calitune.finetune.params import FinetuneParams
from calitune.finetune.recipe import Recipe, describe, resolve
from calitune.network.inference import features_of, fuse_batchnorm
from calitune.probe.probe import Trained, with_head_for, with_head_on_features
from calitune.probe.self_training import Teacher

GOOD_RECALL, FEWEST_PER_CLASS = 0.94, 20


@dataclass(frozen=True)
class Finetuned(Trained):
    history: list[Epoch]  # under cross-validation, the mean of the folds'
    cost: Cost
    # (folds, N, D) from each fold's model. The final one has trained on every row, so its own
    # features cannot show how familiar a new image would be.
    fold_features: np.ndarray


@dataclass(frozen=True)
class _FoldResult:
    logits: np.ndarray  # of its validation rows
    features: np.ndarray  # of the whole pool
    done: TrainingProgress


def choose_recipe(
    probe: Trained, pool: Pool, params: FinetuneParams, cache: Path | None = None
) -> Recipe:
    """Decide each `auto`, and say what it became."""
    flips = safe_flips(probe, pool, cache) if params.flips == "auto" else []
    images, is_good = len(pool.training), leaves_little_to_gain(probe.val)
    recipe = resolve(params, probe.model, images, flips, pool.is_cross_validated, is_good)
    progress.say(describe(params, recipe, probe.model))
    return recipe


def leaves_little_to_gain(val: Outputs) -> bool:
    """Whether the probe finds nearly all images of every class, and enough of each show it."""
    truth = val.task.one_hot(val.targets) == 1
    found = (truth & (val.task.one_hot(val.task.most_probable(val.logits)) == 1)).sum(axis=0)
    counts = truth.sum(axis=0)
    return bool(counts.min() >= FEWEST_PER_CLASS and (found / counts).mean() >= GOOD_RECALL)


def finetune(
    probe: Trained,
    pool: Pool,
    recipe: Recipe,
    seed: int,
    checkpoints: Path | None = None,
    teachers: Sequence[Teacher] = (),
) -> Finetuned:
    """Fine-tune each fold's model, then the final one. A killed run resumes from `checkpoints`.

    `teachers` hold a self-trained probe's pseudo-labels: one per fold, then the final model's.
    """
    guessed = teachers[-1].guessed if teachers else None
    if guessed:
        recipe = recipe.model_copy(update={"self_training": True})
        progress.say(
            f"Each epoch also trains on {min(GUESSES_PER_EPOCH, len(guessed))} of the "
            f"{len(guessed):,} unlabelled images that the probe is surest of."
        )
    with ExitStack() as stack:
        checkpoint = None
        if checkpoints:
            name = fingerprint(probe.model, pool, (recipe, seed, [t.digest() for t in teachers]))
            checkpoint = stack.enter_context(checkpoint_in(checkpoints, name))
        numbers = range(len(pool.folds)) if pool.is_cross_validated else []
        folds = [_fold(probe, recipe, pool, n, seed, checkpoint, teachers) for n in numbers]
        final = train(probe.model, recipe, pool, seed, checkpoint, guessed=guessed)
        features = _pool_features(final, pool)
        require_finite(float(np.abs(features).max()), recipe)

    validated = [(fold.logits, fold.done) for fold in folds]
    if final.val_logits is not None:
        validated = [(final.val_logits, final.done)]
    val = pool.outputs([logits for logits, _ in validated], probe.val.task)
    history = _mean_history([done for _, done in validated], pool)
    costs = [final.done.cost, *(fold.done.cost for fold in folds)]
    cost = final.done.cost.replace(
        seconds=sum(cost.seconds for cost in costs),
        images_seen=sum(cost.images_seen for cost in costs),
    )
    by_fold = np.array([fold.features for fold in folds], np.float32).reshape(-1, *features.shape)
    return Finetuned(final.model, features, val, history, cost, by_fold)


def _fold(
    probe: Trained,
    recipe: Recipe,
    pool: Pool,
    number: int,
    seed: int,
    checkpoint: Checkpoint | None,
    teachers: Sequence[Teacher],
) -> _FoldResult:
    """Fine-tune on one fold. Only its logits and features are checkpointed, never its model."""
    name = f"fold {number + 1} of {len(pool.folds)}"
    kept = checkpoint.of_fold(number) if checkpoint else None
    if kept and (saved := kept.load()):
        tensors, done = saved
        progress.say(f"Resuming after {name}.")
        return _FoldResult(tensors["logits"].numpy(), tensors["features"].numpy(), done)
    own = pool.only(pool.folds[number])
    # The probe's head has seen this fold's labels, so the fold starts from one that has not.
    if teachers:
        start = with_head_on_features(probe.model, teachers[number].head)
        guessed = teachers[number].guessed
    else:
        start, guessed = with_head_for(probe.model, probe.features, own), None
    run = train(start, recipe, own, seed, label=f"{name}, ", guessed=guessed)
    assert run.val_logits is not None
    features = _pool_features(run, own)
    if kept:
        arrays = {"logits": run.val_logits, "features": features}
        kept.save({key: torch.from_numpy(array) for key, array in arrays.items()}, run.done)
    return _FoldResult(run.val_logits, features, run.done)


def _pool_features(run: TrainingRun, pool: Pool) -> np.ndarray:
    """The pool's features, reusing those that the last epoch's validation computed."""
    features = np.empty((len(pool.split), sum(run.model.widths)), np.float32)
    rest = np.arange(len(features))
    if run.val_features is not None:
        features[pool.validation], rest = run.val_features, np.delete(rest, pool.validation)
    images = pool.split.take(rest).images
    features[rest] = features_of(fuse_batchnorm(run.model), images, "features")
    return features


def _mean_history(runs: list[TrainingProgress], pool: Pool) -> list[Epoch]:
    """The folds' mean history, weighted by validation rows to match the pooled logits' scores."""
    rows = [len(fold.validation) for fold in pool.folds]
    names = [name for name in Epoch.model_fields if name != "epoch"]
    history = []
    for epochs in zip(*(run.history for run in runs), strict=True):
        means = {n: np.average([getattr(e, n) for e in epochs], weights=rows) for n in names}
        history.append(Epoch(epoch=epochs[0].epoch, **means))
    return history
