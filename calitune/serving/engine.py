"""What prediction needs from a model, whether torch or ONNX Runtime runs it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from calitune.calibration.decisions import Decisions, decide
from calitune.core import progress
from calitune.core.errors import CalituneError
from calitune.records.bundle import Bundle


@dataclass(frozen=True)
class Scored:
    """What a model makes of N pictures, before calibration."""

    logits: np.ndarray  # (N, K)
    distances: np.ndarray  # (N,) from the training images; 0 for a bundle without familiarity

    def decisions(self, bundle: Bundle) -> Decisions:
        return decide(bundle.calibration, bundle.task, self.logits)

    def far(self, bundle: Bundle) -> np.ndarray:
        """(N,) whether each picture lies beyond the bundle's threshold."""
        return self.distances > (bundle.familiarity.threshold if bundle.familiarity else np.inf)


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


def load_engine(path: Path) -> Engine:
    """A folder runs on torch, and an exported file on ONNX Runtime. Only that one is imported."""
    is_graph = path.suffix.lower() == ".onnx" and not path.is_dir()
    try:
        if is_graph:
            from calitune.serving.on_onnx import OnnxEngine

            return OnnxEngine(path)
        from calitune.serving.on_torch import TorchEngine

        return TorchEngine(path)
    except ModuleNotFoundError as error:
        fix = "calitune's `onnx` extra" if is_graph else "all of calitune, or use an exported .onnx"
        raise CalituneError(f"{path} needs {error.name}: install {fix}.") from None
