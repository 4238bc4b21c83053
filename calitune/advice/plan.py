"""Which way to transfer, given the data and the time: rules of thumb, then measurement."""

import copy
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from calitune.dataset.store import Store
from calitune.network.classifier import Classifier
from calitune.network.inference import accelerated, batch_size, logits_of
from calitune.params.finetune import FinetuneParams
from calitune.training.loop import batches
from calitune.training.probe import FLIP_TEST_IMAGES, FlipTest, fit_probe, quick_sample, try_flips
from calitune.training.recipe import Recipe, resolve
from calitune.training.start import REFITTING
from calitune.training.trainer import Trainer

STRATEGIES: dict[str, dict[str, Any]] = {
    "probe": {"epochs": 0},
    "partial": {"freeze_stages": 2, "unfreeze": "all"},
    "progressive": {"freeze_stages": 0, "unfreeze": "progressive", "bn_policy": "frozen_stats"},
    "full": {"freeze_stages": 0, "unfreeze": "all"},
    "scratch": {"freeze_stages": 0, "unfreeze": "all"},
}


@dataclass(frozen=True)
class Plan:
    strategy: str
    domain: str
    reasons: list[str]
    overrides: dict[str, Any]
    training_seconds: float  # as `seconds` in the fine-tune's cost.json
    total_seconds: float  # the whole run, from prepared data


def rule_of_thumb(images: int, domain: str) -> tuple[str, str]:
    size = f"{images:,} training images"
    if images > 100_000 and domain == "far":
        return "full", f"{size} can train every layer. Compare with -S model.weights=random."
    if images >= 10_000:
        return "full", f"{size} can train every layer."
    if images >= 1000 and domain == "far":
        return "full", f"Far from photographs every layer must adapt, and {size} allow it."
    if images >= 1000:
        return "partial", f"Near photographs the early layers fit, and {size} can train the rest."
    if domain == "far":
        return "progressive", f"Every layer must adapt, but {size} call for doing it gently."
    return "probe", f"Near photographs, {size} are too few to improve on pretrained features."


def estimate_domain(sample: Store, flips: FlipTest) -> tuple[str, str]:
    """Photographs of objects are in colour, look as likely in a mirror, and have an up."""
    if np.ptp(sample.images[:100], axis=3).mean() < 2:
        return "far", "the images are grey"
    if "mirror" not in flips.safe:
        return "far", "a mirror changes what the images mean"
    if "upside_down" in flips.safe:
        return "far", "the images have no up and down, like views from above or under a microscope"
    return "near", "the images are in colour, survive a mirror and have an up"


def make_plan(
    model: Classifier,
    params: FinetuneParams,
    train: Store,
    val: Store,
    held_out: int,
    domain: str | None,
    budget: float | None,
    startup: float,
) -> Plan:
    """`budget` and `startup`, a stage's time to import and load, are in seconds.

    Of held-out data only the number of images is used, for the time that its logits take.
    """
    sample, val_sample = quick_sample(train), val.sample(FLIP_TEST_IMAGES)
    fit_probe(model, sample, val_sample)
    flips = try_flips(model, val_sample)
    reasons = []
    if domain is None:
        domain, why = estimate_domain(sample, flips)
        reasons.append(f"The domain looks {domain}: {why}. --domain overrules this estimate.")
    strategy, why = choose_strategy(model, len(train), domain, flips, val_sample.labels)
    reasons.append(why)

    pictures = sample.images[: batch_size(sample.images.shape[1], model.device)]
    inference = _seconds(partial(logits_of, accelerated(model), pictures)) / len(pictures)
    passes = len(train) + 4 * len(val_sample) + 3 * len(val) + 2 * held_out
    # Four stages import torch; the five that do not, and DVC, take about as long as two more.
    fixed = 6 * startup + inference * passes
    if strategy == "scratch":
        model.describe(pretrained=False)

    for candidate in [strategy, *_cheaper_than(strategy)]:
        changes = dict(STRATEGIES[candidate])
        recipe = resolve(params.model_copy(update=changes), model, len(train), flips.safe)
        epoch = _epoch_seconds(model, recipe, sample, len(train))
        if recipe.epochs and recipe.head_init == "probe" and recipe.bn_policy in REFITTING:
            epoch += inference * (len(train) + len(val)) / recipe.epochs
        with_validation = epoch + inference * len(val)
        epochs = recipe.epochs
        if budget is not None and fixed + epochs * with_validation > budget and epochs:
            epochs = changes["epochs"] = int((budget - fixed) / with_validation)
            if epochs < (2 if candidate == "partial" else 3):
                reasons.append(f"The budget leaves too few epochs for a {candidate} run.")
                continue
            reasons.append(f"The budget allows {epochs} of {recipe.epochs} epochs.")
        break
    total = fixed + epochs * with_validation
    if budget is not None and total > budget:
        reasons.append("Even the probe is over the budget. A smaller data.image_size is faster.")
    overrides = {f"finetune.{key}": value for key, value in changes.items()}
    plan = Plan(candidate, domain, reasons, overrides, epochs * epoch, total)
    if candidate == "scratch":
        return replace(plan, overrides=overrides | {"model.weights": "random"})
    return plan


def choose_strategy(
    model: Classifier, images: int, domain: str, flips: FlipTest, labels: np.ndarray
) -> tuple[str, str]:
    accuracy = flips.accuracy["unflipped"]
    measured = f"A quick probe gets {accuracy:.0%} of validation images right"
    if not model.card.pretrained:
        return "scratch", "model.weights is random, so there is nothing to transfer."
    if accuracy >= 0.99:
        return "probe", f"{measured}, which leaves fine-tuning nothing to gain."
    if images > 100_000 and accuracy <= np.bincount(labels).max() / len(labels) + 0.02:
        return "scratch", f"{measured}, no better than always naming the commonest class."
    strategy, why = rule_of_thumb(images, domain)
    return strategy, f"{measured}. {why}"


def _cheaper_than(strategy: str) -> Iterator[str]:
    if strategy in ("full", "progressive"):
        yield "partial"
    if strategy != "probe":
        yield "probe"


def _epoch_seconds(model: Classifier, recipe: Recipe, sample: Store, images: int) -> float:
    """The mean over the run, from real steps with each set of stages that the run will train."""
    if not recipe.epochs:
        return 0.0
    count = recipe.steps_per_epoch(images)
    rows, draws = batches(images, count, seed=0, epoch=0)[0]
    trainer = Trainer(copy.deepcopy(model), recipe)
    phases = Counter(
        recipe.stages_at(s, images, len(trainer.stages)) for s in range(recipe.epochs * count)
    )
    seconds = 0.0
    for stages, steps in phases.items():
        trainer.open_stages(stages)
        step = partial(trainer.step, sample, rows % len(sample), draws, rate_factor=0.0)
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
