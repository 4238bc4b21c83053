"""Seconds and memory from the last answer to the next batch, with 4,000 and 40,000 images."""

import csv
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import ENVIRONMENT, run, show

MOST_SECONDS = {4_000: 5, 40_000: 30}
CLASSES, ANSWERS = 10, 200
# A later batch reads only the embedding, whose size depends on neither of these.
QUICK = ("-S", "data.image_size=16", "-S", "model.weights=random")


def main(scratch: Path) -> None:
    for count, most in MOST_SECONDS.items():
        images, project = scratch / f"images{count}", scratch / f"project{count}"
        _write_images(images, count)
        run("calitune", "init", project, "--unlabelled", images, *QUICK)
        first, _, _ = _measure(project, "next", "--count", str(ANSWERS))
        with (project / "next.csv").open(encoding="utf-8-sig", newline="") as file:
            rows = [
                (row["id"], int(Path(row["id"]).stem) % CLASSES) for row in csv.DictReader(file)
            ]
        with (project / "answers.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("id", "new_label"), *rows])
        run("calitune", "label", "--from", "answers.csv", cwd=project)

        seconds, cpu, megabytes = _measure(project, "next")
        detail = f"{cpu:.1f} s of CPU, start-up included; the first batch took {first:.0f} s"
        show(f"seconds for a later `next` with {count:,} images", seconds, detail, most=most)
        show("its peak memory in GB", megabytes / 1000, f"after {ANSWERS} answers", most=2)


def _write_images(folder: Path, count: int) -> None:
    folder.mkdir()
    random = np.random.default_rng(0)
    patterns = random.uniform(50, 200, (CLASSES, 16, 16, 3))
    for number in range(count):
        pixels = random.normal(patterns[number % CLASSES], 40).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.bmp")


def _measure(project: Path, *arguments: str) -> tuple[float, float, float]:
    """A command's seconds, CPU seconds and peak resident megabytes."""
    start = time.perf_counter()
    command, quiet = ["calitune", *arguments], subprocess.DEVNULL
    process = subprocess.Popen(command, cwd=project, env=ENVIRONMENT, stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"`calitune {arguments[0]}` failed")
    seconds = time.perf_counter() - start
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
