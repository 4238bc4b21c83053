"""Images a second, in training and in extracting features, beside a plain loop on this device.

The plain loop has its pictures on the device, reads the last stage alone, neither augments nor
clips, and is not deterministic.
"""

import copy
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from benchmarks.harness import fastest, show
from calitune.core.dataset import DatasetInfo, Preprocessing
from calitune.core.shape import Shape
from calitune.core.split import Split, numbered_rows
from calitune.finetune.loop import train_one_epoch
from calitune.finetune.params import FinetuneParams
from calitune.finetune.recipe import resolve
from calitune.finetune.trainer import Trainer
from calitune.network.classifier import Classifier
from calitune.network.device import choose_device
from calitune.network.feature_cache import frozen_features
from calitune.network.inference import noise
from calitune.network.params import DEFAULT_BACKBONE, RESNET_18, ModelParams

BATCH = 32


def main(scratch: Path) -> None:
    is_cpu = choose_device().type == "cpu"
    for backbone in (RESNET_18, DEFAULT_BACKBONE):
        for side in [64] if is_cpu else [64, 128, 224]:
            _compare(backbone, Shape(side, side), count=BATCH * (6 if is_cpu else 100))


def _compare(backbone: str, size: Shape, count: int) -> None:
    info = DatasetInfo(classes=["a", "b"], preprocessing=Preprocessing(size=size, fit="squash"))
    stock = Classifier.create(ModelParams(backbone=backbone), info, seed=0)
    model = copy.deepcopy(stock).place().rebuilt(features="all")
    split = Split(noise(count, size), np.arange(count) % 2, numbered_rows(count))
    recipe = resolve(FinetuneParams(epochs=1, batch_size=BATCH), model, count, ["mirror"])
    trainer, device = Trainer(copy.deepcopy(model), recipe), model.device

    stock.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(stock.parameters(), 1e-5, fused=True)
    pictures, targets = (
        torch.from_numpy(each).to(device).split(BATCH) for each in (split.batch(), split.targets)
    )

    def plain_epoch() -> float:
        for batch, own in zip(pictures, targets, strict=True):
            with trainer.autocast():
                loss = cross_entropy(stock(batch), own)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()  # waits for a GPU

    @torch.no_grad()
    def plain_features() -> torch.Tensor:
        return torch.cat([stock.backbone(stock.normalised(batch)) for batch in pictures]).cpu()

    for what, plain, ours in [
        ("training", plain_epoch, lambda: train_one_epoch(trainer, split, 0, 0, lambda: None)),
        ("features", plain_features, lambda: frozen_features(model, split.images, None)),
    ]:
        theirs, own = fastest(plain, ours)
        detail = f"{count / own:.0f} against {count / theirs:.0f} images a second on {device}"
        show(f"{what}, {backbone} at {size}", theirs / own, detail, least=0.85)
