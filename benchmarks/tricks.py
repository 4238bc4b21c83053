"""Each speed trick against the stock way. One that gains nothing has to go."""

import copy
import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path

import timm
import torch

from benchmarks.harness import fastest, run, show
from calitune.core.dataset import DatasetInfo, Preprocessing
from calitune.core.shape import Shape
from calitune.network.backbones.uninitialised import Uninitialised
from calitune.network.classifier import Classifier
from calitune.network.cpu_kernels import has_slow_matrix_products, use_faster_kernels
from calitune.network.device import has_bfloat16
from calitune.network.inference import batch_size, features_of, fuse_batchnorm, noise
from calitune.network.params import RESNET_18, ModelParams

SIZE = Shape(64, 64)
SPARE = "from calitune.core.startup import spare_garbage_collection as spare; spare(); "
KEEP = "from calitune.core.startup import keep_freed_memory as keep; keep(); "
FEATURES = "from benchmarks.tricks import extract_features; extract_features()"
CONVNEXT = "timm:convnext_tiny"


def main(scratch: Path) -> None:
    start = partial(run, "python", "-c")
    _compare(
        "importing timm and leaving, with the garbage collector spared",
        lambda: start("import timm"),
        lambda: start(SPARE + "import timm"),
        rounds=3,
    )

    if platform.libc_ver()[0] == "glibc":
        _compare(
            "starting, and ConvNeXt's features of 1,000 images, with freed memory kept",
            lambda: start(SPARE + FEATURES),
            lambda: start(SPARE + KEEP + FEATURES),
            rounds=2,
        )
    build = partial(timm.create_model, CONVNEXT.removeprefix("timm:"))

    def build_uninitialised() -> None:
        with Uninitialised():
            build()

    _compare("building ConvNeXt without drawing its weights", build, build_uninitialised)
    _kernels("small maps", RESNET_18, helps_inference=True)
    _kernels("depthwise and linear layers", CONVNEXT, has_slow_matrix_products())


def _kernels(name: str, backbone: str, helps_inference: bool) -> None:
    stock = _model(backbone).to(memory_format=torch.channels_last)
    use_faster_kernels(ours := copy.deepcopy(stock))
    steps = {"a training step of 32": partial(_step, images=32, bfloat16=False)}
    if has_bfloat16(stock.device):
        steps["a training step of 64 in bfloat16"] = partial(_step, images=64, bfloat16=True)
    for what, step in steps.items():
        _compare(f"{name}, {what}", partial(step, stock), partial(step, ours))
    if helps_inference:
        before, after = (partial(_infer, fuse_batchnorm(model)) for model in (stock, ours))
        _compare(f"{name}, inference", before, after)


def _model(backbone: str) -> Classifier:
    info = DatasetInfo(classes=["a", "b"], preprocessing=Preprocessing(size=SIZE, fit="squash"))
    return Classifier.create(ModelParams(backbone=backbone, weights="random"), info, seed=0)


def extract_features() -> None:
    features_of(_model(CONVNEXT).place(), noise(1000, SIZE))


def _compare(
    what: str, stock: Callable[[], object], ours: Callable[[], object], rounds: int = 10
) -> None:
    before, after = fastest(stock, ours, rounds=rounds)
    show(what, after / before, f"{after:.3f} s against {before:.3f} s", most=0.95)


def _step(model: Classifier, images: int, bfloat16: bool) -> None:
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        logits = model(torch.randint(256, (images, *SIZE, 3)))
    logits.float().sum().backward()
    model.zero_grad()


@torch.no_grad()
def _infer(model: Classifier) -> None:
    model(torch.randint(256, (batch_size(SIZE, model.device), *SIZE, 3)))
