"""A project as training leaves it, made of simulated logits and pictures."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from calitune.core.logits import Logits
from calitune.dataset.store import IMAGES, ROWS

from calitune.core import paths
from calitune.core.files import write_json

ROOT = Path(__file__).parents[2]
STAGES = ["stem", "layer1", "layer2", "layer3", "layer4", "head"]


def write_project(folder, classes, rows=400, skill=(2.0, 3.0), epochs=3, note=None):
    """`skill` is how far the probe's and the fine-tune's true logits stand out."""
    rng = np.random.default_rng(0)
    classes = np.array(classes)
    counts = {"train": [50] * len(classes)}
    for split in ("val", "test"):
        labels = rng.integers(len(classes), size=rows)
        counts[split] = np.bincount(labels, minlength=len(classes)).tolist()
        ids = np.array([f"private-{split}-{row}.png" for row in range(rows)])
        for regime, lead in zip(paths.REGIMES, skill, strict=True):
            logits = rng.normal(size=(rows, len(classes))) + lead * np.eye(len(classes))[labels]
            path = folder / paths.logits(regime, split)
            Logits(logits.astype(np.float32), labels, classes, ids).save(path)

    store = folder / paths.store("test")
    store.mkdir(parents=True)
    colours = rng.integers(256, size=(rows, 1, 1, 3), dtype=np.uint8)
    np.save(store / IMAGES, np.broadcast_to(colours, (rows, 16, 16, 3)))
    np.savez(store / ROWS, labels=labels, ids=ids)

    census = {"classes": classes.tolist(), "counts": counts, "image_size": 16, "fit": "squash"}
    census |= {
        "grouped": False,
        "skipped": [{"id": note, "reason": "empty"}] if note else [],
        "findings": [{"code": "duplicates", "regime": None, "message": note}] if note else [],
    }
    history = [
        {"epoch": e, "train_loss": 2 / e, "train_accuracy": 1 - 0.4 / e}
        | {"val_loss": 1.5 / e, "val_accuracy": 0.95 - 0.3 / e}
        for e in range(1, epochs + 1)
    ]
    stages = [
        {"name": name, "rate": 1e-4 * i, "similarity": 1 - i / 10, "weight_change": i / 50}
        for i, name in enumerate(STAGES)
    ]
    stages[-1] |= {"similarity": None, "weight_change": None}
    diagnosis = {"recipe": {"epochs": epochs, "base_lr": 5e-4}, "stages": stages, "findings": []}
    cost = {"seconds": 12.3, "trainable_parameters": 5130, "images_seen": 2000, "device": "cpu"}
    for path, value in [
        (paths.CENSUS, census),
        (paths.HISTORY, history),
        (paths.DIAGNOSIS, diagnosis),
        *((paths.cost(regime), cost) for regime in paths.REGIMES),
    ]:
        write_json(folder / path, value)
    (folder / paths.PARAMS).write_text("calibration: {resamples: 200}\n")


def run_stages(folder, *stages):
    """Run stages in one process, which must never import torch, and return what they print."""
    script = (
        "import runpy, sys\n"
        "for stage in sys.argv[1:]:\n"
        "    sys.argv = stage.split()\n"
        "    runpy.run_module('stages.' + sys.argv[0], run_name='__main__')\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", "-c", script, *stages],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="session")
def evaluated(tmp_path_factory):
    """Make a project and run it to the report. Gives its folder and what was printed."""

    def make(classes, *, report=True, **options):
        folder = tmp_path_factory.mktemp("project")
        write_project(folder, classes, **options)
        stages = ["calibrate probe", "calibrate finetune", "evaluate"] + ["report"] * report
        return folder, run_stages(folder, *stages)

    return make
