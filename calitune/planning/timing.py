"""What a pixel costs on this machine, from a timed training step and a timed forward pass."""

import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from calitune.core.split import Split, numbered_rows
from calitune.finetune.loop import batches
from calitune.finetune.recipe import Recipe
from calitune.finetune.trainer import Trainer
from calitune.network.classifier import Classifier
from calitune.network.device import exact_kernels, seeded, with_gradients
from calitune.network.inference import batch_size, features_of, fuse_batchnorm, noise

MOST_PIXELS = 2**19  # of a timed step on a CPU, where a larger one only takes longer


@dataclass(frozen=True)
class Speed:
    forward: float  # seconds per pixel of a batched forward pass
    step: float  # what training on a pixel costs, in such passes


def time_a_pass(model: Classifier) -> float:
    """The seconds per pixel of a batched forward pass."""
    pictures = noise(batch_size(model.size, model.device), model.size)
    seconds = _seconds(partial(features_of, fuse_batchnorm(model), pictures))
    return seconds / (len(pictures) * model.size.area)


@with_gradients()
def measure_speed(model: Classifier, recipe: Recipe) -> Speed:
    """Time a real step, with training's kernels. `model` is single-label."""
    count, area = recipe.batch_size, model.size.area
    if model.device.type == "cpu":
        count = max(2, min(count, MOST_PIXELS // area))
    [(rows, draws)] = batches(count, 1, seed=0, epoch=0)
    batch = Split(noise(count, model.size), np.zeros(count, np.int64), numbered_rows(count))
    trainer = Trainer(copy.deepcopy(model), recipe)
    trainer.open_stages(range(recipe.freeze_stages, len(trainer.stages)))
    with seeded(0), exact_kernels(model.device, recipe.deterministic):
        step = _seconds(partial(trainer.step, batch, rows, draws, lr_factor=0.0))
    forward = time_a_pass(model)
    return Speed(forward, step / (count * area) / forward)


def _seconds(work: Callable[[], object], at_least: float = 0.3) -> float:
    def once() -> float:
        start = time.perf_counter()
        if isinstance(result := work(), torch.Tensor):
            result.cpu()  # waits for a GPU
        return time.perf_counter() - start

    once()  # the first call allocates, and picks kernels
    times: list[float] = []
    while sum(times) < at_least:
        times.append(once())
    return statistics.median(times)
