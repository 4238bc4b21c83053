"""Every stage's and command's time and memory at 10,000 and 100,000 images of 32 px.

The backbone is tiny, so that what is timed is calitune's own work. The two commands get a fifth as
many images.
"""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import ENVIRONMENT, Project, show
from benchmarks.tables import simulated

STAGES = ("prepare", "probe", "finetune", "logits", "calibrate", "evaluate", "report")
SETTINGS = ("model.backbone=timm:test_resnet", "model.weights=random", "data.image_size=32")
GIGABYTE = 2**30 if sys.platform == "darwin" else 2**20  # in the unit of ru_maxrss


def main(scratch: Path) -> None:
    smaller, larger = (_measure(scratch, count) for count in (10_000, 100_000))
    for name, (seconds, memory) in larger.items():
        detail = f"{seconds:.1f} s of CPU against {smaller[name][0]:.1f} s"
        show(f"{name}, time for ten times the images", seconds / smaller[name][0], detail, most=12)
        show(f"{name}, GB", memory, f"{smaller[name][1]:.1f} GB at 10,000", most=4)


def _measure(scratch: Path, count: int) -> dict[str, tuple[float, float]]:
    source = simulated(scratch / f"{count}.npz", count, classes=10)
    others = simulated(scratch / f"others{count}.npz", count // 5, classes=10)
    project = Project.create(scratch / str(count), source, *SETTINGS, "finetune.epochs=1")
    commands = {name: f"python -m stages.{name}".split() for name in STAGES}
    commands["calitune evaluate"] = ["calitune", "evaluate", "models/bundle", str(others)]
    commands["calitune predict"] = [
        *["calitune", "predict", "--out", "p.csv", "models/bundle"],
        str(others),
    ]
    return {name: _usage(command, project.root) for name, command in commands.items()}


def _usage(command: list[str], root: Path) -> tuple[float, float]:
    """The command's CPU seconds and its peak memory in GB, which counts mapped files too."""
    variables = ENVIRONMENT | {"PYTHONPATH": str(root)}
    with (root / "log").open("wb") as log:
        process = subprocess.Popen(command, cwd=root, env=variables, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"`{' '.join(command)}` failed:\n{(root / 'log').read_text()}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / GIGABYTE
