"""The one training loop: for a fine-tune and its folds, for scratch and for learning curves."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from calitune.core import progress
from calitune.core.callers import caller
from calitune.core.card import Cost, Epoch
from calitune.core.errors import CalituneError
from calitune.core.pool import Pool
from calitune.core.progress import Stopwatch
from calitune.core.split import Split
from calitune.core.work import GUESSES_PER_EPOCH
from calitune.finetune import batchnorm, processes
from calitune.finetune.augment import DRAWS
from calitune.finetune.checkpoint import Checkpoint, TrainingProgress
from calitune.finetune.families import RESNET, family_of
from calitune.finetune.learning_rates import schedule
from calitune.finetune.recipe import Recipe
from calitune.finetune.trainer import Trainer
from calitune.network.classifier import Classifier
from calitune.network.device import exact_kernels, seeded, with_gradients
from calitune.network.heads import start_from
from calitune.network.inference import features_of, logits_from
from calitune.probe.probe import pool_features, solve_probe

STEPS_BETWEEN_CHECKS = 50  # of the loss; reading it makes the host wait for a GPU
SMOOTHED_SCALE = 0.55  # about the temperature that a smoothed fine-tune ends with


@dataclass(frozen=True)
class TrainingRun:
    model: Classifier
    done: TrainingProgress
    val_features: np.ndarray | None  # after the last epoch

    @property
    def val_logits(self) -> np.ndarray | None:
        return None if self.val_features is None else logits_from(self.model, self.val_features)


@with_gradients()
def train(
    probe: Classifier,
    recipe: Recipe,
    pool: Pool,
    seed: int,
    checkpoint: Checkpoint | None = None,
    label: str = "",
    guessed: Split | None = None,
) -> TrainingRun:
    """Train a copy of `probe`. The result is the last epoch, not the best, so a failure shows.

    A cross-validated pool trains on every row, which leaves none to validate on. Each epoch
    also takes some of the `guessed` images, whose targets are the probe's pseudo-labels.
    """
    training = pool.split.take(pool.training)
    val = None if pool.is_cross_validated else pool.split.take(pool.validation)
    images = len(with_guesses(training, guessed, seed, epoch=0))
    steps_per_epoch = recipe.steps_per_epoch(images)
    if images // steps_per_epoch < processes.count():
        raise CalituneError("finetune.batch_size must give every process an image.")
    stopwatch = Stopwatch()
    with stopwatch.running(), seeded(seed), exact_kernels(probe.device):
        model = starting_model(probe, recipe, pool)
    trainer, done, val_features = Trainer(model, recipe), TrainingProgress(), None
    if checkpoint and (saved := checkpoint.load()):
        tensors, done = saved
        trainer.restore(tensors)
        stopwatch = Stopwatch(done.cost.seconds)
        progress.say(f"Resuming after epoch {done.epochs} of {recipe.epochs}.")

    steps, steps_done = recipe.epochs * steps_per_epoch, done.epochs * steps_per_epoch
    with progress.steps(f"{label}training", steps, steps_done) as advance:
        for epoch in range(done.epochs + 1, recipe.epochs + 1):
            with stopwatch.running():
                mixed = with_guesses(training, guessed, seed, epoch - 1)
                loss, accuracy = train_one_epoch(trainer, mixed, seed, epoch - 1, advance)
            line = f"epoch {epoch}/{recipe.epochs}: train loss {loss:.3f}, accuracy {accuracy:.1%}"
            history = list(done.history)
            if val is not None:
                # Only the last epoch's logits are kept, so the others take training's precision.
                with trainer.autocast(enabled=epoch < recipe.epochs):
                    val_features = features_of(model, val.images)
                val_loss, val_accuracy = _scores(model, val_features, val, recipe)
                figures = {"train_loss": loss, "train_accuracy": accuracy}
                figures |= {"val_loss": val_loss, "val_accuracy": val_accuracy}
                history.append(Epoch(epoch=epoch, **figures))
                line += f"; validation loss {val_loss:.3f}, accuracy {val_accuracy:.1%}"
            cost = _cost(model, stopwatch, images_seen=epoch * images)
            done = TrainingProgress(epochs=epoch, history=history, cost=cost)
            if checkpoint:
                checkpoint.save(trainer.state(with_optimizer=epoch < recipe.epochs), done)
            progress.say(label + line)
    if val is not None and val_features is None:  # no epoch was left to run
        val_features = features_of(model, val.images)
    return TrainingRun(model.eval(), done, val_features)


def starting_model(probe: Classifier, recipe: Recipe, pool: Pool) -> Classifier:
    """A copy of the probe with the norm layers and the head that `recipe` asks for."""
    model = copy.deepcopy(probe)
    training, stages = pool.split.take(pool.training), model.stages()
    first_stages = [stages[i] for i in recipe.stages_at(0, len(training), len(stages))]
    keeps_head = recipe.head_init == "probe"
    features_changed = batchnorm.prepare(model, recipe.policy, training, first_stages, keeps_head)
    if features_changed and keeps_head:
        model, *_ = solve_probe(model, pool_features(model, pool), pool, model.card.features)
    solved = model.head
    if recipe.head == "mlp":
        model.replace_head(recipe.head_width, recipe.head_dropout)
    else:
        model.replace_head(width=0, dropout=0.0)
    if keeps_head:
        assert isinstance(solved, nn.Linear)
        # A ResNet with a head on its last stage was tuned without this.
        is_plain_resnet = model.card.is_plain and family_of(probe) is RESNET
        if recipe.label_smoothing and not is_plain_resnet:
            _shrink_logits(solved)
        start_from(model.head, solved)
    model.update_card(training=recipe.model_dump())
    return model


@torch.no_grad()
def _shrink_logits(head: nn.Linear) -> None:
    """Scale the head's logits down to the size that label smoothing favours. No label changes.

    Otherwise the first steps would distort the backbone's features to shrink them.
    """
    head.weight.mul_(SMOOTHED_SCALE)
    head.bias.mul_(SMOOTHED_SCALE)


def with_guesses(training: Split, guessed: Split | None, seed: int, epoch: int) -> Split:
    """An epoch's images: every labelled one, and the next slice of the pseudo-labelled ones."""
    if not guessed:
        return training
    count = min(GUESSES_PER_EPOCH, len(guessed))
    order = np.random.default_rng(seed).permutation(len(guessed))
    rows = order.take(range(epoch * count, (epoch + 1) * count), mode="wrap")
    return Split.join(training, guessed.take(rows))


