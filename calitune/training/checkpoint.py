"""The state after each epoch, so that a killed fine-tune goes on where it stopped."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open

from calitune.core.files import atomic, sha256
from calitune.network.classifier import serialise
from calitune.training import processes
from calitune.training.trainer import Trainer

PACKAGE = Path(__file__).parents[1]


def fingerprint(inputs: Iterable[Path], settings: Any) -> str:
    """A name for everything that decides the result: files, settings and code."""
    files = [file for path in inputs for file in (path, *sorted(path.glob("*"))) if file.is_file()]
    for package in ("network", "training"):
        files += sorted((PACKAGE / package).rglob("*.py"))
    everything = (settings, torch.__version__, processes.count(), [*map(sha256, files)])
    return hashlib.sha256(repr(everything).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    def save(self, trainer: Trainer, progress: dict[str, Any]) -> None:
        if not processes.is_first():
            return
        tensors = {f"model/{name}": value for name, value in trainer.model.state_dict().items()}
        for name, parameter in trainer.model.named_parameters():
            for key, value in trainer.optimizer.state.get(parameter, {}).items():
                tensors[f"{key}/{name}"] = value
        with atomic(self.path) as scratch:
            scratch.write_bytes(serialise(tensors, {"progress": json.dumps(progress)}))

    def restore(self, trainer: Trainer) -> dict[str, Any] | None:
        """Load the model and the optimizer's state. Returns the progress saved with them."""
        try:
            file = safe_open(self.path, "pt")
        except (FileNotFoundError, SafetensorError):
            return None
        parameters = dict(trainer.model.named_parameters())
        weights = {}
        with file:
            for entry in file.keys():  # noqa: SIM118
                (key, name), value = entry.split("/"), file.get_tensor(entry)
                if key == "model":
                    weights[name] = value
                    continue
                # Fused optimizers need their state in the parameter's own memory layout.
                like = parameters[name] if value.ndim else parameters[name].new_empty(())
                trainer.optimizer.state[parameters[name]][key] = torch.empty_like(like).copy_(value)
            trainer.model.load_state_dict(weights)
            return json.loads(file.metadata()["progress"])


@contextmanager
def checkpoint_in(folder: Path, name: str) -> Iterator[Checkpoint]:
    """A checkpoint that is deleted once the block has succeeded.

    Queued experiments with the same inputs have the same name, so they take turns.
    """
    checkpoint = Checkpoint(folder / f"{name}.safetensors")
    if not processes.is_first():
        processes.wait_for_all()
        yield checkpoint
        return
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".gitignore").write_text("*\n")
    with FileLock(folder / f"{name}.lock"):
        processes.wait_for_all()
        yield checkpoint
        checkpoint.path.unlink(missing_ok=True)
