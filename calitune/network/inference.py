"""Running a model over many pictures: no dropout, no batch statistics, no augmentation."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from calitune.core import progress
from calitune.core.shape import Shape
from calitune.core.split import Pictures
from calitune.network.classifier import Classifier
from calitune.network.device import exact_kernels, send, with_gradients
from calitune.network.norms import activation_of
from calitune.network.taps import hooked

BATCHES_PER_PART = 16


def batch_size(size: Shape, device: torch.device) -> int:
    """Images per inference batch: on a CPU, about as many as keep the activations in cache."""
    pixels = 2**18 if device.type == "cpu" else 2**22
    return max(4, min(512, pixels // size.area))


def noise(count: int, size: Shape) -> np.ndarray:
    """Random pictures, from a fixed seed."""
    return np.random.default_rng(0).integers(256, size=(count, *size, 3), dtype=np.uint8)


def in_batches(
    model: Classifier,
    function: Callable[[Tensor], Tensor],
    images: Pictures,
    label: str | None = None,
) -> np.ndarray:
    """Apply `function` to batches of `images`, with `model` in eval mode. `label` names a bar."""
    result = np.empty(0)
    step = batch_size(model.size, model.device)
    for rows, values in in_parts(model, function, images, step, label):
        if rows.start == 0:
            result = np.empty((len(images), *values.shape[1:]), np.float32)
        result[rows] = values
    return result


def in_parts(
    model: Classifier,
    function: Callable[[Tensor], Tensor],
    images: Pictures,
    step: int,
    label: str | None = None,
) -> Iterator[tuple[slice, np.ndarray]]:
    """As `in_batches`, with batches of `step`, giving each part's rows and values in turn.

    A part has many batches, since copying values from a GPU makes the host wait for it.
    """
    starts = range(0, len(images), step)
    with progress.steps(label, len(starts)) as advance:
        for first in range(0, len(starts), BATCHES_PER_PART):
            part, values = starts[first : first + BATCHES_PER_PART], []
            with _evaluating(model):
                for start in part:
                    pictures = send(np.asarray(images[start : start + step]), model.device)
                    values.append(function(pictures).float())
                    advance()
                on_host = torch.cat(values).cpu().numpy()
            yield slice(part.start, part.start + len(on_host)), on_host


def logits_of(model: Classifier, images: Pictures) -> np.ndarray:
    return in_batches(model, model, images)


def features_of(model: Classifier, images: Pictures, label: str | None = None) -> np.ndarray:
    """Every stage's features, as `Classifier.embed` gives them."""
    return in_batches(model, model.embed, images, label)


def logits_from(model: Classifier, features: np.ndarray) -> np.ndarray:
    with _evaluating(model):
        return model.classify(send(features, model.device)).cpu().numpy()


@with_gradients()
def fuse_batchnorm(model: Classifier) -> Classifier:
    """For inference alone: a faster copy, with each BatchNorm fused into its convolution.

    Fusing is wrong where a convolution's output has a second reader. The copy then disagrees
    with `model`, and `model` itself is returned.
    """
    pictures = noise(2, model.size)
    expected, norm_after = _features_and_pairs(model, pictures)
    if not norm_after:
        return model
    fast = copy.deepcopy(model).eval()
    layers: dict = dict(fast.named_modules())
    for conv, norm in norm_after.items():
        fast.set_submodule(conv, fuse_conv_bn_eval(layers[conv], layers[norm]))
        fast.set_submodule(norm, activation_of(layers[norm]))
    # Stage by stage, since the head may scale up one whose features are small.
    firsts = np.cumsum([0, *model.card.widths[:-1]])
    error = np.maximum.reduceat(np.abs(features_of(fast, pictures) - expected).max(0), firsts)
    size = np.maximum.reduceat(np.abs(expected).max(0), firsts)
    return fast if (error <= 1e-4 * size).all() else model


def _features_and_pairs(model: Classifier, pictures: Pictures) -> tuple[np.ndarray, dict[str, str]]:
    """The features, and each convolution's name with that of the BatchNorm that reads it.

    Forward hooks find the pairs, so this needs no knowledge of the architecture.
    """
    convolved: list[tuple[Tensor, str]] = []
    norm_after: dict[str, str] = {}

    def watch(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(layer, nn.Conv2d):
            convolved.append((output, name))
        else:
            norm_after.update({conv: name for tensor, conv in convolved if tensor is inputs[0]})

    names = [name for name, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.BatchNorm2d)]
    with hooked(model, names, watch):
        return features_of(model, pictures), norm_after


@contextmanager
def _evaluating(model: Classifier) -> Iterator[None]:
    modes = {layer: layer.training for layer in model.modules()}
    switches = any(modes.values())  # switching modes is slow beside one small picture
    if switches:
        model.eval()
    try:
        with torch.no_grad(), exact_kernels(model.device):
            yield
    finally:
        if switches:
            model.train(modes[model])
            for layer, mode in modes.items():  # `train` gives all one mode, frozen BatchNorms too
                layer.training = mode