def batches(images: int, count: int, seed: int, epoch: int) -> list[tuple[np.ndarray, Tensor]]:
    """An epoch's rows and augmentation draws. They depend on the seed and the epoch alone."""
    random = np.random.default_rng([seed, epoch])
    return [
        (rows, torch.from_numpy(random.random((len(rows), DRAWS), np.float32)))
        for rows in np.array_split(random.permutation(images), count)
    ]


def train_one_epoch(
    trainer: Trainer, training: Split, seed: int, epoch: int, advance: Callable[[], object]
) -> tuple[float, float]:
    """Returns the mean loss, without label smoothing, and the accuracy on the augmented batches."""
    recipe, device = trainer.recipe, trainer.model.device
    count = recipe.steps_per_epoch(len(training))
    # Seeded afresh each epoch, so that dropout in a resumed run matches an unbroken run's.
    [epoch_seed] = np.random.SeedSequence([seed, epoch, processes.rank()]).generate_state(1)
    sums = torch.zeros(2, device=device)
    epoch_batches = batches(len(training), count, seed, epoch)
    with seeded(int(epoch_seed)), exact_kernels(device, recipe.deterministic):
        for step, (rows, draws) in enumerate(epoch_batches, start=epoch * count):
            trainer.open_stages(recipe.stages_at(step, len(training), len(trainer.stages)))
            lr_factor = schedule(step, recipe.epochs * count, recipe.warmup)
            sums += trainer.step(training, rows, draws, lr_factor)
            if (step + 1) % STEPS_BETWEEN_CHECKS == 0:
                require_finite(processes.total(sums)[0].item(), recipe)
            advance()
    loss, accuracy = (processes.total(sums) / len(training)).tolist()
    require_finite(loss, recipe)
    return loss, accuracy


def require_finite(value: float, recipe: Recipe) -> None:
    if not math.isfinite(value):
        auto = caller().overrides({"finetune.base_lr": "auto"})
        raise CalituneError(
            f"the loss became {value}, so training stopped. finetune.base_lr ({recipe.base_lr:g}) "
            f"is probably too high: try {auto}, or a tenth of this one."
        )


def _scores(
    model: Classifier, features: np.ndarray, val: Split, recipe: Recipe
) -> tuple[float, float]:
    """The loss, without label smoothing, and the accuracy."""
    logits = logits_from(model, features)
    require_finite(float(np.abs(logits).max()), recipe)
    task = model.card.task
    return float(task.nll(logits, val.targets).mean()), float(task.hits(logits, val.targets).mean())


def _cost(model: Classifier, stopwatch: Stopwatch, images_seen: int) -> Cost:
    return Cost(
        seconds=stopwatch.seconds,
        trainable_parameters=sum(p.numel() for p in model.parameters() if p.requires_grad),
        images_seen=images_seen,
        device=model.device.type,
    )
