"""The rate at which each stage, trained alone, starts to make the model worse."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from tqdm import tqdm

from calitune.dataset.store import Store
from calitune.network.classifier import Classifier
from calitune.network.inference import logits_of
from calitune.training.loop import batches, evaluate
from calitune.training.rates import peak_rates
from calitune.training.recipe import Recipe
from calitune.training.start import starting_model
from calitune.training.trainer import Trainer

RATES = np.logspace(-6, 1, 29)  # one step at each, four to a factor of ten
WATCHED_IMAGES = 64


@dataclass(frozen=True)
class StageRange:
    name: str
    planned: float  # its peak rate under the current parameters
    diverges_at: float | None  # None if no rate tried did
    rates: list[float]
    losses: list[float]


def find_ranges(
    probe: Classifier, recipe: Recipe, train: Store, val: Store, seed: int
) -> list[StageRange]:
    """The loss is that of fixed validation images, so a noisy batch cannot pass for divergence."""
    watched = val.sample(WATCHED_IMAGES)
    torch.manual_seed(seed)
    start = starting_model(probe, recipe, train, val)
    planned = peak_rates(start, recipe.lr_scheme, recipe.base_lr, recipe.decay)
    weights = {name: value.clone() for name, value in start.state_dict().items()}
    flat = recipe.model_copy(update={"base_lr": 1.0, "decay": 1.0, "lr_scheme": "stage"})
    steps = batches(len(train), recipe.steps_per_epoch(len(train)), seed, epoch=0)
    ranges = []
    for index, stage in enumerate(tqdm(start.stages(), desc="stages", leave=False)):
        start.load_state_dict(weights)
        trainer = Trainer(start, flat)
        trainer.open_stages(range(index, index + 1))
        losses: list[float] = []
        diverges_at = None
        for step, rate in enumerate(RATES.tolist()):
            start.train()
            trainer.step(train, *steps[step % len(steps)], rate)
            loss, _ = evaluate(logits_of(start, watched.images), watched.labels)
            if math.isfinite(loss):
                losses.append(loss)
            if not math.isfinite(loss) or loss > 1.5 * min(losses) + 0.2:
                diverges_at = rate
                break
        peak = max(planned[name] for name in stage.parameters)
        ranges.append(
            StageRange(stage.name, peak, diverges_at, RATES[: len(losses)].tolist(), losses)
        )
    return ranges
