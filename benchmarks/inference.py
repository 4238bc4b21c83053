"""The path of `logits` and `predict`, against eager `model.eval()` without gradients."""

import copy
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import fastest, show
from calitune.core.dataset import DatasetInfo, Preprocessing
from calitune.core.shape import Shape
from calitune.network.classifier import Classifier
from calitune.network.device import choose_device
from calitune.network.inference import fuse_batchnorm, logits_of
from calitune.network.params import ModelParams


def main(scratch: Path) -> None:
    _compare(size=64, count=1024, eager_batch=64, least=1.5)
    _compare(size=224, count=100, eager_batch=16, least=1.3)


@torch.no_grad()
def _compare(size: int, count: int, eager_batch: int, least: float) -> None:
    preprocessing = Preprocessing(size=Shape.of(size), fit="squash")
    info = DatasetInfo(classes=list("0123456789"), preprocessing=preprocessing)
    model = Classifier.create(ModelParams(), info, seed=0)
    for parameter in model.head.parameters():
        torch.nn.init.normal_(parameter)  # logits as large as a confident model's
    fast = fuse_batchnorm(copy.deepcopy(model).place())
    images = np.random.default_rng(0).integers(256, size=(count, size, size, 3), dtype=np.uint8)
    pixels = torch.from_numpy(images).to(model.to(choose_device()).device)
    batches = model.normalised(pixels).contiguous().split(eager_batch)

    def eager() -> np.ndarray:
        return torch.cat([model.head(model.backbone(batch)) for batch in batches]).cpu().numpy()

    difference = np.abs(logits_of(fast, images) - eager()).max()
    theirs, ours = fastest(eager, lambda: logits_of(fast, images), rounds=5)
    detail = f"{count / ours:.0f} against {count / theirs:.0f} images a second"
    show(f"speed at {size} px", theirs / ours, detail, least=least)
    show("largest difference", difference, "in any logit", most=1e-3)
