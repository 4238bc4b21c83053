"""How long a run will take on this machine, from a few real steps."""

import copy
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from calitune.network.classifier import Classifier
from calitune.network.device import seeded
from calitune.network.inference import batch_size, folded, logits_of
from calitune.records.pool import Pool
from calitune.training.augment import FLIPS
from calitune.training.flips import FLIP_TEST_IMAGES
from calitune.training.loop import batches
from calitune.training.recipe import Recipe
from calitune.training.start import REFITTING
from calitune.training.trainer import Trainer

# In start-ups of a stage that imports torch. The stages that do not, and DVC, add up to two.
PROBE_STARTUPS = 2 + 2  # probe and logits
FINETUNE_STARTUPS = 3  # finetune, diagnose and logits


@dataclass(frozen=True)
class Estimate:
    """In seconds, for any number of epochs."""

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
        return self.probe + self.overhead + self.training(epochs) + epochs * self.validation


class Timing:
    def __init__(self, model: Classifier, pool: Pool, held_out: int, startup: float) -> None:
        self.model, self.pool, self.held_out, self.startup = model, pool, held_out, startup
        pictures = pool.split.images[: batch_size(len(pool.split.images[0]), model.device)]
        self.an_image = _seconds(partial(logits_of, folded(model), pictures)) / len(pictures)

    def estimate(self, recipe: Recipe) -> Estimate:
        pool = self.pool
        pool_pass = self.an_image * len(pool.split)
        held_out_pass = self.an_image * self.held_out
        flip_test = self.an_image * len(FLIPS) * min(len(pool.validation), FLIP_TEST_IMAGES)
        refits = recipe.head_init == "probe" and recipe.bn_policy in REFITTING
        return Estimate(
            probe=PROBE_STARTUPS * self.startup + pool_pass + flip_test + held_out_pass,
            overhead=FINETUNE_STARTUPS * self.startup + pool_pass + held_out_pass,
            refitting=pool_pass if refits else 0.0,
            epoch=self._epoch(recipe) if recipe.epochs else 0.0,
            validation=self.an_image * len(pool.validation),
            folds=len(pool.folds) if pool.is_cross_validated else 0,
            most_fold_epochs=recipe.fold_epochs,
        )

    def _epoch(self, recipe: Recipe) -> float:
        """The mean over the run, from real steps with each set of stages that it will train."""
        images = len(self.pool.training)
        count = recipe.steps_per_epoch(images)
        rows, draws = batches(images, count, seed=0, epoch=0)[0]
        trainer = Trainer(copy.deepcopy(self.model), recipe)
        all_steps = range(recipe.epochs * count)
        phases = Counter(recipe.stages_at(step, images, len(trainer.stages)) for step in all_steps)
        seconds = 0.0
        with seeded(0):
            for stages, steps in phases.items():
                trainer.open_stages(stages)
                step = partial(trainer.step, self.pool.split, rows, draws, rate_factor=0.0)
                seconds += steps * _seconds(step, at_least=4 / len(phases))
        return seconds / recipe.epochs


def _seconds(work: Callable[[], object], at_least: float = 1.0) -> float:
    work()  # the first call allocates, and picks kernels
    times: list[float] = []
    while len(times) < 3 or sum(times) < at_least:
        start = time.perf_counter()
        if isinstance(result := work(), torch.Tensor):
            result.cpu()  # waits for a GPU
        times.append(time.perf_counter() - start)
    return statistics.median(times)
