"""Class activation maps for any backbone, like Grad-CAM (Selvaraju et al., 2017).

A position's heat is the gradient of the class's logit times the activations there, less their
spatial mean. The last stage has only 2 × 2 positions at 64 px, so all stages' maps are added.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from calitune.core.outputs import Outputs
from calitune.core.shape import Shape
from calitune.core.split import Pictures, Split
from calitune.core.task import in_turns, strata
from calitune.network.classifier import Classifier
from calitune.network.device import send, with_gradients
from calitune.network.inference import batch_size
from calitune.network.overlays import MAPS_KEPT, Heatmaps, classes_to_show
from calitune.network.taps import as_map, listening

SIDE = 64  # of a square with a map's area
DOUBT = 0.1  # a row that gives no wrong class this much probability is unlikely to be a mistake


def of_worst_mistakes(model: Classifier, split: Split, outputs: Outputs) -> Heatmaps:
    """Heatmaps for the rows that give a wrong class the most probability, each class in turn."""
    wrong = outputs.task.probabilities(outputs.logits)
    wrong[outputs.task.one_hot(outputs.targets) != 0] = 0
    rows = np.argsort(-wrong.max(axis=1), kind="stable")[: (wrong.max(axis=1) > DOUBT).sum()]
    rows = in_turns(rows, strata(outputs.targets)[rows])[:MAPS_KEPT]
    labels = classes_to_show(outputs)[rows]
    return Heatmaps(rows, labels, heat_of(model, split.take(rows).images, labels))


@with_gradients()
def heat_of(model: Classifier, images: Pictures, labels: np.ndarray) -> np.ndarray:
    """(N, h, w) uint8, with 255 where each picture's evidence for its label is strongest."""
    taps = model.card.taps or model.find_taps()[0]
    shape = model.size.scaled(SIDE / model.size.side)
    heat = np.empty((len(images), *shape), np.uint8)
    # Gradients keep every activation, so fewer pictures fit than in prediction.
    step = batch_size(model.size, model.device) // 4
    for start in range(0, len(images), step):
        part = slice(start, start + step)
        pictures = send(np.asarray(images[part]), model.device)
        evidence = _attribution(
            model, taps, pictures, send(labels[part], model.device), shape
        ).relu()
        strongest = evidence.amax((1, 2), keepdim=True).clamp(min=1e-12)
        heat[part] = (255 * evidence / strongest).round().cpu().numpy()
    return heat


def _attribution(
    model: Classifier, taps: list[str], pictures: Tensor, labels: Tensor, shape: Shape
) -> Tensor:
    spec = model.card.backbone
    with listening(model.backbone, taps) as outputs:
        pixels = pictures.float().requires_grad_()
        lead = model.card.task.leads(model(pixels)).gather(1, labels[:, None]).sum()
        # A backbone that shows no stage with positions still has its input.
        stages = [each for each in outputs.values() if as_map(each, spec) is not None] or [pixels]
        gradients = torch.autograd.grad(lead, stages, materialize_grads=True)
    total = torch.zeros(len(pictures), *shape, device=pictures.device)
    for stage, gradient in zip(stages, gradients, strict=True):
        values, slopes = (
            each.permute(0, 3, 1, 2) if stage is pixels else as_map(each, spec)
            for each in (stage.detach(), gradient)
        )
        assert values is not None and slopes is not None
        effect = (slopes * (values - values.mean((2, 3), keepdim=True))).sum(1)
        # Scaled by the number of positions, so that fine and coarse stages weigh alike.
        density = effect[:, None] * effect[0].numel()
        total += interpolate(density.cpu(), shape, mode="bilinear", antialias=True)[:, 0].to(total)
    return total
