"""Measuring what a fine-tune changed, while both networks are loaded, for checks/diagnosis.py."""

from collections.abc import Iterator

import numpy as np
import torch

from calitune.core.pool import Pool
from calitune.finetune import batchnorm
from calitune.finetune.learning_rates import peak_learning_rates
from calitune.finetune.params import FinetuneParams
from calitune.finetune.recipe import Recipe, resolve
from calitune.finetune.stored import DIAGNOSED_IMAGES, BatchLosses, Changes, StageChange
from calitune.network.classifier import Classifier, Part
from calitune.network.inference import logits_from
from calitune.network.norms import batch_norms
from calitune.probe.probe import Trained


def measure_changes(probe: Classifier, tuned: Trained, pool: Pool) -> Changes:
    recipe = Recipe.model_validate(tuned.model.card.training)
    # The default learning rate depends on these, which are no faults in themselves.
    defaults = FinetuneParams(**recipe.model_dump(include={"optimizer", "epochs", "batch_size"}))
    default_recipe = resolve(defaults, probe, len(pool.training), [], pool.is_cross_validated)
    return Changes(
        stages=list(_stage_changes(probe, tuned.model, recipe)),
        default_recipe=default_recipe.model_dump(),
        has_batchnorm=bool(batch_norms(probe)),
        batch_losses=_batch_losses(tuned, recipe, pool),
    )


def _stage_changes(probe: Classifier, model: Classifier, recipe: Recipe) -> Iterator[StageChange]:
    peaks = peak_learning_rates(model, recipe.lr_scheme, recipe.base_lr, recipe.decay)
    for index, (old, new) in enumerate(zip(probe.stages(), model.stages(), strict=True)):
        is_frozen = index < recipe.freeze_stages
        yield StageChange(
            name=new.name,
            rate=0.0 if is_frozen else max(peaks[name] for name in new.parameters),
            weight_change=weight_change(old, new),
        )


def weight_change(before: Part, after: Part) -> float | None:
    """The L2 norm of the change in a stage's weight matrices, over their norm before."""
    names = [name for name, p in before.parameters.items() if p.ndim > 1]
    if not names or any(name not in after.parameters for name in names):
        return None
    pairs = [(before.parameters[name].detach(), after.parameters[name].detach()) for name in names]
    moved = np.linalg.norm([torch.dist(old, new).item() for old, new in pairs])
    size = np.linalg.norm([old.norm().item() for old, _ in pairs])
    change = float(moved / (size or 1.0))
    return change if np.isfinite(change) else None


def _batch_losses(tuned: Trained, recipe: Recipe, pool: Pool) -> BatchLosses | None:
    model, rows = tuned.model, pool.validation_sample(DIAGNOSED_IMAGES)
    if not batchnorm.uses_batch_statistics(model, recipe.policy) or len(rows) < 2:
        return None
    sample, nll = pool.split.take(rows), model.card.task.nll
    logits = batchnorm.logits_with_batch_statistics(
        model, sample, recipe.batch_size, recipe.freeze_stages
    )
    if not np.isfinite(logits).all():
        return None
    return BatchLosses(
        running=nll(logits_from(model, tuned.features[rows]), sample.targets).tolist(),
        batched=nll(logits, sample.targets).tolist(),
        safe_policy=batchnorm.safe_policy(model.card.pretrained),
    )
