"""Default hyperparameters per family of pretrained networks, tuned on validation images."""

from dataclasses import dataclass, replace
from typing import Literal

from torch import nn

from calitune.network.norms import batch_norms


@dataclass(frozen=True)
class Family:
    # Adam moves each weight by about the learning rate, whatever its size, and sizes differ several
    # times between pretraining recipes. So its learning rate is a proportion of the typical weight.
    relative_lr: float
    lr_scheme: Literal["stage", "layer"]
    stage_decay: float
    length: float  # of a run, relative to a ResNet's
    cpu_gains_from_bfloat16: bool = True


RESNET = Family(relative_lr=0.016, lr_scheme="stage", stage_decay=0.5, length=1)
# EfficientNet too.
MOBILENET = replace(RESNET, stage_decay=0.8, cpu_gains_from_bfloat16=False)
CONVNEXT = Family(relative_lr=0.006, lr_scheme="stage", stage_decay=0.8, length=0.5)
TRANSFORMER = Family(relative_lr=0.002, lr_scheme="layer", stage_decay=0.5, length=0.5)


def family_of(model: nn.Module) -> Family:
    """The nearest family by the types of layers, not by name, so that any library's model works."""
    if batch_norms(model):
        convolutions = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
        has_depthwise = any(1 < conv.groups == conv.in_channels for conv in convolutions)
        return MOBILENET if has_depthwise else RESNET
    has_attention = any("attention" in type(layer).__name__.lower() for layer in model.modules())
    return TRANSFORMER if has_attention else CONVNEXT
