"""Which flips leave the labels as they are, judged by whether the probe's accuracy survives."""

from collections.abc import Callable

import numpy as np

from calitune.core import progress
from calitune.network.classifier import Classifier
from calitune.network.inference import in_batches
from calitune.records.pool import Pool
from calitune.records.training import FlipTest
from calitune.training.augment import FLIPS

FLIP_TEST_IMAGES = 300

# From rows of the pool and features of their pictures, to logits by heads that did not see them.
Classify = Callable[[np.ndarray, np.ndarray], np.ndarray]


def try_flips(model: Classifier, pool: Pool, features: np.ndarray, classify: Classify) -> FlipTest:
    """`features` are those of the pool's pictures as they are."""
    rows = pool.validation_sample(FLIP_TEST_IMAGES)
    sample = pool.split.take(rows)

    def hits_under(name: str) -> np.ndarray:
        if name == "unflipped":
            embedded = features[rows]
        else:
            embedded = in_batches(model, lambda x: model.embed(FLIPS[name](x)), sample.images)
        return model.card.task.hits(classify(rows, embedded), sample.targets)

    hits = {name: hits_under(name) for name in ("unflipped", *FLIPS)}
    safe = [name for name in FLIPS if survives(hits["unflipped"], hits[name], sample.targets)]
    if "transpose" in safe and not {"mirror", "upside_down"} <= set(safe):
        safe.remove("transpose")  # with it, either of the other two yields both
    accuracy = {name: float(right.mean()) for name, right in hits.items()}
    figures = ", ".join(f"{name} {value:.0%}" for name, value in accuracy.items())
    progress.say(f"Validation accuracy: {figures}. Safe flips: {', '.join(safe) or 'none'}.")
    return FlipTest(accuracy=accuracy, safe=safe)


def survives(right: np.ndarray, right_flipped: np.ndarray, labels: np.ndarray) -> bool:
    """Accuracy keeps 94% of itself, and no class is ruined, as b is by d among many letters."""
    before, after = (np.bincount(labels, hits) for hits in (right, right_flipped))
    ruined = (before >= 8) & (after < before / 3)
    return bool(after.sum() >= 0.94 * before.sum() and not ruined.any())
