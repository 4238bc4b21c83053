"""How long a run will take on this machine, from a few real batches."""

import copy
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from calitune.core.dataset import DatasetInfo
from calitune.core.pool import Pool
from calitune.core.split import Split, numbered_rows
from calitune.finetune.augment import FLIP_TEST_IMAGES, FLIPS
from calitune.finetune.loop import GUESSES_PER_EPOCH, batches
from calitune.finetune.recipe import Recipe
from calitune.finetune.trainer import Trainer
from calitune.network.classifier import Classifier
from calitune.network.device import seeded, with_gradients
from calitune.network.inference import batch_size, features_of, noise
from calitune.network.overlays import MAPS_KEPT

# The fixed cost of a run's seven processes, in start-ups of a stage that imports torch.
PROBE_STARTUPS = 2  # probe, and logits, which serves both models
FINETUNE_STARTUPS = 1  # finetune, which imports torch only if it has epochs
OTHER_STARTUPS = 2.5  # the stages without torch, and DVC, together
# Small parts, for which a typical laptop's figure is good enough.
SECONDS_PER_FEATURE = 1.2e-6  # of one image: solving the heads, and the statistics of the bundle
SECONDS_PER_GUESS = 2e-4  # of one unlabelled image in one fold: its neighbours, and the heads
SECONDS_PER_BYTE = 8e-9  # of the prepared pictures: resizing, writing and hashing
SECONDS_A_FILE = 3e-4  # for DVC to hash a small one
# What training on an image costs, in forward passes, until a real step has been timed.
PASSES_PER_STEP = {"float32": 3.5, "bfloat16": 2.2}
PASSES_PER_HEATMAP = 3


@dataclass(frozen=True)
class Job:
    """What a run has to do, whichever the model."""

    info: DatasetInfo
    pool: Pool
    held_out: int  # of held-out data, only the number of images is used
    startup: float = 0.0  # seconds for a stage to import torch and build a network
    preparing: float = 0.0  # seconds to hash and decode the source, where that is still to come
    unlabelled: int = 0  # images that self-training is tried on; the estimate takes it to be kept


@dataclass(frozen=True)
class Estimate:
    """The parts of a run's time in seconds, which give the total for any number of epochs."""

    probe: float  # a whole run without a fine-tune
    overhead: float  # what a fine-tune of any length adds, outside training
    refitting: float  # of the head, where the BatchNorm policy changes the features
    epoch: float
    validation: float  # after an epoch
    folds: int  # 0 without cross-validation
    most_fold_epochs: int

    def training(self, epochs: int) -> float:
        if not epochs:
            return 0.0
        # Together, the K folds train on each row K - 1 times.
        fold_epochs = max(0, self.folds - 1) * min(epochs, self.most_fold_epochs)
        return (1 + self.folds) * self.refitting + (epochs + fold_epochs) * self.epoch

    def total(self, epochs: int) -> float:
        if not epochs:
            return self.probe
        validations = min(epochs, self.most_fold_epochs) if self.folds else epochs
        return self.probe + self.overhead + self.training(epochs) + validations * self.validation

    def epochs_within(self, seconds: float, most: int) -> int:
        fitting = [epochs for epochs in range(most + 1) if self.total(epochs) <= seconds]
        return max(fitting, default=0)


@dataclass(frozen=True)
class Speed:
    """The inference speed of one model at one image size."""

    size: int
    an_image: float  # seconds per image of a batched forward pass
    features: int

    @property
    def milliseconds(self) -> float:
        return 1000 * self.an_image

    def at(self, size: int) -> "Speed":
        """The speed extrapolated to another size, taking time to be proportional to pixels."""
        return Speed(size, self.an_image * (size / self.size) ** 2, self.features)

    def estimate(self, job: Job, recipe: Recipe, epoch: float | None = None) -> Estimate:
        """Estimate the run's times. `epoch` is an epoch's measured seconds, if there are any."""
        pool = job.pool
        images = len(pool.split) + job.held_out
        folds = len(pool.folds) if pool.is_cross_validated else 0
        starting = (PROBE_STARTUPS + OTHER_STARTUPS) * job.startup
        storing = SECONDS_PER_BYTE * images * 3 * self.size**2
        solving = SECONDS_PER_FEATURE * self.features * len(pool.split) * max(1, folds)
        every_image = self.an_image * (images + PASSES_PER_HEATMAP * min(job.held_out, MAPS_KEPT))
        flip_test = self.an_image * len(FLIPS) * min(len(pool.validation), FLIP_TEST_IMAGES)
        refits = recipe.head_init == "probe" and recipe.policy.before_first_step
        if epoch is None:
            epoch = self.an_image * PASSES_PER_STEP[recipe.precision] * len(pool.training)
        self_training = job.unlabelled * (self.an_image + SECONDS_PER_GUESS * (folds + 1))
        epoch *= 1 + min(GUESSES_PER_EPOCH, job.unlabelled) / len(pool.training)
        return Estimate(
            probe=job.preparing + starting + storing + every_image + solving + self_training,
            overhead=FINETUNE_STARTUPS * job.startup + flip_test + every_image,
            refitting=self.an_image * len(pool.split) if refits else 0.0,
            epoch=epoch,
            validation=self.an_image * len(pool.validation),
            folds=folds,
            most_fold_epochs=recipe.fold_epochs,
        )


def time_a_pass(model: Classifier) -> float:
    """The seconds per image of a batched forward pass."""
    size = model.card.backbone.size
    pictures = noise(max(4, batch_size(size, model.device) // 4), size)
    return _seconds(partial(features_of, model, pictures)) / len(pictures)


@with_gradients()
def time_an_epoch(model: Classifier, recipe: Recipe, pool: Pool) -> float:
    """The mean seconds per epoch, from real steps with each set of unfrozen stages."""
    images = len(pool.training)
    count = recipe.steps_per_epoch(images)
    rows, draws = batches(images, count, seed=0, epoch=0)[0]
    pictures = noise(len(rows), model.card.backbone.size)
    batch = Split(pictures, pool.split.targets[rows], numbered_rows(len(rows)))
    trainer = Trainer(copy.deepcopy(model), recipe)
    all_steps = range(recipe.epochs * count)
    phases = Counter(recipe.stages_at(step, images, len(trainer.stages)) for step in all_steps)
    seconds = 0.0
    with seeded(0):
        for stages, steps in phases.items():
            trainer.open_stages(stages)
            step = partial(trainer.step, batch, np.arange(len(rows)), draws, lr_factor=0.0)
            seconds += steps * _seconds(step, at_least=1 / len(phases))
    return seconds / recipe.epochs


def _seconds(work: Callable[[], object], at_least: float = 0.1) -> float:
    work()  # the first call allocates, and picks kernels
    times: list[float] = []
    while sum(times) < at_least:
        start = time.perf_counter()
        if isinstance(result := work(), torch.Tensor):
            result.cpu()  # waits for a GPU
        times.append(time.perf_counter() - start)
    return statistics.median(times)
