"""Peak memory of `calitune predict` with ten times the images, in an .npz file and in a folder."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import ENVIRONMENT, run, show

SMALL, LARGE = 100, 1000  # images
SIDE = 512
TINY = {
    "model.backbone": "timm:test_resnet",
    "model.weights": "random",
    "data.image_size": 32,
    "finetune.epochs": 0,
}


def main(scratch: Path) -> None:
    random = np.random.default_rng(0)
    noise = random.integers(256, size=(60, 32, 32, 3), dtype=np.uint8)
    np.savez(scratch / "train.npz", images=noise, labels=np.arange(60) % 2)
    # In a process of its own, since a child's peak starts from its parent's.
    fit = f"import sys, calitune; calitune.fit(sys.argv[1], out=sys.argv[2], params={TINY})"
    run(sys.executable, "-c", fit, scratch / "train.npz", scratch / "fitted")

    picture = Image.fromarray(noise[0]).resize((SIDE, SIDE))
    for count in (SMALL, LARGE):
        images = np.broadcast_to(np.asarray(picture), (count, SIDE, SIDE, 3))
        np.savez(scratch / f"{count}.npz", images=images)
        (scratch / str(count)).mkdir()
        for number in range(count):
            picture.save(scratch / f"{count}/{number}.jpg")
    for kind, suffix in {"an .npz file": ".npz", "a folder": ""}.items():
        small, large = (_peak(scratch, f"{count}{suffix}") for count in (SMALL, LARGE))
        detail = f"{large:.0f} MB for {LARGE:,} images, {small:.0f} MB for {SMALL:,}"
        show(f"growth of memory on {kind}", large / small, detail, most=1.1)


def _peak(scratch: Path, source: str) -> float:
    """Resident megabytes, mapped files included, as Linux counts them."""
    bundle, table = scratch / "fitted/bundle", scratch / "out.csv"
    command = ["calitune", "predict", str(bundle), str(scratch / source), "--out", str(table)]
    process = subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"predicting {source} failed")
    return usage.ru_maxrss * 1024 / 1e6
