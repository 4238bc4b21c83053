"""Measures of what training did to a network. They need no held-out data."""

import copy

import numpy as np
import torch

from calitune.core.outputs import Outputs
from calitune.core.split import Split
from calitune.core.task import UNKNOWN, Task
from calitune.finetune.recipe import Recipe
from calitune.network.classifier import Classifier, Part
from calitune.network.device import send
from calitune.probe.logistic import standardisation


def by_stage(model: Classifier, features: np.ndarray) -> list[np.ndarray]:
    """Features as `Classifier.embed` gives them, cut into each stage's own."""
    return np.split(features.astype(np.float64), np.cumsum(model.widths)[:-1], axis=1)


def as_head_reads(model: Classifier, features: np.ndarray, stages: str | None = None) -> np.ndarray:
    """The last stage's features, or all of them standardised. `stages` overrules the model's."""
    if (stages or model.card.features) == "last":
        return features[:, -model.widths[-1] :]
    centre, spread = standardisation(features, model.widths)
    return (features - centre) / spread


def _gram(values: np.ndarray) -> np.ndarray:
    """Of the centred rows, scaled to a mean diagonal of 1; zero where all rows are alike."""
    centred = values - values.mean(0)
    gram = centred @ centred.T
    return gram / (gram.diagonal().mean() or 1.0)


def similarity(before: np.ndarray, after: np.ndarray) -> float:
    """Linear CKA: 1 when `after` is a rotated and scaled `before`, near 0 when unrelated."""
    a, b = _gram(before), _gram(after)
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


def fresh_probe(features: np.ndarray, split: Split, task: Task, penalty: float = 1.0) -> Outputs:
    """Each row's scores from a ridge regression on all rows but itself and those of its group.

    They rank the classes as logits do, and want a temperature before they are probabilities.
    """
    gram = _gram(features.astype(np.float64)) + 1.0  # the constant is an intercept
    cells = task.one_hot(split.targets)
    wanted = np.where(cells == UNKNOWN, 0.0, 2.0 * cells - 1)
    inverse = np.linalg.inv(gram + penalty * np.eye(len(gram)))
    # For ridge regression, the errors of rows that are left out have this closed form.
    weights = inverse @ wanted
    errors = weights / inverse.diagonal()[:, None]
    if (groups := split.groups) is not None:
        for group in np.flatnonzero(np.bincount(groups) > 1):
            rows = np.flatnonzero(groups == group)
            errors[rows] = np.linalg.solve(inverse[np.ix_(rows, rows)], weights[rows])
    return Outputs(wanted - errors, split.targets, split.rows, task)


@torch.no_grad()
def logits_with_batch_statistics(model: Classifier, val: Split, recipe: Recipe) -> np.ndarray:
    """As in training: shuffled batches of its size, each normalised by its own statistics."""
    model = copy.deepcopy(model).eval()  # a copy, since this moves the running statistics
    for norm in model.norms_of(model.stages()[recipe.freeze_stages :]):
        norm.training = True
    logits = np.empty((len(val), len(model.card.classes)))
    order = np.random.default_rng(0).permutation(len(val))
    for rows in np.array_split(order, max(1, len(val) // recipe.batch_size)):
        logits[rows] = model(send(val.batch(rows), model.device)).cpu().numpy()
    return logits
