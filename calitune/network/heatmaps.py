"""Class activation maps for any backbone, like Grad-CAM (Selvaraju et al., 2017).

A position's heat is the gradient of the class's logit times the activations there, less their
spatial mean. The last stage has only 2 × 2 positions at 64 px, so all stages' maps are added.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from calitune.core.outputs import Outputs
from calitune.core.split import Pictures, Split
from calitune.network.classifier import Classifier
from calitune.network.device import send, with_gradients
from calitune.network.inference import batch_size
from calitune.network.overlays import MAPS_KEPT, Heatmaps
from calitune.network.taps import listening

SIDE = 64  # of a map


def of_worst_mistakes(model: Classifier, split: Split, outputs: Outputs) -> Heatmaps:
    """Heatmaps for the rows that give a wrong class the most probability, each for that class."""
    wrong = outputs.task.log_probabilities(outputs.logits)
    wrong[outputs.task.one_hot(outputs.targets) != 0] = -np.inf
    rows = np.argsort(-wrong.max(axis=1), kind="stable")[:MAPS_KEPT]
    labels = wrong[rows].argmax(axis=1)
    return Heatmaps(rows, labels, heat_of(model, split.take(rows).images, labels))


@with_gradients()
def heat_of(model: Classifier, images: Pictures, labels: np.ndarray) -> np.ndarray:
    """(N, SIDE, SIDE) uint8, with 255 where each picture's evidence for its label is strongest."""
    taps = model.card.taps or model.find_taps()
    heat = np.empty((len(images), SIDE, SIDE), np.uint8)
    # Gradients keep every activation, so fewer pictures fit than in prediction.
    step = batch_size(model.card.backbone.size, model.device) // 4
    for start in range(0, len(images), step):
        part = slice(start, start + step)
        pictures = send(np.asarray(images[part]), model.device)
        evidence = _attribution(model, taps, pictures, send(labels[part], model.device)).relu()
        strongest = evidence.amax((1, 2), keepdim=True).clamp(min=1e-12)
        heat[part] = (255 * evidence / strongest).round().cpu().numpy()
    return heat


def _attribution(model: Classifier, taps: list[str], pictures: Tensor, labels: Tensor) -> Tensor:
    with listening(model.backbone, taps) as outputs:
        pixels = pictures.float().requires_grad_()
        lead = model.card.task.leads(model(pixels)).gather(1, labels[:, None]).sum()
        # A backbone that shows no stage with positions still has its input.
        stages = [output for output in outputs.values() if output.ndim > 2] or [pixels]
        gradients = torch.autograd.grad(lead, stages, materialize_grads=True)
    total = torch.zeros(len(pictures), SIDE, SIDE, device=pictures.device)
    for stage, gradient in zip(stages, gradients, strict=True):
        values = _as_map(stage.detach())
        effect = (_as_map(gradient) * (values - values.mean((2, 3), keepdim=True))).sum(1)
        # Scaled by the number of positions, so that fine and coarse stages weigh alike.
        density = effect[:, None] * effect[0].numel()
        total += interpolate(density.cpu(), SIDE, mode="bilinear", antialias=True)[:, 0].to(total)
    return total


def _as_map(output: Tensor) -> Tensor:
    """(N, channels, side, side), from a map in either layout or from tokens."""
    if output.ndim == 4:
        channels_first = output.shape[2] == output.shape[3]  # maps are square
        return output if channels_first else output.permute(0, 3, 1, 2)
    side = math.isqrt(output.shape[1])
    patches = output[:, -side * side :]  # class and register tokens come first
    return patches.unflatten(1, (side, side)).permute(0, 3, 1, 2)
