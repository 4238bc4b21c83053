"""A model's uncalibrated outputs on one split: all that calibration and reports need."""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from calitune.core.files import atomic


@dataclass(frozen=True)
class Logits:
    logits: np.ndarray  # (N, K)
    labels: np.ndarray  # (N,) indices into `classes`
    classes: np.ndarray  # (K,) text
    ids: np.ndarray  # (N,) text
    groups: np.ndarray | None = None  # (N,) integers; rows of one group are not independent

    def save(self, path: Path) -> None:
        arrays = {name: array for name, array in vars(self).items() if array is not None}
        with atomic(path) as scratch, scratch.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Logits":
        with np.load(path) as arrays:
            return cls(**{f.name: arrays[f.name] for f in fields(cls) if f.name in arrays})
