"""A model's uncalibrated logits on a split: all that calibration and evaluation need."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from calitune.core.files import atomic, reading
from calitune.core.split import Labelled, join_rows, rows_from
from calitune.core.task import Task, task_named


@dataclass(frozen=True)
class Outputs(Labelled):
    logits: np.ndarray  # (N, K)
    targets: np.ndarray
    rows: pd.DataFrame
    task: Task

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.classes

    def least_nll(self) -> float:
        """The mean NLL at the best of a grid of temperatures: for ranking trials, in any task."""
        return float(
            min(self.nll(temperature).mean() for temperature in np.geomspace(0.05, 20, 121))
        )

    def hits(self) -> np.ndarray:
        return self.task.hits(self.logits, self.targets)

    def nll(self, temperature: float = 1.0) -> np.ndarray:
        return self.task.nll(self.logits, self.targets, temperature)

    def take(self, indices: np.ndarray) -> "Outputs":
        rows = self.rows.iloc[indices].reset_index(drop=True)
        return Outputs(self.logits[indices], self.targets[indices], rows, self.task)

    @classmethod
    def join(cls, *parts: "Outputs") -> "Outputs":
        logits = np.concatenate([part.logits for part in parts])
        targets = np.concatenate([part.targets for part in parts])
        return cls(logits, targets, join_rows([part.rows for part in parts]), parts[0].task)

    def save(self, path: Path) -> None:
        arrays: Any = {"logits": self.logits, "classes": np.array(self.classes)} | self.row_arrays()
        with atomic(path) as scratch, scratch.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: Path, migrate: Callable[[Any], Any] = dict) -> "Outputs":
        with reading(path), np.load(path) as stored:
            arrays = migrate(stored)
            logits, targets = arrays["logits"], arrays["labels"]
            classes = arrays["classes"].tolist()
            task = task_named("multi" if targets.ndim == 2 else "single", classes)
            if logits.shape != (len(targets), len(task.classes)):
                raise ValueError("its logits do not fit its labels and classes")
            if not np.isfinite(logits).all():
                raise ValueError("its logits are not all finite")
            return cls(logits, targets, rows_from(arrays), task)


def load_features(path: Path, mapped: bool = False) -> np.ndarray:
    """With `mapped`, the array is a read-only memory map."""
    with reading(path):
        return np.asarray(np.load(path, mmap_mode="r" if mapped else None))
