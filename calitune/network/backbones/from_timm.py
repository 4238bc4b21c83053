"""timm models, which name their own stages in `group_matcher`."""

import re
import sys
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import get_pretrained_cfg, group_parameters

from calitune.network.backbones import base
from calitune.records.card import BackboneSpec


class LibraryBackbone(base.Backbone):
    net: Any

    def __init__(self, spec: BackboneSpec, download: bool = False) -> None:
        super().__init__(spec)
        model = spec.name.partition(":")[2]
        options: Any = spec.config
        self.net = timm.create_model(model, pretrained=download, num_classes=0, **options)

    @classmethod
    def create(cls, name: str, weights: str, size: int) -> base.Backbone:
        spec = _spec(name, size)
        if weights == "pretrained":
            with base.fetching(name):
                return cls(spec, download=True)
        backbone = cls(spec)
        if weights != "random":
            base.load_weights(backbone, _adapted(base.read_weights(Path(weights)), backbone.net))
        return backbone

    def groups(self, coarse: bool) -> base.Groups:
        if not hasattr(self.net, "group_matcher"):
            return super().groups(coarse)
        found = group_parameters(self.net, self.net.group_matcher(coarse=coarse)).values()
        # Tokens and position embeddings hang on the root, where some matchers miss them.
        tokens = [name for name, _ in self.net.named_parameters(recurse=False)]
        groups = [[name for name in group if name not in tokens] for group in found]
        groups[0] += tokens
        # A last norm or pooling layer is no block of its own.
        while len(groups) > 2 and not any(re.search(r"\d\.\w+\.", name) for name in groups[-1]):
            groups[-2].extend(groups.pop())
        if len(groups) <= 2:  # the matcher found no blocks
            return super().groups(coarse)
        return [group for group in groups if group]


def _spec(name: str, size: int) -> BackboneSpec:
    model = name.partition(":")[2]
    try:
        known = get_pretrained_cfg(model) if timm.is_model(model) else None
    except RuntimeError:  # a known architecture with an unknown tag
        known = None
    if known is None:
        raise base.unknown_name(name, timm.list_pretrained() + timm.list_models())
    config: Any = {}
    if known.fixed_input_size:  # built for one size, which must be whole patches
        with torch.device("meta"):
            embedding = getattr(timm.create_model(model), "patch_embed", None)
        patch = getattr(embedding, "patch_size", None)
        size = base.whole_patches(size, patch[0] if isinstance(patch, tuple) else patch)
        config["img_size"] = size
    return BackboneSpec(name=name, size=size, mean=known.mean, std=known.std, config=config)


def _adapted(state: dict[str, torch.Tensor], net: torch.nn.Module) -> dict[str, torch.Tensor]:
    """timm's own conversion, as for a download: old key names, and positions for this size."""
    convert = getattr(sys.modules[type(net).__module__], "checkpoint_filter_fn", None)
    return convert(state, net) if convert else state
