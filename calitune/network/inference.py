"""Running a model over many pictures: no dropout, no batch statistics, no augmentation."""

import copy
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from tqdm import trange

from calitune.network import winograd
from calitune.network.classifier import Classifier
from calitune.network.device import send
from calitune.network.norms import activation_of


def batch_size(side: int, device: torch.device) -> int:
    """On a CPU, about as many pixels as keep the activations in cache."""
    pixels = 2**19 if device.type == "cpu" else 2**22
    return max(4, min(512, pixels // side**2))


@torch.no_grad()
def in_batches(
    function: Callable[[Tensor], Tensor],
    images: np.ndarray,
    device: torch.device,
    label: str | None = None,
) -> np.ndarray:
    """`function` of all `images`, row by row. A `label` asks for a progress bar."""
    step = batch_size(images.shape[1], device)
    result = np.empty(0)
    for start in trange(0, len(images), step, desc=label, disable=not label, delay=5, leave=False):
        values = function(send(images[start : start + step], device)).float().cpu().numpy()
        if start == 0:
            result = np.empty((len(images), *values.shape[1:]), np.float32)
        result[start : start + step] = values
    return result


def logits_of(model: Classifier, images: np.ndarray, label: str | None = None) -> np.ndarray:
    return in_batches(model.eval(), images, model.device, label)


@torch.no_grad()
def accelerated(model: Classifier) -> Classifier:
    """For inference alone: a copy with BatchNorm folded away, and with faster convolutions.

    A norm folds into the convolution before it. Pairs are found by watching one forward pass, so
    this needs no knowledge of the architecture. Folding is wrong where a convolution's output has
    a second reader; the copy then disagrees with `model`, and `model` itself is returned.
    """
    side = model.card.backbone.size
    noise = torch.randint(256, (2, side, side, 3), generator=torch.Generator().manual_seed(0))
    noise = noise.to(model.device)
    outputs: list[tuple[Tensor, str]] = []
    pairs: dict[str, str] = {}
    sides: dict[str, int] = {}  # of the maps of convolutions that suit Winograd's method

    def watch(name: str, layer: nn.Module, x: Tensor, y: Tensor) -> None:
        if isinstance(layer, nn.Conv2d):
            outputs.append((y, name))
            if winograd.suits(layer, x):
                sides[name] = x.shape[2]
        else:
            pairs.update({conv: name for output, conv in outputs if output is x})

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
                hooks.enter_context(
                    layer.register_forward_hook(lambda m, x, y, name=name: watch(name, m, x[0], y))
                )
        expected = model.eval().features(noise)
    if not pairs and not sides:
        return model
    fast = copy.deepcopy(model)
    layers: dict = dict(fast.named_modules())
    for conv, norm in pairs.items():
        fast.set_submodule(conv, fuse_conv_bn_eval(layers[conv], layers[norm]))
        fast.set_submodule(norm, activation_of(layers[norm]))
    if not (fast.eval().features(noise) - expected).abs().max() <= 1e-4 * expected.abs().max():
        return model
    layers, count = dict(fast.named_modules()), batch_size(side, model.device)
    for conv, map_side in sides.items():
        fast.set_submodule(conv, winograd.WinogradConv2d(layers[conv], count, map_side))
    return fast
