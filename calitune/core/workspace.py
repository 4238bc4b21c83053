"""The folder that stages read and write: a project's, or the scratch folder of `calitune.fit`."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from calitune.core import paths
from calitune.core.card import Epoch
from calitune.core.dataset import DatasetInfo
from calitune.core.files import atomic, copy, reading
from calitune.core.outputs import Outputs, load_features
from calitune.core.pool import Pool
from calitune.core.records import read
from calitune.core.split import Split
from calitune.core.task import UNKNOWN


@dataclass(frozen=True)
class Workspace:
    """`workspace / paths.BUNDLE` is a file's place. The defaults are the project that we run in."""

    root: Path = field(default_factory=Path)
    is_project: bool = True
    frame: pd.DataFrame | None = None  # a label table in memory, in place of data.source
    corrections: Path | pd.DataFrame | None = paths.CORRECTIONS
    keeps_caches: bool = True

    def __truediv__(self, path: Path) -> Path:
        return self.root / path

    def between_runs(self, folder: Path) -> Path | None:
        """Where a project keeps a cache or a checkpoint. `fit` keeps none.

        It is no stage's output, which DVC would delete before the stage runs. Under DVC_ROOT it
        also outlives the folder of a temporary or queued experiment.
        """
        is_kept = self.is_project and (self.keeps_caches or folder not in paths.CACHES)
        return self.original / folder if is_kept else None

    @property
    def original(self) -> Path:
        """The project's own folder, also where an experiment runs in a copy of it."""
        return Path(os.environ.get("DVC_ROOT", ""))

    def as_shown(self, path: Path) -> Path:
        """Where the user will find a result: `fit` puts all of them into one folder."""
        return path if self.is_project else Path(path.name)

    def dataset(self) -> DatasetInfo:
        return DatasetInfo.load(self / paths.DATASET)

    def split(self, name: str) -> Split:
        return Split.load(self / paths.store(name))

    def pool(self) -> Pool:
        """The training and validation images, and none that is held out."""
        return Pool.of(self.split("train"), self.split("val"), self.dataset().folds > 0)

    def unlabelled(self) -> Split:
        """The images without a label that may be learnt from. There may be none."""
        return self.split("unlabelled")

    def self_trained(self) -> list[str]:
        """The digests of the unlabelled pictures that were learnt from."""
        with reading(self / paths.GUESSES), np.load(self / paths.GUESSES) as arrays:
            guesses = arrays["guesses"]  # for each of the probe's folds; none if it was off
        if not len(guesses):
            return []
        return list(self.unlabelled().rows["content"][(guesses != UNKNOWN).any(axis=0)])

    def logits(self, regime: str, split: str) -> Outputs:
        return Outputs.load(self / paths.logits(regime, split))

    def features(self, regime: str, split: str, mapped: bool = False) -> np.ndarray:
        return load_features(self / paths.features(regime, split), mapped)

    def fold_features(self, regime: str) -> list[np.ndarray]:
        """The pool's features per fold's model. The probe's folds share a backbone: none."""
        return [] if regime == "probe" else list(self.features(regime, "folds"))

    def history(self) -> list[Epoch]:
        """The fine-tune's epochs. Without any, its files are copies of the probe's."""
        return read(list[Epoch], self / paths.HISTORY)

    def copy_from_probe(self, path_of: Callable[[str], Path]) -> None:
        """Give the fine-tune the probe's file. `path_of` maps a regime to that file."""
        copy(self / path_of("probe"), self / path_of("finetune"))

    def save_logits(self, regime: str, split: str, outputs: Outputs) -> None:
        outputs.save(self / paths.logits(regime, split))

    def save_features(self, regime: str, split: str, features: np.ndarray) -> None:
        with atomic(self / paths.features(regime, split)) as scratch, scratch.open("wb") as file:
            np.save(file, features, allow_pickle=False)
