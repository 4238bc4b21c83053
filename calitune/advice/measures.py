"""Measures of what training did to a network. They need no held-out data."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from calitune.dataset.store import Store
from calitune.network.classifier import Classifier, Part
from calitune.network.device import send
from calitune.network.inference import in_batches
from calitune.network.norms import batch_norms


@dataclass(frozen=True)
class Activations:
    stages: list[np.ndarray]  # for each stage of the backbone (N, channels), averaged over space
    features: np.ndarray  # (N, D)
    logits: np.ndarray  # (N, K)


def activations(model: Classifier, images: np.ndarray) -> Activations:
    """A stage's output is that of the last module to finish whose parameters are all its own."""
    stages = model.stages()[:-1]
    latest: dict[int, Tensor] = {}
    widths: list[int] = []

    def keep(index: int) -> Callable[..., None]:
        def hook(_module: nn.Module, _inputs: object, output: object) -> None:
            output = output[0] if isinstance(output, tuple) else output
            if isinstance(output, Tensor):
                latest[index] = output

        return hook

    def everything(pictures: Tensor) -> Tensor:
        features = model.features(pictures)
        parts = [*(_pooled(latest[i]) for i in range(len(stages))), features, model.head(features)]
        widths[:] = [part.shape[1] for part in parts]
        return torch.cat(parts, dim=1)

    stage_of = {id(p): i for i, stage in enumerate(stages) for p in stage.parameters.values()}
    with ExitStack() as hooks:
        for module in model.eval().backbone.modules():
            if len(owners := {stage_of[id(p)] for p in module.parameters()}) == 1:
                hooks.enter_context(module.register_forward_hook(keep(owners.pop())))
        joined = in_batches(everything, images, model.device)
    *outputs, features, logits = np.split(joined.astype(np.float64), np.cumsum(widths)[:-1], axis=1)
    return Activations(outputs, features, logits)


def _pooled(output: Tensor) -> Tensor:
    if output.ndim == 4:
        channels_first = output.shape[2] == output.shape[3]
        return output.mean((2, 3) if channels_first else (1, 2))
    return output.mean(1) if output.ndim == 3 else output


def _gram(values: np.ndarray) -> np.ndarray:
    """Of the centred rows, scaled to a mean diagonal of 1; zero where all rows are alike."""
    centred = np.nan_to_num(values, posinf=0, neginf=0)
    centred = centred - centred.mean(0)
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
    change = float(moved / (np.linalg.norm([old.norm().item() for old, _ in pairs]) or 1.0))
    return change if np.isfinite(change) else None


def fresh_probe_hits(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Whether a ridge classifier fitted on all other rows gets each row right (leave-one-out)."""
    gram = _gram(features) + 1.0  # the constant is an intercept
    targets = np.eye(labels.max() + 1)[labels]
    inverse = np.linalg.inv(gram + np.eye(len(gram)))
    left_out = targets - inverse @ targets / inverse.diagonal()[:, None]
    return left_out.argmax(1) == labels


@torch.no_grad()
def logits_with_batch_statistics(model: Classifier, val: Store, batch: int) -> np.ndarray:
    """As in training: shuffled batches of its size, each normalised by its own statistics."""
    model = copy.deepcopy(model).train()  # a copy, since this moves the running statistics
    updating = [norm for norm in batch_norms(model).values() if norm.training]
    model.eval()
    for norm in updating:
        norm.training = True
    logits = np.empty((len(val), len(model.card.classes)))
    order = np.random.default_rng(0).permutation(len(val))
    for rows in np.array_split(order, max(1, len(val) // batch)):
        logits[rows] = model(send(val.images[rows], model.device)).cpu().numpy()
    return logits
