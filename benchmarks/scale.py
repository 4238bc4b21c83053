"""Time and memory of every stage with ten times the images, and array files of several GB.

The backbone is tiny, so that the cost of handling images is not hidden behind the network's.
"""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from sklearn.datasets import load_digits

from benchmarks.harness import ENVIRONMENT, Project, show, write_rows

START_UP, SMALL, LARGE = 60, 2000, 20_000  # images
SIDE = 224
SETTINGS = ("model.backbone=timm:test_resnet", "model.weights=random", "finetune.epochs=1")
STAGES = (
    *("prepare", "probe", "audit", "finetune", "diagnose", "logits probe", "logits finetune"),
    *("copies", "calibrate probe", "calibrate finetune", "bundle", "evaluate", "report"),
)


def main(scratch: Path) -> None:
    _write_images(scratch / "images")
    # `auto` would change the recipe with the number of images.
    fixed = ("finetune.batch_size=32", "finetune.bn_policy=train")
    project = Project.create(scratch / "project", scratch / "images", *SETTINGS, *fixed)
    seconds, memory = {}, {}
    for count in (START_UP, SMALL, LARGE):
        project.set(f"data.table={count}.csv")
        costs = [_watch(project, stage) for stage in STAGES]
        seconds[count], memory[count] = np.array(costs).T

    small, large = ((seconds[n] - seconds[START_UP]).sum() / (n - START_UP) for n in (SMALL, LARGE))
    detail = f"{1000 * large:.1f} ms with {LARGE:,} images, {1000 * small:.1f} ms with {SMALL:,}"
    show("time an image, start-up aside", large / small, detail, most=1.2)
    growth, store = memory[LARGE] - memory[SMALL], (LARGE - SMALL) * 3 * SIDE**2
    detail = f"{growth.max() / 1e6:.0f} MB in {STAGES[growth.argmax()]}, of {store / 1e9:.1f} GB"
    show("growth of anonymous memory, of the arrays'", growth.max() / store, detail, most=0.25)


def _watch(project: Project, stage: str) -> tuple[float, int]:
    """Seconds, and the peak of memory that no file backs."""
    start, peak = time.perf_counter(), 0
    log = project.root / "log.txt"
    with log.open("w") as file:
        command = [sys.executable, "-m", *f"stages.{stage}".split()]
        process = psutil.Popen(
            command, cwd=project.root, env=ENVIRONMENT, stdout=file, stderr=subprocess.STDOUT
        )
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.05)
    if process.returncode:
        sys.exit(log.read_text())
    return time.perf_counter() - start, peak


def _write_images(folder: Path) -> None:
    """Tinted, noisy digits, so that no two are copies."""
    folder.mkdir()
    digits, random = load_digits(), np.random.default_rng(0)
    splits, rows = ["train"] * 4 + ["val", "test"], []
    order = np.argsort(digits.target, kind="stable")
    by_class = np.split(digits.images[order], np.cumsum(np.bincount(digits.target))[:-1])
    for number in range(LARGE):
        label = number % 10
        pixels = 12 * random.choice(by_class[label])[..., None] + random.integers(
            60, size=(8, 8, 3)
        )
        Image.fromarray(pixels.astype(np.uint8)).resize((SIDE, SIDE)).save(folder / f"{number}.jpg")
        rows.append((f"{number}.jpg", label, splits[number // 10 % len(splits)]))
    for count in (START_UP, SMALL, LARGE):
        write_rows(folder / f"{count}.csv", rows[:count])
