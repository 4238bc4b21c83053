"""The linear probe: one pass over the images, then a head solved on their features."""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from calitune.core import paths, progress
from calitune.core.card import Cost
from calitune.core.errors import CalituneError
from calitune.core.outputs import Outputs
from calitune.core.pool import Pool
from calitune.core.progress import Stopwatch
from calitune.core.workspace import Workspace
from calitune.network.classifier import Classifier
from calitune.network.device import with_gradients
from calitune.network.feature_cache import frozen_features
from calitune.network.heads import Standardise
from calitune.probe.logistic import (
    FIRST_TRIED,
    Head,
    Solver,
    Validated,
    best_penalty,
    standardisation,
)

# The standard deviation of the head's standardised inputs. Adam moves every weight by about the
# learning rate, so at a deviation of 1 a rate that suits the backbone would destabilise the head.
DEVIATION = 0.3


@dataclass(frozen=True)
class Trained:
    model: Classifier
    features: np.ndarray  # the model's own, of every row of the pool
    val: Outputs  # out of fold under cross-validation

    def save(self, workspace: Workspace, regime: str) -> None:
        self.model.save(workspace / paths.model(regime))
        workspace.save_features(regime, "pool", self.features)
        workspace.save_logits(regime, "val", self.val)

    @staticmethod
    def load(workspace: Workspace, regime: str) -> "Trained":
        model = Classifier.load(workspace / paths.model(regime)).place()
        features = workspace.features(regime, "pool")
        return Trained(model, features, workspace.logits(regime, "val"))


@dataclass(frozen=True)
class Probe(Trained):
    out_of_fold: Outputs  # of every row of the pool, for the audit of the labels
    cost: Cost


@with_gradients()
def train_probe(
    blank: Classifier, pool: Pool, stages: str, cache: Path | None = None, pooling: str = "mean"
) -> Probe:
    """The best linear head for `blank`'s backbone, under `model.features` and `model.pooling`."""
    stopwatch = Stopwatch()
    with stopwatch.running():
        blank = blank if pooling == "mean" else blank.rebuilt(pooling="mean_max")
        features = pool_features(blank, pool, cache, stopwatch)
        model, features, validated = solve_probe(blank, features, pool, stages, pooling == "auto")
    cost = Cost(
        seconds=stopwatch.seconds,
        trainable_parameters=sum(p.numel() for p in model.head.parameters()),
        images_seen=len(pool.training),
        device=model.device.type,
    )
    out_of_fold = validated.outputs
    if len(out_of_fold) < len(pool.split):
        inputs, penalty = head_inputs(model, features), [validated.inverse_penalty]
        out_of_fold = best_penalty(inputs, pool.audited(), model.card.task, penalty).outputs
    return Probe(model, features, validated.outputs, out_of_fold, cost)


def pool_features(
    model: Classifier, pool: Pool, cache: Path | None = None, stopwatch: Stopwatch | None = None
) -> np.ndarray:
    features = frozen_features(model, pool.split.images, cache, stopwatch=stopwatch)
    if not np.isfinite(features).all():
        raise CalituneError("the backbone's features are not finite: check model.weights.")
    return features


def solve_probe(
    blank: Classifier, features: np.ndarray, pool: Pool, stages: str, tries_mean: bool = False
) -> tuple[Classifier, np.ndarray, Validated]:
    """Fit the head, and give its model's own features. Validation NLL selects C and each `auto`.

    With `tries_mean`, `blank` pools by mean and maximum, and the mean alone is tried too.
    """
    choices = ["last", "all"] if stages == "auto" else [stages]
    candidates = dict.fromkeys(choices, (blank, features))
    if tries_mean:
        plain = blank.rebuilt(pooling="mean")
        starts = np.cumsum([0, *blank.widths[:-1]])
        means = features[:, np.r_[*map(slice, starts, starts + plain.widths)]]
        candidates = {f"{choice} mean": (plain, means) for choice in choices}
        candidates[f"{choices[-1]} mean_max"] = blank, features
    tried, first = {}, FIRST_TRIED
    for name, (model, own) in candidates.items():
        model = _on_stages(model, name.split()[0], own[pool.training])
        best = best_penalty(head_inputs(model, own), pool, model.card.task, first=first)
        tried[name], first = (model, own, best), best.inverse_penalty
    model, own, best = min(tried.values(), key=lambda trial: trial[2].nll)
    if len(tried) > 1:
        losses = ", ".join(f"{name} {trial.nll:.3f}" for name, (*_, trial) in tried.items())
        chosen = f"features={model.card.features}" + f", pooling={model.card.pooling}" * tries_mean
        progress.say(f"auto: {chosen} (validation NLL: {losses})")
    model.update_card(training={"inverse_penalty": best.inverse_penalty})
    if pool.is_cross_validated:
        return with_head_for(model, own, pool), own, best
    return _with_head(model, best.heads[0]), own, best


def with_head_for(probe: Classifier, features: np.ndarray, pool: Pool) -> Classifier:
    """`probe` with its head solved again, at its own penalty, on the pool's training rows alone."""
    inverse_penalty = probe.card.training["inverse_penalty"]
    assert isinstance(inverse_penalty, float)
    inputs, targets = head_inputs(probe, features[pool.training]), pool.split.targets[pool.training]
    return _with_head(probe, Solver(inputs, targets, probe.card.task).solve(inverse_penalty))


def with_head_on_features(probe: Classifier, head: Head) -> Classifier:
    """`probe` with a head that was solved on its features before their standardisation."""
    if isinstance(scaling := probe.standardise, Standardise):
        centre, spread = scaling.centre.cpu().numpy(), scaling.spread.cpu().numpy()
        head = Head(head.weight * spread, head.logits(centre))
    return _with_head(probe, head)


def head_inputs(model: Classifier, features: np.ndarray) -> np.ndarray:
    return model.head_input(torch.from_numpy(features).to(model.device)).cpu().numpy()


def _on_stages(blank: Classifier, stages: str, training_features: np.ndarray) -> Classifier:
    """A classifier whose head reads these backbone stages."""
    model = blank.rebuilt(features=stages, head_width=0, head_dropout=0.0)
    if not model.card.is_plain:
        both = standardisation(training_features, model.widths)
        centre, spread = (torch.from_numpy(each[-model.width :]) for each in both)
        model.standardise.load_state_dict({"centre": centre, "spread": spread / DEVIATION})
    return model


def _with_head(model: Classifier, head: Head) -> Classifier:
    model = copy.deepcopy(model)
    weight, bias = torch.from_numpy(head.weight), torch.from_numpy(head.bias)
    model.head.load_state_dict({"weight": weight, "bias": bias})
    return model
