"""Backbones from three libraries behind one interface. Each library is imported on first use."""

from importlib import import_module

import torch

from calitune.core import progress
from calitune.core.card import BackboneSpec
from calitune.core.errors import CalituneError, reason
from calitune.core.shape import Shape
from calitune.network.backbones.base import Backbone, NotFetched
from calitune.network.backbones.uninitialised import Uninitialised
from calitune.network.cpu_kernels import subsample_before_convolving
from calitune.network.params import ModelParams

_MODULES = {"timm": "from_timm", "torchvision": "from_torchvision", "hf": "from_transformers"}


def create_backbone(params: ModelParams, size: Shape, instead_of: Shape | None = None) -> Backbone:
    """Build a backbone and test it on images of `size`, rounded to a whole number of patches.

    One that cannot take a rectangle gets a square of the same area, `instead_of` that rectangle.
    """
    try:
        backbone = _create_and_test(params, size)
    except NotFetched:
        raise
    except CalituneError:
        # Networks fail in many ways at a size that they cannot take. The sure sign is that
        # all goes well at another; if not, that failure is the one to report.
        if not size.is_square:
            backbone = create_backbone(params, Shape(1, 1).within(size.side), size)
            progress.say(f"{params.backbone} cannot take {size}, so it sees the images squashed.")
            return backbone
        own_size = _backbone_class(params.backbone).own_size(params)
        if own_size is None or own_size == size.height:
            raise
        _create_and_test(params, Shape.of(own_size))
        raise CalituneError(
            f"{params.backbone} cannot take images of {instead_of or size}. "
            f"Set data.image_size to {own_size}, the size that it was made for."
        ) from None
    if backbone.spec.size != size:
        progress.say(f"Images go from {size} to {backbone.spec.size}, a whole number of patches.")
    if params.revision and not backbone.spec.revision:
        progress.say("model.revision is not used: these weights are not the Hugging Face Hub's.")
    return backbone


def rebuild_backbone(spec: BackboneSpec) -> Backbone:
    """The architecture alone, with no download and no initial weights, ready for saved ones."""
    kind = _backbone_class(spec.name)
    with Uninitialised():
        backbone = kind(spec)
    subsample_before_convolving(backbone)
    return backbone


def _create_and_test(params: ModelParams, size: Shape) -> Backbone:
    try:
        backbone = _backbone_class(params.backbone).create(params, size).eval()
        subsample_before_convolving(backbone)
        image = torch.linspace(-1, 1, 3 * backbone.spec.size.area).view(1, 3, *backbone.spec.size)
        with torch.no_grad():
            first, second = backbone(image), backbone(image)
    except CalituneError:
        raise
    except Exception as error:  # the architecture's own code
        raise CalituneError(
            f"{params.backbone} does not run on images of {size} ({reason(error)})."
        ) from None
    if not torch.allclose(first, second, rtol=1e-4, atol=1e-6, equal_nan=True):
        raise CalituneError(
            f"{params.backbone} gives one image other features each time, so its predictions "
            "would be partly random. Choose another model.backbone."
        )
    return backbone


def _backbone_class(name: str) -> type[Backbone]:
    return import_module(f"{__name__}.{_MODULES[name.partition(':')[0]]}").LibraryBackbone
