"""`prepare` against 0.3.0's `prepare` and `copies`, and the search by look at 100,000 images.

The pictures are simulated. 0.3.0's `copies` gets random features as wide as ResNet-18's.
"""

import io
import shutil
import time
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.sparse import csgraph

from benchmarks.harness import Project, last_release, show
from calitune.core import paths
from calitune.dataset.pixels.identity import SIDE
from calitune.dataset.related.look import look_alikes

CLASSES, FEATURES, RELATIVES, ROUNDS = 10, 512, 500, 3


def main(scratch: Path) -> None:
    release = last_release(scratch)
    for count in (2_700, 27_000):
        source = scratch / f"images{count}"
        for number in range(count):
            (folder := source / f"class{number % CLASSES}").mkdir(parents=True, exist_ok=True)
            _picture(number).save(folder / f"{folder.name}_{number // CLASSES}.jpg")
        compare_stages(scratch / str(count), source, release)
    smaller, larger = map(_search, (25_000, 100_000))
    detail = f"{larger:.1f} s against {smaller:.1f} s of CPU; all pairs would give 16"
    show("time of the search, for four times the images", larger / smaller, detail, most=8)


def compare_stages(folder: Path, source: Path, release: Path) -> None:
    """Each stage runs as a process, without a cache. The best of a few rounds counts."""
    then = Project.create(folder / "then", source, code=release)
    now = Project.create(folder / "now", source)
    rounds = []
    for _ in range(ROUNDS):
        old = _stage(then, "prepare")
        sizes = then.json(str(paths.CENSUS))["images"]
        for split, size in {"pool": sizes["train"] + sizes["val"], "test": sizes["test"]}.items():
            (file := then.root / paths.features("probe", split)).parent.mkdir(
                exist_ok=True, parents=True
            )
            np.save(file, np.random.default_rng(size).random((size, FEATURES), np.float32))
        rounds.append([old + _stage(then, "copies"), _stage(now, "prepare")])
    (before, cpu_before), (after, cpu_after) = np.min(rounds, axis=0)
    detail = (
        f"{after:.1f} s against {before:.1f} s; of CPU, {cpu_after:.1f} against {cpu_before:.1f}"
    )
    show(f"time at {sum(sizes.values()):,} images, of 0.3.0's", after / before, detail, most=1.5)


def _stage(project: Project, name: str) -> np.ndarray:
    """Its seconds on the clock and of CPU."""
    shutil.rmtree(project.root / paths.DECODED, ignore_errors=True)
    done = project.run("python", "-m", f"stages.{name}")
    return np.array([done.seconds, done.cpu_seconds])


def _search(count: int) -> float:
    """Show the recall of darker, recompressed copies, and return the CPU seconds."""
    sketches = np.empty((count, SIDE, SIDE), np.uint8)
    for row in range(count):
        picture = _picture(row % (count - RELATIVES))
        if row >= count - RELATIVES:
            picture.point(lambda level: 0.7 * level).save(file := io.BytesIO(), "JPEG", quality=60)
            picture = Image.open(file)
        small = picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        sketches[row] = np.asarray(small.convert("L"))
    started = time.process_time()
    groups = csgraph.connected_components(look_alikes(sketches, np.arange(count)))[1]
    seconds = time.process_time() - started
    found = (groups[:RELATIVES] == groups[-RELATIVES:]).sum()
    others = count - len(set(groups)) - found
    show(f"recall at {count:,}", found / RELATIVES, f"{others} other links", least=0.95)
    return seconds


def _picture(seed: int) -> Image.Image:
    coarse = np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((64, 64))
