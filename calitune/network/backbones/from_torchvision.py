"""torchvision's classification models, with their last linear layer taken off."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models
from torchvision.models.vision_transformer import interpolate_embeddings

from calitune.core.card import BackboneSpec
from calitune.core.errors import CalituneError
from calitune.core.shape import Shape
from calitune.network.backbones import base, weights
from calitune.network.backbones.uninitialised import Uninitialised
from calitune.network.params import ModelParams

# Published weights that are older than their layers' present names.
RENAMED = {
    r"(denselayer\d+\.(?:norm|conv))\.([12])\.": r"\1\2.",  # DenseNet
    r"\.mlp\.linear_1\.": ".mlp.0.",  # ViT
    r"\.mlp\.linear_2\.": ".mlp.3.",
}


class LibraryBackbone(base.Backbone):
    net: Any

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__(spec)
        self.net = models.get_model(spec.name.partition(":")[2], weights=None, **spec.config)
        *_, (last, layer) = self.net.named_modules()
        if not isinstance(layer, nn.Linear) or hasattr(self.net, "aux_logits"):
            raise CalituneError(
                f"model.backbone is {spec.name}, which does not end in one linear layer. "
                "timm's version of it may."
            )
        self.net.set_submodule(last, nn.Identity())
        self.old_head = last

    @classmethod
    def create(cls, params: ModelParams, size: Shape) -> base.Backbone:
        name = params.backbone
        model, published = name.partition(":")[2], _published(name)
        patch = None
        if model.startswith("vit"):  # built for one size, which must be whole patches
            with torch.device("meta"), Uninitialised():
                patch = models.get_model(model).patch_size
        size = base.whole_patches(size, patch)
        transform = published.transforms()
        config: Any = {"image_size": size.height} if patch else {}
        mean, std = transform.mean, transform.std
        spec = BackboneSpec(name=name, size=size, mean=mean, std=std, config=config)
        spec = spec.replace(channels_last=model.startswith("swin"))
        if params.weights == "random":
            return cls(spec)
        if params.is_local:
            state = weights.read_weights(params)
            if saved := weights.saved_spec(params):
                spec = spec.replace(licence=saved.licence)
        else:
            spec = spec.replace(licence=published.meta.get("license"))
            with base.fetching(name):
                state = published.get_state_dict(check_hash=True, weights_only=True)
        with Uninitialised():
            backbone = cls(spec)
        state = weights.unwrapped(_renamed(state), backbone)
        if patch and "encoder.pos_embedding" in state:
            state = interpolate_embeddings(size.height, patch, state)
        weights.load_weights(backbone, state, [backbone.old_head])
        return backbone

    @classmethod
    def own_size(cls, params: ModelParams) -> int:
        return _published(params.backbone).transforms().crop_size[0]


def _published(name: str) -> Any:
    model = name.partition(":")[2]
    if model not in (known := models.list_models(module=models)):
        raise base.unknown_name(name, known)
    return models.get_model_weights(model).DEFAULT


def _renamed(state: dict[str, Tensor]) -> dict[str, Tensor]:
    for old, new in RENAMED.items():
        state = {re.sub(old, new, name): tensor for name, tensor in state.items()}
    return state
