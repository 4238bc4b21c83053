"""What prediction needs from a model, whether torch or ONNX Runtime runs it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from calitune.bundle import Bundle
from calitune.core import progress
from calitune.decisions.decide import Decisions, decide
from calitune.familiarity.mahalanobis import Novelty, joined


@dataclass(frozen=True)
class Scored:
    """A model's uncalibrated logits and Mahalanobis distances for N pictures."""

    logits: np.ndarray  # (N, K)
    novelty: Novelty[np.ndarray]  # 0 where the bundle does not measure it

    def decisions(self, bundle: Bundle) -> Decisions:
        return decide(bundle.calibration, bundle.task, self.logits)


class Engine(Protocol):
    bundle: Bundle
    batch_size: int
    has_gradients: bool  # and so heatmaps

    def score(self, pictures: np.ndarray) -> Scored: ...

    def heat(self, pictures: np.ndarray, labels: np.ndarray) -> np.ndarray: ...


def batches_of(pictures: Sequence[np.ndarray] | np.ndarray, size: int) -> Iterator[np.ndarray]:
    starts = range(0, len(pictures), size)
    for start in progress.track(starts, "predicting", len(starts)):
        yield np.asarray(pictures[start : start + size])


def scores_of(engine: Engine, pictures: Sequence[np.ndarray] | np.ndarray) -> Scored:
    """Score any number of pictures, a batch at a time."""
    parts = [engine.score(batch) for batch in batches_of(pictures, engine.batch_size)]
    logits = np.concatenate([part.logits for part in parts])
    return Scored(logits, joined([part.novelty for part in parts]))
