"""Checkpoints, so that a killed fine-tune resumes where it stopped."""

import hashlib
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from pydantic import Field
from safetensors import SafetensorError, safe_open
from torch import Tensor

from calitune.core import paths, progress
from calitune.core.card import Cost, Epoch
from calitune.core.files import atomic, ignore_itself
from calitune.core.fingerprints import code_digest, source_digest
from calitune.core.pool import Pool
from calitune.core.records import Record
from calitune.finetune import processes
from calitune.network.classifier import Classifier, serialise
from calitune.network.feature_cache import weights_digest

OWN_CODE = ("core", "pipeline", "network", "probe", "finetune")  # as dvc.yaml lists them
SCRIPT = paths.TEMPLATE / "stages/finetune.py"
LIBRARIES = ("torch", "torchvision", "timm", "transformers", "numpy", "scikit-learn")

Tensors = dict[str, Tensor]


class TrainingProgress(Record):
    """How far one run of the loop has come."""

    epochs: int = 0
    history: list[Epoch] = Field(default=[])  # empty for a run without validation rows
    cost: Cost = Cost()


def fingerprint(probe: Classifier, pool: Pool, settings: object) -> str:
    """A digest of everything that affects the result: data, probe, settings and code."""
    digest = hashlib.sha256()
    start, code = (probe.card, weights_digest(probe)), code_digest(OWN_CODE, LIBRARIES)
    digest.update(
        repr((settings, start, code, source_digest([SCRIPT]), processes.count())).encode()
    )
    rows = (part for fold in pool.folds for part in (fold.training, fold.validation))
    for array in (*pool.split.images, pool.split.targets, *rows):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:24]


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    def of_fold(self, number: int) -> "Checkpoint":
        return Checkpoint(self.path.with_stem(f"{self.path.stem}-fold{number}"))

    def save(self, tensors: Tensors, done: TrainingProgress) -> None:
        if not processes.is_first():
            return
        text = json.dumps(done.model_dump())
        with atomic(self.path) as scratch:
            metadata = {"done": text, "checksum": _checksum(tensors, text)}
            scratch.write_bytes(serialise(tensors, metadata))

    def load(self) -> tuple[Tensors, TrainingProgress] | None:
        """None where nothing was saved, or where what was saved is damaged."""
        if not self.path.exists():
            return None
        try:
            with safe_open(self.path, "pt") as file:
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
                metadata = file.metadata() or {}
        except SafetensorError:
            tensors, metadata = {}, {}
        # safetensors checks only its header, so a block of zeros would pass for weights.
        if metadata.get("checksum") != _checksum(tensors, metadata.get("done", "")):
            progress.say(f"The checkpoint {self.path} is damaged, so that run starts again.")
            return None
        return tensors, TrainingProgress(**json.loads(metadata["done"]))


def _checksum(tensors: Tensors, text: str) -> str:
    checksum = zlib.crc32(repr((text, sorted(tensors))).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].detach().cpu().contiguous().numpy().data, checksum)
    return str(checksum)


@contextmanager
def checkpoint_in(folder: Path, name: str) -> Iterator[Checkpoint]:
    """A checkpoint that is deleted, with its folds', once the block has succeeded.

    Queued experiments with the same inputs have the same name, so a lock runs them one by one.
    """
    is_first = processes.is_first()
    if is_first:
        folder.mkdir(parents=True, exist_ok=True)
        ignore_itself(folder)
    with FileLock(folder / f"{name}.lock") if is_first else nullcontext():
        processes.wait_for_all()
        yield Checkpoint(folder / f"{name}.safetensors")
        processes.wait_for_all()
        if is_first:
            for path in folder.glob(f"{name}*.safetensors"):
                path.unlink()
