"""Naming the ways in which a fine-tune fails without an error, from validation data."""

from collections.abc import Iterator

import numpy as np
import torch

from calitune.checks.stored import Diagnosis, StageDrift
from calitune.core.callers import caller
from calitune.core.outputs import Outputs
from calitune.core.pool import Pool
from calitune.core.records import Finding
from calitune.core.split import Split
from calitune.core.task import Task
from calitune.evaluation.comparison import compare, compare_models
from calitune.evaluation.metrics import MAIN_SCORE, main_score
from calitune.finetune import batchnorm
from calitune.finetune.learning_rates import peak_learning_rates
from calitune.finetune.params import FinetuneParams
from calitune.finetune.recipe import Recipe, resolve
from calitune.network.classifier import Classifier, Part
from calitune.network.inference import logits_from
from calitune.network.norms import batch_norms
from calitune.probe.probe import Trained
from calitune.probe.ridge import as_head_reads, fresh_probe, gram_matrix

# Alarms lie between planted faults and healthy runs: docs/results.md has both.
LOWEST_EARLY_SIMILARITY = 0.5
LARGEST_WEIGHT_CHANGE = 0.5
SMALLEST_LOSS_GAP = 0.2
SAMPLE = 512  # validation images


def diagnose(probe: Trained, tuned: Trained, pool: Pool) -> Diagnosis:
    """Compare a fine-tune with the probe that it started from."""
    recipe = Recipe.model_validate(tuned.model.card.training)
    rows = pool.validation_sample(SAMPLE)
    sample = pool.split.take(rows)
    before, after = (_by_stage(t.model, t.features[rows]) for t in (probe, tuned))
    stages = list(_drift(probe.model, tuned.model, recipe, before, after))

    faults = {"below_probe": _below_probe(probe.val, tuned.val)}
    if probe.model.card.pretrained:
        faults["feature_drift"] = _feature_drift(stages)
        old, new = (as_head_reads(t.model, t.features[rows]) for t in (probe, tuned))
        faults["forgetting"] = _forgetting(old, new, sample, probe.val.task)
    advice = dict.fromkeys(faults, _advice(recipe, probe.model, pool))
    if batchnorm.uses_batch_statistics(tuned.model, recipe.policy) and len(sample) > 1:
        faults["bn_collapse"] = _bn_collapse(tuned.model, sample, tuned.features[rows], recipe)
        policy = batchnorm.safe_policy(probe.model.card.pretrained)
        advice["bn_collapse"] = {"finetune.bn_policy": policy}
    findings = [
        Finding(code, "finetune", f"{fault} Try: {caller().trying(advice[code])}")
        for code, fault in faults.items()
        if fault
    ]
    return Diagnosis(
        recipe=recipe.model_dump(),
        has_batchnorm=bool(batch_norms(probe.model)),
        stages=stages,
        findings=findings,
    )


def _drift(
    probe: Classifier,
    model: Classifier,
    recipe: Recipe,
    before: list[np.ndarray],
    after: list[np.ndarray],
) -> Iterator[StageDrift]:
    peaks = peak_learning_rates(model, recipe.lr_scheme, recipe.base_lr, recipe.decay)
    similarities = iter(map(similarity, before, after))  # the head has none
    for index, (old, new) in enumerate(zip(probe.stages(), model.stages(), strict=True)):
        is_frozen = index < recipe.freeze_stages
        yield StageDrift(
            name=new.name,
            rate=0.0 if is_frozen else max(peaks[name] for name in new.parameters),
            similarity=next(similarities, None),
            weight_change=weight_change(old, new),
        )


def _below_probe(probe: Outputs, tuned: Outputs) -> str | None:
    if compare_models(tuned, probe).verdict != "worse":
        return None
    return (
        f"The fine-tune's validation {MAIN_SCORE[tuned.task.name]}, {main_score(tuned):.1%}, is "
        f"below the probe's {main_score(probe):.1%}. The difference is statistically significant."
    )


