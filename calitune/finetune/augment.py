"""Flips and shifts of whole batches, and the test of which flips keep an image's label."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from calitune.core import progress
from calitune.core.pool import Pool
from calitune.core.task import UNKNOWN
from calitune.network.feature_cache import frozen_features
from calitune.network.inference import logits_from
from calitune.probe.probe import Trained, with_head_for

FLIPS: dict[str, Callable[[Tensor], Tensor]] = {
    "mirror": lambda pictures: pictures.flip(2),
    "upside_down": lambda pictures: pictures.flip(1),
    "transpose": lambda pictures: pictures.transpose(1, 2),
}
DRAWS = len(FLIPS) + 2  # random numbers per picture
FLIP_TEST_IMAGES = 300
SCORE_NAMES = {"single": "accuracy", "multi": "F1"}  # of what `_f1` computes


def augment(pictures: Tensor, draws: Tensor, flips: Sequence[str], shift: float) -> Tensor:
    """Apply each of `flips` to half of the pictures, and shift all by up to `shift` of a side.

    `pictures` are (N, side, side, 3) uint8, on any device. `draws` (N, DRAWS) are uniform in
    [0, 1). The caller draws them, so that they do not depend on which process trains on a picture.
    """
    for column, (name, flip) in enumerate(FLIPS.items()):
        if name in flips:
            pictures = torch.where(
                draws[:, column, None, None, None] < 0.5, flip(pictures), pictures
            )
    side = pictures.shape[1]
    if reach := round(shift * side):
        offsets = (draws[:, -2:] * (2 * reach + 1)).long() - reach
        positions = torch.arange(side, device=pictures.device) + offsets[:, :, None]
        # The edge is repeated: a reflection would show mirrored content where flips are unsafe.
        rows, columns = positions.clamp(0, side - 1).unbind(1)
        each = torch.arange(len(pictures), device=pictures.device)
        pictures = pictures[each[:, None, None], rows[:, :, None], columns[:, None, :]]
    return pictures


def safe_flips(probe: Trained, pool: Pool, cache: Path | None = None) -> list[str]:
    """The flips that keep the probe's out-of-fold score. `cache` keeps the features."""
    rows = pool.validation_sample(FLIP_TEST_IMAGES)
    sample, task = pool.split.take(rows), probe.val.task
    pictures = torch.from_numpy(sample.batch())
    flipped = [picture for flip in FLIPS.values() for picture in flip(pictures).numpy()]
    by_flip = np.split(frozen_features(probe.model, flipped, cache, "flips"), len(FLIPS))

    features = {"unflipped": probe.features[rows]} | dict(zip(FLIPS, by_flip, strict=True))
    logits = {name: np.empty((len(rows), len(task.classes))) for name in features}
    for fold in pool.folds:
        if (own := np.isin(rows, fold.validation)).any():
            model = probe.model
            if pool.is_cross_validated:
                model = with_head_for(model, probe.features, pool.only(fold))
            for name in features:
                logits[name][own] = logits_from(model, features[name][own])

    truth = task.one_hot(sample.targets)
    answers = {name: task.one_hot(task.most_probable(logits[name])) for name in logits}
    safe = [name for name in FLIPS if survives(answers["unflipped"], answers[name], truth)]
    if "transpose" in safe and not {"mirror", "upside_down"} <= set(safe):
        safe.remove("transpose")  # with it, either of the other two yields both
    figures = ", ".join(f"{name} {_f1(given, truth):.0%}" for name, given in answers.items())
    score = SCORE_NAMES[task.name]
    progress.say(f"Validation {score}: {figures}. Safe flips: {', '.join(safe) or 'none'}.")
    return safe


def survives(given: np.ndarray, given_flipped: np.ndarray, truth: np.ndarray) -> bool:
    """Whether a flip keeps 94% of the F1, and a third of each class's recall (b flips to d).

    Each argument is (N, K), with 1 where an image has a class.
    """
    before, after = (((answers == 1) & (truth == 1)).sum(0) for answers in (given, given_flipped))
    ruined = (before >= 8) & (after < before / 3)
    return _f1(given_flipped, truth) >= 0.94 * _f1(given, truth) and not ruined.any()


def _f1(given: np.ndarray, truth: np.ndarray) -> float:
    """Micro-averaged F1 over the known cells. For a single-label task, this is the accuracy."""
    predicted, actual = (given == 1) & (truth != UNKNOWN), truth == 1
    return float(2 * (predicted & actual).sum() / max(1, predicted.sum() + actual.sum()))
