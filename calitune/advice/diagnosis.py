"""Naming the ways in which a fine-tune fails without an error, from validation data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_softmax

from calitune.dataset.store import Store
from calitune.network.classifier import Classifier
from calitune.network.norms import batch_norms
from calitune.params.finetune import FinetuneParams
from calitune.records.findings import Finding
from calitune.training import measures
from calitune.training.loop import Run
from calitune.training.rates import peak_rates
from calitune.training.recipe import Recipe, resolve

# Alarms lie between planted faults and healthy runs: docs/diagnosis.md has both.
LOWEST_EARLY_SIMILARITY = 0.5
LARGEST_WEIGHT_CHANGE = 0.5
STANDARD_ERRORS = 2.0
SMALLEST_LOSS_GAP = 0.2


@dataclass(frozen=True)
class StageDrift:
    name: str
    rate: float
    similarity: float | None
    weight_change: float | None


@dataclass(frozen=True)
class Diagnosis:
    recipe: dict[str, Any]
    stages: list[StageDrift]
    findings: list[Finding]


def diagnose(
    probe: Classifier, probe_mistakes: list[int], run: Run, recipe: Recipe, val: Store
) -> Diagnosis:
    """Compare `run` with the probe that it started from, and the rows of `val` that it missed."""
    if not run.history:
        return Diagnosis(recipe.model_dump(), [], [])
    # A pass costs a quarter of training on as many images, and there are at most three.
    sample = val.sample(min(512, max(48, run.cost.images_seen // 20)))
    before, after = (measures.activations(model, sample.images) for model in (probe, run.model))
    stages = list(_drift(probe, run.model, recipe, before, after))
    probe_hits = ~np.isin(np.arange(len(val)), probe_mistakes)
    faults = {"below_probe": _below_probe(probe_hits, run.val_logits.argmax(1) == val.labels)}
    if probe.card.pretrained:
        faults["feature_drift"] = _feature_drift(stages)
        faults["forgetting"] = _forgetting(before, after, sample.labels)
    advice = dict.fromkeys(faults, _advice(recipe, probe, run.cost.images_seen // recipe.epochs))
    if recipe.bn_policy == "train" and batch_norms(run.model) and len(sample) > 1:
        faults["bn_collapse"] = _bn_collapse(run.model, sample, after.logits, recipe.batch_size)
        policy = "frozen_stats" if probe.card.pretrained else "groupnorm"
        advice["bn_collapse"] = f"-S finetune.bn_policy={policy}"
    findings = [
        Finding(code, "finetune", f"{fault} Try: dvc exp run {advice[code]}")
        for code, fault in faults.items()
        if fault
    ]
    return Diagnosis(recipe.model_dump(), stages, findings)


def _drift(
    probe: Classifier,
    model: Classifier,
    recipe: Recipe,
    before: measures.Activations,
    after: measures.Activations,
) -> Iterator[StageDrift]:
    rates = peak_rates(model, recipe.lr_scheme, recipe.base_lr, recipe.decay)
    similarities = [*map(measures.similarity, before.stages, after.stages), None]
    for index, (old, new) in enumerate(zip(probe.stages(), model.stages(), strict=True)):
        rate = max(rates[name] for name in new.parameters) * (index >= recipe.freeze_stages)
        yield StageDrift(new.name, rate, similarities[index], measures.weight_change(old, new))


def _clearly_positive(differences: np.ndarray) -> bool:
    """A paired test: the mean difference is more than noise."""
    return bool(differences.mean() > STANDARD_ERRORS * differences.std() / len(differences) ** 0.5)


def _below_probe(probe_hits: np.ndarray, hits: np.ndarray) -> str | None:
    if not _clearly_positive(probe_hits.astype(float) - hits):
        return None
    return (
        f"The fine-tune's validation accuracy, {hits.mean():.1%}, is below the probe's "
        f"{probe_hits.mean():.1%} by more than noise."
    )


def _feature_drift(stages: list[StageDrift]) -> str | None:
    # A healthy fine-tune rewrites the top stages' outputs, so only the early ones can tell.
    for stage in stages[:3]:
        if stage.similarity is not None and stage.similarity < LOWEST_EARLY_SIMILARITY:
            return (
                f"The rate wrecked pretrained features: the output of {stage.name} has a "
                f"similarity of {stage.similarity:.2f} to what it was (linear CKA, 1 is unchanged)."
            )
    for stage in stages[:-1]:
        if (stage.weight_change or 0) > LARGEST_WEIGHT_CHANGE:
            return (
                f"The rate wrecked pretrained features: the weights of {stage.name} moved by "
                f"{stage.weight_change:.1f} times their own size."
            )
    return None


def _forgetting(
    before: measures.Activations, after: measures.Activations, labels: np.ndarray
) -> str | None:
    old, new = (measures.fresh_probe_hits(a.features, labels) for a in (before, after))
    if not _clearly_positive(old.astype(float) - new):
        return None
    return (
        f"The backbone has lost what it knew: a fresh linear classifier gets {new.mean():.0%} "
        f"of validation images right on its features, and {old.mean():.0%} on the pretrained ones."
    )


def _bn_collapse(model: Classifier, val: Store, logits: np.ndarray, batch: int) -> str | None:
    running, batched = (
        -log_softmax(values, axis=1)[np.arange(len(val)), val.labels]
        for values in (logits, measures.logits_with_batch_statistics(model, val, batch))
    )
    if running.mean() - batched.mean() < SMALLEST_LOSS_GAP or not _clearly_positive(
        running - batched
    ):
        return None
    return (
        f"BatchNorm's running statistics do not fit the data: validation loss is "
        f"{running.mean():.3g} with them, and {batched.mean():.3g} with each batch's own."
    )


def _advice(recipe: Recipe, probe: Classifier, images: int) -> str:
    """Overrides that undo the likeliest causes or, where all is as `auto` has it, a lower rate."""
    sound = resolve(FinetuneParams(optimizer=recipe.optimizer), probe, images, [])
    changes: dict[str, object] = {}
    if not 1 / 2 < recipe.base_lr / sound.base_lr < 2:
        changes["base_lr"] = sound.base_lr
    for key in ("lr_scheme", "decay", "bn_policy", "head_init"):
        if getattr(recipe, key) != getattr(sound, key):
            changes[key] = getattr(sound, key)
    changes = changes or {"base_lr": f"{recipe.base_lr / 3:.1g}"}
    return " ".join(f"-S finetune.{key}={value}" for key, value in changes.items())
