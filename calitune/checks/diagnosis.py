"""Diagnose a fine-tune's silent failures, such as feature drift, from validation data."""

from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from calitune.checks.facts import BnCollapse, FeatureDrift, Forgetting
from calitune.checks.stored import Diagnosis, StageDrift
from calitune.core import paths
from calitune.core.card import CARD, Card
from calitune.core.facts import Facts
from calitune.core.outputs import Outputs
from calitune.core.pool import Pool
from calitune.core.records import Settings
from calitune.core.split import Split
from calitune.core.task import Task
from calitune.core.workspace import Workspace
from calitune.evaluation.comparison import compare, compare_models
from calitune.evaluation.facts import BelowProbe
from calitune.evaluation.metrics import main_score
from calitune.evaluation.stored import Training
from calitune.finetune.stored import DIAGNOSED_IMAGES, BatchLosses, Changes
from calitune.probe.ridge import as_head_reads, fresh_probe, gram_matrix

# The thresholds lie between planted faults and healthy runs: docs/results.md has both.
LOWEST_EARLY_SIMILARITY = 0.5
LARGEST_WEIGHT_CHANGE = 0.5
SMALLEST_LOSS_GAP = 0.2


@dataclass(frozen=True)
class SavedResults:
    """What a regime's stage saved beside its weights."""

    card: Card
    features: np.ndarray  # of every row of the pool
    val: Outputs

    @classmethod
    def load(cls, workspace: Workspace, regime: str) -> "SavedResults":
        card = Card.load(workspace / paths.model(regime) / CARD)
        features = workspace.features(regime, "pool", mapped=True)
        return cls(card, features, workspace.logits(regime, "val"))


def diagnose(probe: SavedResults, tuned: SavedResults, changes: Changes, pool: Pool) -> Diagnosis:
    """Compare a fine-tune with the probe that it started from."""
    rows = pool.validation_sample(DIAGNOSED_IMAGES)
    sample, recipe = pool.split.take(rows), tuned.card.training
    before, after = (_by_stage(t.card, t.features[rows]) for t in (probe, tuned))
    similarities = map(similarity, before, after)  # the head has none
    stages = [
        StageDrift(**dict(stage), similarity=alike)
        for stage, alike in zip_longest(changes.stages, similarities)
    ]

    advice = _advice(recipe, changes)
    faults = [_below_probe(probe.val, tuned.val, advice)]
    if probe.card.pretrained:
        old, new = (as_head_reads(t.card, t.features[rows]) for t in (probe, tuned))
        faults.append(_feature_drift(stages, advice))
        faults.append(_forgetting(old, new, sample, probe.val.task, advice))
    if changes.batch_losses:
        faults.append(_bn_collapse(changes.batch_losses, sample))
    findings = [fault.replace(regime="finetune") for fault in faults if fault]
    return Diagnosis(
        recipe=recipe, has_batchnorm=changes.has_batchnorm, stages=stages, findings=findings
    )


def summarise_training(diagnosis: Diagnosis, card: Card, bundled: str) -> Training:
    """What each `auto` came to, and whether the fine-tune failed. `card` is the shipped model's."""
    used = {f"finetune.{key}": value for key, value in diagnosis.recipe.items()}
    faults = [finding.code for finding in diagnosis.findings]
    if diagnosis.recipe and bundled == "probe" and not faults:
        faults = [BelowProbe.own_code()]  # by its NLL
    return Training(
        used=used | {"model.features": card.features, "model.pooling": card.pooling},
        has_batchnorm=diagnosis.has_batchnorm,
        faults=faults,
    )


def _below_probe(probe: Outputs, tuned: Outputs, advice: Settings) -> Facts | None:
    if compare_models(tuned, probe).verdict != "worse":
        return None
    scores = main_score(probe), main_score(tuned)
    return BelowProbe(split="val", task_name=tuned.task.name, scores=scores, advice=advice)


def _feature_drift(stages: list[StageDrift], advice: Settings) -> Facts | None:
    # A healthy fine-tune rewrites the top stages' outputs, so only the early ones can tell.
    for stage in stages[:3]:
        if (alike := stage.similarity) is not None and alike < LOWEST_EARLY_SIMILARITY:
            return FeatureDrift(stage=stage.name, measure="similarity", value=alike, advice=advice)
    for stage in stages[:-1]:
        if (moved := stage.weight_change or 0) > LARGEST_WEIGHT_CHANGE:
            return FeatureDrift(
                stage=stage.name, measure="weight change", value=moved, advice=advice
            )
    return None


def _forgetting(
    before: np.ndarray, after: np.ndarray, sample: Split, task: Task, advice: Settings
) -> Facts | None:
    old, new = (fresh_probe(features, sample, task) for features in (before, after))
    if compare_models(new, old).verdict != "worse":
        return None
    return Forgetting(
        task_name=task.name, before=main_score(old), after=main_score(new), advice=advice
    )


def _bn_collapse(losses: BatchLosses, sample: Split) -> Facts | None:
    running, batched = np.array(losses.running), np.array(losses.batched)
    is_large = running.mean() - batched.mean() >= SMALLEST_LOSS_GAP
    verdict = compare(running, batched, sample.groups, higher_is_better=False).verdict
    if not is_large or verdict != "worse":
        return None
    advice: Settings = {"finetune.bn_policy": losses.safe_policy}
    return BnCollapse(running_loss=running.mean(), batch_loss=batched.mean(), advice=advice)


def _advice(recipe: Settings, changes: Changes) -> Settings:
    """Overrides that undo the likeliest causes or, failing those, lower the learning rate."""
    default = changes.default_recipe
    base_lr, default_lr = recipe["base_lr"], default["base_lr"]
    assert isinstance(base_lr, float) and isinstance(default_lr, float)
    overrides: Settings = {}
    if not 1 / 2 < base_lr / default_lr < 2:
        overrides["base_lr"] = default_lr
    for key in ("lr_scheme", "decay", "bn_policy", "head_init"):
        if recipe[key] != default[key]:
            overrides[key] = default[key]
    if not changes.has_batchnorm:
        overrides.pop("bn_policy", None)
    overrides = overrides or {"base_lr": float(f"{base_lr / 3:.1g}")}
    return {f"finetune.{key}": value for key, value in overrides.items()}


def similarity(before: np.ndarray, after: np.ndarray) -> float:
    """Linear CKA: 1 when `after` is a rotated and scaled `before`, near 0 when unrelated."""
    a, b = gram_matrix(before), gram_matrix(after)
    return float((a * b).sum() / (np.linalg.norm(a) * np.linalg.norm(b) or 1.0))


def _by_stage(card: Card, features: np.ndarray) -> list[np.ndarray]:
    """Features as `Classifier.embed` gives them, cut into each stage's own."""
    return np.split(features.astype(np.float64), np.cumsum(card.widths)[:-1], axis=1)
