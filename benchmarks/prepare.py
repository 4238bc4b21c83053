"""`prepare` on 12-megapixel JPEGs, against torchvision's ImageFolder with a worker a core."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.harness import fastest, show
from calitune.dataset.params import DataParams
from calitune.dataset.pixels.cache import DecodedCache
from calitune.dataset.pixels.images import thread_count
from calitune.dataset.prepare import prepare

PHOTOGRAPHS = 64
NEW = 3
SIZE = 224


def main(scratch: Path) -> None:
    source = scratch / "photographs"
    megabytes = _write_photographs(source) / PHOTOGRAPHS / 1e6

    params, decoded = DataParams(source=str(source), image_size=SIZE), scratch / "decoded"

    def ours() -> None:
        shutil.rmtree(decoded, ignore_errors=True)
        prepare(params, scratch / "prepared", cache=DecodedCache(decoded))

    def ours_again() -> None:
        for file in sorted(decoded.iterdir())[:NEW]:
            file.unlink()
        prepare(params, scratch / "prepared", cache=DecodedCache(decoded))

    def theirs() -> None:
        steps = transforms.Compose([transforms.Resize((SIZE, SIZE)), transforms.PILToTensor()])
        list(DataLoader(datasets.ImageFolder(source, steps), 8, num_workers=thread_count()))

    our_time, time_again, their_time = fastest(ours, ours_again, theirs)
    detail = f"{our_time:.1f} s against {their_time:.1f} s for {PHOTOGRAPHS} of {megabytes:.1f} MB"
    show("speed", their_time / our_time, detail, least=4)
    detail = f"{time_again:.2f} s against {our_time:.2f} s, with {NEW} new photographs among them"
    show("speed of a second run", our_time / time_again, detail, least=2)


def _write_photographs(folder: Path) -> int:
    """Enlarged photographs with a sensor's grain, without which they would decode too easily."""
    random = np.random.default_rng(0)
    for label, photograph in enumerate(load_sample_images().images):
        large = np.asarray(Image.fromarray(photograph).resize((4000, 3000)))
        grainy = (large + random.normal(0, 3, (3000, 4000, 1))).clip(0, 255).astype(np.uint8)
        (folder / str(label)).mkdir(parents=True)
        for number in range(PHOTOGRAPHS // 2):
            picture = Image.fromarray(np.roll(grainy, 50 * number, axis=1))
            picture.save(folder / str(label) / f"{number}.jpg", quality=90)
    return sum(file.stat().st_size for file in folder.glob("*/*"))
