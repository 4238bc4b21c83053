"""A model's features of a split's images: (N, D) float32, every stage's side by side."""

from pathlib import Path

import numpy as np

from calitune.core.files import atomic
from calitune.records.rows import reading


def save_features(path: Path, features: np.ndarray) -> None:
    with atomic(path) as scratch, scratch.open("wb") as file:
        np.save(file, features, allow_pickle=False)


def load_features(path: Path) -> np.ndarray:
    with reading(path):
        return np.load(path)