def _feature_drift(stages: list[StageDrift]) -> str | None:
    # A healthy fine-tune rewrites the top stages' outputs, so only the early ones can tell.
    for stage in stages[:3]:
        if stage.similarity is not None and stage.similarity < LOWEST_EARLY_SIMILARITY:
            return (
                f"The learning rate wrecked pretrained features: the output of {stage.name} has a "
                f"similarity of {stage.similarity:.2f} to what it was (linear CKA, 1 is unchanged)."
            )
    for stage in stages[:-1]:
        if (stage.weight_change or 0) > LARGEST_WEIGHT_CHANGE:
            return (
                f"The learning rate wrecked pretrained features: the weights of {stage.name} "
                f"moved by {stage.weight_change:.1f} times their own size."
            )
    return None


def _forgetting(before: np.ndarray, after: np.ndarray, sample: Split, task: Task) -> str | None:
    old, new = (fresh_probe(features, sample, task) for features in (before, after))
    if compare_models(new, old).verdict != "worse":
        return None
    return (
        "The backbone has lost what it knew: a fresh linear classifier reaches a validation "
        f"{MAIN_SCORE[task.name]} of {main_score(new):.0%} on its features, and of "
        f"{main_score(old):.0%} on the pretrained ones."
    )


def _bn_collapse(
    model: Classifier, sample: Split, features: np.ndarray, recipe: Recipe
) -> str | None:
    nll = model.card.task.nll
    running = nll(logits_from(model, features), sample.targets)
    logits = batchnorm.logits_with_batch_statistics(
        model, sample, recipe.batch_size, recipe.freeze_stages
    )
    batched = nll(logits, sample.targets)
    is_large = running.mean() - batched.mean() >= SMALLEST_LOSS_GAP
    verdict = compare(running, batched, sample.groups, higher_is_better=False).verdict
    if not is_large or verdict != "worse":
        return None
    return (
        f"BatchNorm's running statistics do not fit the data: validation loss is "
        f"{running.mean():.3g} with them, and {batched.mean():.3g} with each batch's own."
    )


def _advice(recipe: Recipe, probe: Classifier, pool: Pool) -> dict[str, object]:
    """Overrides that undo the likeliest causes or, failing those, lower the learning rate."""
    defaults = FinetuneParams(optimizer=recipe.optimizer)
    sound = resolve(defaults, probe, len(pool.training), [], pool.is_cross_validated)
    changes: dict[str, object] = {}
    if not 1 / 2 < recipe.base_lr / sound.base_lr < 2:
        changes["base_lr"] = sound.base_lr
    for key in ("lr_scheme", "decay", "bn_policy", "head_init"):
        if getattr(recipe, key) != getattr(sound, key):
            changes[key] = getattr(sound, key)
    if not batch_norms(probe):
        changes.pop("bn_policy", None)
    changes = changes or {"base_lr": float(f"{recipe.base_lr / 3:.1g}")}
    return {f"finetune.{key}": value for key, value in changes.items()}


def similarity(before: np.ndarray, after: np.ndarray) -> float:
    """Linear CKA: 1 when `after` is a rotated and scaled `before`, near 0 when unrelated."""
    a, b = gram_matrix(before), gram_matrix(after)
    return float((a * b).sum() / (np.linalg.norm(a) * np.linalg.norm(b) or 1.0))


def weight_change(before: Part, after: Part) -> float | None:
    """The distance that a stage's weight matrices moved, relative to their size."""
    names = [name for name, p in before.parameters.items() if p.ndim > 1]
    if not names or any(name not in after.parameters for name in names):
        return None
    pairs = [(before.parameters[name].detach(), after.parameters[name].detach()) for name in names]
    moved = np.linalg.norm([torch.dist(old, new).item() for old, new in pairs])
    size = np.linalg.norm([old.norm().item() for old, _ in pairs])
    change = float(moved / (size or 1.0))
    return change if np.isfinite(change) else None


def _by_stage(model: Classifier, features: np.ndarray) -> list[np.ndarray]:
    """Features as `Classifier.embed` gives them, cut into each stage's own."""
    return np.split(features.astype(np.float64), np.cumsum(model.widths)[:-1], axis=1)
