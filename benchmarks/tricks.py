"""Each speed trick against the stock way. One that gains nothing has to go."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness import fastest, run, show
from calitune.core.dataset import DatasetInfo, Preprocessing
from calitune.network.classifier import Classifier
from calitune.network.cpu_kernels import use_faster_kernels
from calitune.network.device import has_bfloat16
from calitune.network.inference import batch_size, fuse_batchnorm
from calitune.network.params import ModelParams

SIZE = 64
SPARE = "from calitune.core.startup import spare_garbage_collection as spare; spare(); "


def main(scratch: Path) -> None:
    start = partial(run, "python", "-c")
    _compare(
        "importing timm and leaving, with the garbage collector spared",
        lambda: start("import timm"),
        lambda: start(SPARE + "import timm"),
        rounds=3,
    )

    info = DatasetInfo(classes=["a", "b"], preprocessing=Preprocessing(size=SIZE, fit="squash"))
    stock = Classifier.create(ModelParams(weights="random"), info, seed=0)
    stock = stock.to(memory_format=torch.channels_last)
    use_faster_kernels(ours := copy.deepcopy(stock))
    steps = {"a training step of 32": partial(_step, images=32, bfloat16=False)}
    if has_bfloat16(stock.device):
        steps["a training step of 64 in bfloat16"] = partial(_step, images=64, bfloat16=True)
    for name, step in steps.items():
        _compare(f"small maps, {name}", partial(step, stock), partial(step, ours))
    _compare(
        "small maps, inference",
        partial(_infer, fuse_batchnorm(stock)),
        partial(_infer, fuse_batchnorm(ours)),
    )


def _compare(
    what: str, stock: Callable[[], object], ours: Callable[[], object], rounds: int = 10
) -> None:
    before, after = fastest(stock, ours, rounds=rounds)
    show(what, after / before, f"{after:.3f} s against {before:.3f} s", most=0.95)


def _step(model: Classifier, images: int, bfloat16: bool) -> None:
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        logits = model(torch.randint(256, (images, SIZE, SIZE, 3)))
    logits.float().sum().backward()
    model.zero_grad()


@torch.no_grad()
def _infer(model: Classifier) -> None:
    model(torch.randint(256, (batch_size(SIZE, model.device), SIZE, SIZE, 3)))
