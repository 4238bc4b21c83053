"""What prediction needs from a model, whether torch or ONNX Runtime runs it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from calitune.calibration.bundle import Bundle
from calitune.calibration.decisions import Decisions, decide
from calitune.core import progress


@dataclass(frozen=True)
class Scored:
    """What a model makes of N pictures, before calibration."""

    logits: np.ndarray  # (N, K)
    distances: np.ndarray  # (N,) from the training images; 0 for a bundle without familiarity

    def decisions(self, bundle: Bundle) -> Decisions:
        return decide(bundle.calibration, bundle.task, self.logits)

    def far(self, bundle: Bundle) -> np.ndarray:
        """(N,) whether each picture lies beyond the bundle's threshold."""
        return self.distances > bundle.unfamiliar_distance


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
    """Of any number of pictures, a batch at a time."""
    parts = [engine.score(batch) for batch in batches_of(pictures, engine.batch_size)]
    logits, distances = zip(*((part.logits, part.distances) for part in parts), strict=True)
    return Scored(np.concatenate(logits), np.concatenate(distances))
