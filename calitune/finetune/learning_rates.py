"""Discriminative learning rates (layer-wise decay), and their schedule over the run."""

import math

from calitune.network.classifier import Classifier

TABLE = [1 / 100, 1 / 100, 1 / 10, 1 / 3, 1, 1]  # stem, four backbone stages, head


def peak_learning_rates(
    model: Classifier, scheme: str, base_lr: float, decay: float
) -> dict[str, float]:
    """Each parameter's learning rate at the top of the schedule."""
    parts = model.layers() if scheme == "layer" else model.stages()
    top = len(parts) - 1
    if scheme == "table":
        factors = [TABLE[0], *TABLE[-top:]]
    elif scheme == "layer":  # the last block shares the head's learning rate
        factors = [decay ** max(0, top - 1 - depth) for depth in range(len(parts))]
    else:
        factors = [decay ** (top - depth) for depth in range(len(parts))]
    return {
        name: base_lr * factor
        for part, factor in zip(parts, factors, strict=True)
        for name in part.parameters
    }


def schedule(step: int, steps: int, warmup: float) -> float:
    """The multiplier of every peak rate at `step`: linear warm-up, then cosine annealing."""
    warmup_steps = int(warmup * steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return 0.5 + 0.5 * math.cos(math.pi * (step - warmup_steps) / (steps - warmup_steps))
