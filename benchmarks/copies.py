"""The search for copies at 20,000 and 200,000 simulated images: its time, memory and recall."""

import io
import time
import tracemalloc
from pathlib import Path

import numpy as np
from calitune.checks.copies import copied_pairs
from numpy.lib.format import open_memmap
from PIL import Image

from benchmarks.harness import show
from calitune.core.dataset import DatasetInfo, Preprocessing
from calitune.core.pool import Pool
from calitune.core.split import Split, numbered_rows
from calitune.network.classifier import Classifier
from calitune.network.inference import features_of, fuse_batchnorm
from calitune.network.params import ModelParams

SIDE, FEATURES, COPIES = 32, 1024, 500


def main(scratch: Path) -> None:
    peaks = []
    for count in (20_000, 200_000):
        images, features = _simulated(scratch / str(count), count)
        everything = Split(images, np.zeros(count, int), numbered_rows(count))
        ends = [count * 7 // 10, count * 8 // 10]
        train, val, test = map(everything.take, np.split(np.arange(count), ends))
        pool = Pool.of(train, val)
        arguments = pool, features[: len(pool.split)], test, features[len(pool.split) :]

        started = time.process_time()
        found = copied_pairs(*arguments)
        seconds = time.process_time() - started
        passes = seconds / count / _seconds_of_a_pass(images[:1000])
        show(f"time at {count:,}, of one pass of the network", passes, f"{seconds:.1f} s", most=0.5)
        planted = {(row, count - COPIES + row) for row in range(COPIES)}
        recall, others = len(planted & set(found)) / COPIES, len(set(found) - planted)
        show(f"recall at {count:,}", recall, f"{others} other pairs", least=0.95)

        tracemalloc.start()
        copied_pairs(*arguments)
        peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
        tracemalloc.stop()
    detail = f"{peaks[1]:.0f} MB against {peaks[0]:.0f} MB, beside the mapped files"
    show("memory for ten times the images", peaks[1] / peaks[0], detail, most=2)


def _simulated(folder: Path, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Smooth random pictures. The last are JPEGs of the first, with features near theirs."""
    folder.mkdir()
    random = np.random.default_rng(0)
    images = open_memmap(folder / "images.npy", "w+", np.uint8, (count, SIDE, SIDE, 3))
    features = open_memmap(folder / "features.npy", "w+", np.float32, (count, FEATURES))
    for row in range(count - COPIES):
        coarse = Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8))
        images[row] = coarse.resize((SIDE, SIDE))
        features[row] = random.standard_normal(FEATURES, np.float32)
    for row in range(COPIES):
        Image.fromarray(images[row]).save(file := io.BytesIO(), "JPEG", quality=60)
        images[row - COPIES] = Image.open(file)
        features[row - COPIES] = features[row] + 0.7 * random.standard_normal(FEATURES)
    return np.asarray(images), np.asarray(features)


def _seconds_of_a_pass(images: np.ndarray) -> float:
    """CPU seconds per image of ResNet-18's forward pass. A run makes two, and then its epochs."""
    info = DatasetInfo(classes=["a", "b"], preprocessing=Preprocessing(size=SIDE, fit="squash"))
    params = ModelParams(backbone="timm:resnet18", weights="random")
    model = fuse_batchnorm(Classifier.create(params, info, seed=0).place())
    started = time.process_time()
    features_of(model, images)
    return (time.process_time() - started) / len(images)
