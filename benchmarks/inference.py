"""The path of `logits` and `predict`, against eager `model.eval()` without gradients."""

import copy
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import fastest, show
from calitune.dataset.store import DatasetInfo, Preprocessing
from calitune.network.classifier import Classifier
from calitune.network.device import choose_device, place, tune_process
from calitune.network.inference import accelerated, logits_of
from calitune.params import ModelParams


def main(scratch: Path) -> None:
    tune_process()  # for the peer as well
    _compare(size=64, count=1024, batch=64, mark=1.5)
    _compare(size=224, count=96, batch=16, mark=1.3)


def _compare(size: int, count: int, batch: int, mark: float) -> None:
    info = DatasetInfo(list("0123456789"), Preprocessing(size, "squash"))
    model = Classifier.create(ModelParams(), info, seed=0).to(choose_device())
    for parameter in model.head.parameters():
        torch.nn.init.normal_(parameter)  # logits as large as a confident model's
    fast = accelerated(place(copy.deepcopy(model)))
    images = np.random.default_rng(0).integers(256, size=(count, size, size, 3), dtype=np.uint8)
    pixels = torch.from_numpy(images).to(model.device)
    inputs = ((pixels - model.mean) / model.std).permute(0, 3, 1, 2).contiguous()

    @torch.no_grad()
    def eager() -> np.ndarray:
        return torch.cat([model.head(model.backbone(x)) for x in inputs.split(batch)]).cpu().numpy()

    difference = np.abs(eager() - logits_of(fast, images)).max()
    theirs, ours = fastest(eager, lambda: logits_of(fast, images))
    detail = f"{count / ours:.0f} against {count / theirs:.0f} images a second"
    show(f"speed at {size} px", theirs / ours, detail, least=mark)
    show("largest difference", difference, "in any logit", most=1e-3)
