"""The path of `logits` and `predict`, against eager `model.eval()` without gradients.

Each side has a process of its own, since calitune's also changes how memory is allocated.
"""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from calitune.dataset.store import DatasetInfo, Preprocessing

from benchmarks.harness import fastest, show
from calitune.network.classifier import Classifier
from calitune.network.device import choose_device, place, tune_process
from calitune.network.inference import accelerated, logits_of
from calitune.params.model import ModelParams

IMAGES = {64: 1024, 224: 100}
EAGER_BATCH = {64: 64, 224: 16}
MARKS = {64: 1.5, 224: 1.3}


def main(scratch: Path) -> None:
    with (
        ProcessPoolExecutor(1, get_context("spawn")) as plain,
        ProcessPoolExecutor(1, get_context("spawn"), tune_process) as tuned,
    ):
        for size, count in IMAGES.items():
            works = [
                lambda size=size: plain.submit(_logits, size, eager=True).result(),
                lambda size=size: tuned.submit(_logits, size, eager=False).result(),
            ]
            expected, got = (work() for work in works)
            theirs, ours = fastest(*works, rounds=5)
            detail = f"{count / ours:.0f} against {count / theirs:.0f} images a second"
            show(f"speed at {size} px", theirs / ours, detail, least=MARKS[size])
            show("largest difference", np.abs(got - expected).max(), "in any logit", most=1e-3)


@torch.no_grad()
def _logits(size: int, eager: bool) -> np.ndarray:
    return _prepared(size, eager)()


@cache
def _prepared(size: int, eager: bool) -> Callable[[], np.ndarray]:
    info = DatasetInfo(list("0123456789"), Preprocessing(size, "squash"))
    model = Classifier.create(ModelParams(), info, seed=0)
    for parameter in model.head.parameters():
        torch.nn.init.normal_(parameter)  # logits as large as a confident model's
    images = np.random.default_rng(0).integers(256, size=(IMAGES[size], size, size, 3), dtype="u1")
    if not eager:
        fast = accelerated(place(model))
        return lambda: logits_of(fast, images)
    pixels = torch.from_numpy(images).to(model.to(choose_device()).device)
    inputs = ((pixels - model.mean) / model.std).permute(0, 3, 1, 2).contiguous()
    batches = inputs.split(EAGER_BATCH[size])
    return lambda: torch.cat([model.head(model.backbone(x)) for x in batches]).cpu().numpy()
