"""Which way to transfer, given the data and the time: rules of thumb, then measurement."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from calitune.advice.timing import Timing
from calitune.network.classifier import Classifier
from calitune.params.schema import Params
from calitune.records.pool import Pool
from calitune.records.split import Split
from calitune.records.training import FlipTest
from calitune.training.probe import train_probe
from calitune.training.recipe import resolve

Overrides = dict[str, str | int]

STRATEGIES: dict[str, Overrides] = {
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
    overrides: Overrides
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


def estimate_domain(sample: Split, flips: FlipTest) -> tuple[str, str]:
    """Photographs of objects are in colour, look as likely in a mirror, and have an up."""
    if np.ptp(sample.sample(100).batch(), axis=3).mean() < 2:
        return "far", "the images are grey"
    if "mirror" not in flips.safe:
        return "far", "a mirror changes what the images mean"
    if "upside_down" in flips.safe:
        return "far", "the images have no up and down, like views from above or under a microscope"
    return "near", "the images are in colour, survive a mirror and have an up"


def make_plan(
    blank: Classifier,
    params: Params,
    pool: Pool,
    held_out: int,
    domain: str | None,
    budget: float | None,
    startup: float,
) -> Plan:
    """`budget` and `startup`, a stage's time to import and load, are in seconds.

    Of held-out data only the number of images is used, for the time that its logits take.
    """
    quick, images = pool.cut_down(), len(pool.training)
    probe = train_probe(blank, quick, params.model.features)
    reasons = []
    if domain is None:
        domain, why = estimate_domain(quick.split, probe.flips)
        reasons.append(f"The domain looks {domain}: {why}. --domain overrules this estimate.")
    strategy, why = choose_strategy(blank, images, domain, probe.flips, probe.val.targets)
    reasons.append(why)
    if strategy == "scratch":
        probe.model.describe(pretrained=False)

    timing = Timing(probe.model, pool, held_out, startup)
    for candidate in [strategy, *_cheaper_than(strategy)]:
        changes = dict(STRATEGIES[candidate])
        settings = params.finetune.model_copy(update=changes)
        recipe = resolve(settings, probe.model, images, probe.flips.safe, pool.is_cross_validated)
        estimate, epochs = timing.estimate(recipe), recipe.epochs
        while budget is not None and epochs and estimate.total(epochs) > budget:
            epochs -= 1
        if epochs == recipe.epochs:
            break
        if epochs >= (2 if candidate == "partial" else 3):
            changes["epochs"] = epochs
            reasons.append(f"The budget allows {epochs} of {recipe.epochs} epochs.")
            break
        reasons.append(f"The budget leaves too few epochs for a {candidate} run.")
    if budget is not None and estimate.total(epochs) > budget:
        reasons.append("Even the probe is over the budget. A smaller data.image_size is faster.")
    overrides = {f"finetune.{key}": value for key, value in changes.items()}
    if candidate == "scratch":
        overrides["model.weights"] = "random"
    seconds = estimate.training(epochs), estimate.total(epochs)
    return Plan(candidate, domain, reasons, overrides, *seconds)


def choose_strategy(
    model: Classifier, images: int, domain: str, flips: FlipTest, labels: np.ndarray
) -> tuple[str, str]:
    accuracy = flips.accuracy["unflipped"]
    measured = f"A quick probe gets {accuracy:.0%} of validation images right"
    if not model.card.pretrained:
        return "scratch", "model.weights is random, so there is nothing to transfer."
    if accuracy >= 0.99:
        return "probe", f"{measured}, which leaves fine-tuning nothing to gain."
    commonest_share = np.bincount(labels).max() / len(labels)
    if images > 100_000 and accuracy <= commonest_share + 0.02:
        return "scratch", f"{measured}, no better than always naming the commonest class."
    strategy, why = rule_of_thumb(images, domain)
    return strategy, f"{measured}. {why}"


def _cheaper_than(strategy: str) -> Iterator[str]:
    if strategy in ("full", "progressive"):
        yield "partial"
    if strategy != "probe":
        yield "probe"
