"""The one training loop: for fine-tuning, training from scratch and learning curves."""

import math
import sys
from dataclasses import asdict, dataclass

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from calitune.core.errors import CalituneError
from calitune.dataset.store import Store
from calitune.network.classifier import Classifier
from calitune.network.inference import logits_of
from calitune.training import processes
from calitune.training.augment import DRAWS
from calitune.training.checkpoint import Checkpoint
from calitune.training.cost import Cost
from calitune.training.rates import schedule
from calitune.training.recipe import Recipe
from calitune.training.start import starting_model
from calitune.training.trainer import Trainer

BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left"


@dataclass(frozen=True)
class Run:
    model: Classifier
    history: list[dict[str, float]]
    cost: Cost
    val_logits: np.ndarray  # after the last epoch


def finetune(
    probe: Classifier,
    recipe: Recipe,
    train: Store,
    val: Store,
    seed: int,
    checkpoint: Checkpoint | None = None,
    label: str = "training",
) -> Run:
    """Train a copy of `probe`. The result is the last epoch, not the best, so a failure shows."""
    cost = Cost(device=probe.device.type)
    if recipe.epochs == 0:
        return Run(probe, [], cost, logits_of(probe, val.images))
    steps_per_epoch = recipe.steps_per_epoch(len(train))
    if len(train) // steps_per_epoch < processes.count():
        raise CalituneError("finetune.batch_size must give every process an image.")
    with cost.timed():
        torch.manual_seed(seed)
        model = starting_model(probe, recipe, train, val)
    trainer = Trainer(model, recipe)
    history: list[dict[str, float]] = []
    loud = processes.is_first()
    if checkpoint and (saved := checkpoint.restore(trainer)):
        history, cost = saved["history"], Cost(**saved["cost"])
        if loud:
            print(f"Resuming after epoch {len(history)} of {recipe.epochs}.")
        if len(history) == recipe.epochs:
            trainer.open_stages(range(recipe.freeze_stages, len(trainer.stages)))  # as it ended
            return Run(model, history, cost, logits_of(model, val.images))

    done, steps = len(history) * steps_per_epoch, recipe.epochs * steps_per_epoch
    with tqdm(
        desc=label,
        initial=done,
        total=steps,
        bar_format=BAR,
        disable=not loud,
        mininterval=1,
        smoothing=0,  # or the time left would jump after each validation
    ) as bar:
        for epoch in range(len(history), recipe.epochs):
            with cost.timed():
                train_loss, train_accuracy = train_one_epoch(trainer, train, seed, epoch, bar)
            val_logits = logits_of(model, val.images)
            val_loss, val_accuracy = evaluate(val_logits, val.labels)
            _require_finite(val_loss, recipe)
            history.append(
                {
                    "epoch": epoch + 1,
                    "train_loss": train_loss,
                    "train_accuracy": train_accuracy,
                    "val_loss": val_loss,
                    "val_accuracy": val_accuracy,
                }
            )
            cost.images_seen += len(train)
            cost.trainable_parameters = sum(
                p.numel() for p in model.parameters() if p.requires_grad
            )
            if checkpoint:
                checkpoint.save(trainer, {"history": history, "cost": asdict(cost)})
            if loud:
                bar.write(
                    f"epoch {epoch + 1}/{recipe.epochs}: "
                    f"train loss {train_loss:.3f}, accuracy {train_accuracy:.1%}; "
                    f"validation loss {val_loss:.3f}, accuracy {val_accuracy:.1%}",
                    file=sys.stderr,
                )
    return Run(model, history, cost, val_logits)


def batches(images: int, count: int, seed: int, epoch: int) -> list[tuple[np.ndarray, Tensor]]:
    """An epoch's rows and augmentation draws. They depend on the seed and the epoch alone."""
    random = np.random.default_rng([seed, epoch])
    return [
        (rows, torch.from_numpy(random.random((len(rows), DRAWS), np.float32)))
        for rows in np.array_split(random.permutation(images), count)
    ]


def train_one_epoch(
    trainer: Trainer, train: Store, seed: int, epoch: int, bar: tqdm
) -> tuple[float, float]:
    """Returns the mean loss, with label smoothing, and the accuracy on the augmented batches."""
    recipe = trainer.recipe
    count = recipe.steps_per_epoch(len(train))
    # Seeded afresh each epoch, so that dropout in a resumed run repeats an unbroken run's.
    torch.manual_seed(np.random.SeedSequence([seed, epoch, processes.rank()]).generate_state(1)[0])
    sums = torch.zeros(2, device=trainer.model.device)
    for step, (rows, draws) in enumerate(batches(len(train), count, seed, epoch), epoch * count):
        trainer.open_stages(recipe.stages_at(step, len(train), len(trainer.stages)))
        sums += trainer.step(
            train, rows, draws, schedule(step, recipe.epochs * count, recipe.warmup)
        )
        if step % 50 == 49:  # reading a value makes the host wait for a GPU, so seldom
            _require_finite(processes.total(sums)[0].item(), recipe)
        bar.update()
    loss, accuracy = (processes.total(sums) / len(train)).tolist()
    _require_finite(loss, recipe)
    return loss, accuracy


def evaluate(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The loss, without label smoothing, and the accuracy."""
    loss = nn.functional.cross_entropy(torch.from_numpy(logits).double(), torch.from_numpy(labels))
    return loss.item(), float((logits.argmax(1) == labels).mean())


def _require_finite(loss: float, recipe: Recipe) -> None:
    if not math.isfinite(loss):
        raise CalituneError(
            f"the loss became {loss}, so training stopped. finetune.base_lr ({recipe.base_lr:g}) "
            "is probably too high: try -S finetune.base_lr=auto, or a tenth of this one."
        )
