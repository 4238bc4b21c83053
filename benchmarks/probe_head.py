"""The stage `probe` against 0.3.0's, with many classes and with many images; and its cache's cost.

Both run ConvNeXt at 32 px on simulated pictures, twice. The second run has the features cached.
"""

import shutil
from pathlib import Path

import numpy as np

from benchmarks.harness import REPOSITORY, Project, fastest, last_release, show
from benchmarks.tables import simulated
from calitune.core import paths
from calitune.core.cache import Cache
from calitune.core.digests import content_of
from calitune.core.outputs import Outputs
from calitune.network.params import DEFAULT_BACKBONE


def main(scratch: Path) -> None:
    _cache(scratch / "cache")
    release = last_release(scratch)
    settings = f"model.backbone={DEFAULT_BACKBONE}", "data.image_size=32"
    for classes, count in [(500, 6_000), (10, 20_000)]:
        source, seconds, nll = simulated(scratch / f"{count}.npz", count, classes), [], []
        for code in (release, REPOSITORY):
            project = Project.create(scratch / "project", source, *settings, code=code)
            project.run("python", "-m", "stages.prepare")
            seconds.append([project.run("python", "-m", "stages.probe").seconds for _ in range(2)])
            nll.append(Outputs.load(project.root / paths.logits("probe", "val")).nll().mean())
            shutil.rmtree(project.root)
        print(
            f"  {count:,} images of {classes} classes: validation NLL {nll[1]:.3f}, was "
            f"{nll[0]:.3f}"
        )
        for run, before, after in zip(("first", "second"), *seconds, strict=True):
            detail = f"{after:.1f} s against {before:.1f} s"
            show(f"time of the {run} run, of 0.3.0's", after / before, detail, most=0.5)


def _cache(folder: Path, count: int = 20_000) -> None:
    """A backbone that takes less per image than this is better off without the cache."""
    pictures = np.random.default_rng(0).integers(256, size=(count, 64, 64, 3), dtype=np.uint8)
    cache, features = Cache(folder), bytes(4 * 3000)

    def save() -> None:
        for picture in pictures:
            cache.save(content_of(picture), features)

    saving, loading = fastest(save, lambda: [cache.load(content_of(p)) for p in pictures], rounds=1)
    print(
        f"  the cache, per image: {1e6 * saving / count:.0f} µs to save, "
        f"{1e6 * loading / count:.0f} to load"
    )
