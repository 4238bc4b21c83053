"""timm models, which name their own stages in `group_matcher`."""

import re
import sys
from dataclasses import replace
from typing import Any

import timm
import torch
from timm.models import (
    PretrainedCfg,
    get_pretrained_cfg,
    group_parameters,
    load_model_config_from_hf,
    load_state_dict_from_hf,
)

from calitune.core.card import BackboneSpec
from calitune.core.shape import Shape
from calitune.network.backbones import base, weights
from calitune.network.backbones.uninitialised import Uninitialised
from calitune.network.params import ModelParams

HUB = "hf-hub:"


class LibraryBackbone(base.Backbone):
    net: Any

    def __init__(self, spec: BackboneSpec, **loading: Any) -> None:
        super().__init__(spec)
        self.net = timm.create_model(**_arguments(spec.name, spec.config) | loading)

    @classmethod
    def create(cls, params: ModelParams, size: Shape) -> base.Backbone:
        name = params.backbone
        known, config = _describe(params)
        if known.fixed_input_size:  # built for one size, which must be whole patches
            with torch.device("meta"), Uninitialised():
                net = timm.create_model(**_arguments(name, config))
            size = base.whole_patches(size, _patch_size(net))
            config = config | {"img_size": size.plain()}
        saved = weights.saved_spec(params)
        is_described = params.weights == "pretrained" or saved
        spec = BackboneSpec(
            name=name,
            size=size,
            mean=known.mean,
            std=known.std,
            licence=(is_described and known.license) or None,
            config=config,
        )
        if params.weights == "random":
            backbone: base.Backbone = cls(spec)
        elif params.is_local:
            with Uninitialised():
                backbone = cls(spec)
            state = weights.unwrapped(weights.read_weights(params), backbone)
            if saved:
                state = _repositioned(state, saved.size, backbone.net)
            heads = known.classifier or ()
            heads = [heads] if isinstance(heads, str) else heads
            weights.load_weights(backbone, _adapted(state, backbone.net), heads)
        else:
            with Uninitialised():
                backbone = cls._downloaded(spec, known, params.revision)
        is_last = getattr(backbone.net, "output_fmt", None) == "NHWC"
        backbone.spec = backbone.spec.replace(channels_last=is_last)
        return backbone

    @classmethod
    def own_size(cls, params: ModelParams) -> int:
        return _describe(params)[0].input_size[-1]

    @classmethod
    def _downloaded(
        cls, spec: BackboneSpec, known: PretrainedCfg, revision: str | None
    ) -> base.Backbone:
        if not known.hf_hub_id or known.custom_load == "hf":  # timm's own ways to fetch and read
            with base.fetching(spec.name):
                return cls(spec, pretrained=True)
        repository, revision = _split_hub_id(known.hf_hub_id, revision)
        # Fetched first, so that weights which do not fit this size are no failed download.
        with base.fetching(spec.name, revision):
            file = known.hf_hub_filename or "pytorch_model.bin"  # timm prefers its safetensors
            load_state_dict_from_hf(f"{repository}@{revision}", file, weights_only=True)
            commit = base.fetched_commit(repository, revision)
        spec, source = spec.replace(revision=commit), f"{repository}@{commit}"
        if spec.name.startswith(f"timm:{HUB}"):
            return cls(spec, pretrained=True, model_name=HUB + source)
        return cls(spec, pretrained=True, pretrained_cfg_overlay={"hf_hub_id": source})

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


def _describe(params: ModelParams) -> tuple[PretrainedCfg, dict]:
    """What timm knows of the weights, and the arguments that build the network with no download."""
    name = params.backbone
    model = name.partition(":")[2]
    if saved := weights.saved_spec(params):
        architecture = str(saved.config.get("model_name", saved.name.partition(":")[2]))
        own = {"mean": saved.mean, "std": saved.std, "license": saved.licence}
        return replace(_known(f"timm:{architecture}"), **own), saved.config
    if model.startswith(HUB):
        repository, revision = _split_hub_id(model.removeprefix(HUB), params.revision)
        with base.fetching(name, revision):
            values, architecture, arguments = load_model_config_from_hf(f"{repository}@{revision}")
            return PretrainedCfg(**values), arguments | {"model_name": architecture}
    return _known(name), {}


def _known(name: str) -> PretrainedCfg:
    model = name.partition(":")[2]
    try:
        known = get_pretrained_cfg(model) if timm.is_model(model) else None
    except RuntimeError:  # a known architecture with an unknown tag
        known = None
    if known is None:
        raise base.unknown_name(name, timm.list_pretrained() + timm.list_models())
    return known


def _split_hub_id(hub_id: str, revision: str | None) -> tuple[str, str]:
    """Split timm's REPOSITORY@REVISION. `model.revision` overrides a revision in the name."""
    repository, _, named = hub_id.partition("@")
    return repository, revision or named or "main"


def _arguments(name: str, config: dict) -> dict:
    return {"model_name": name.partition(":")[2]} | config | {"num_classes": 0}


def _patch_size(net: torch.nn.Module) -> int | None:
    patch = getattr(getattr(net, "patch_embed", None), "patch_size", None)
    return patch[0] if isinstance(patch, tuple) else patch


def _repositioned(state: weights.State, saved_for: Shape, net: Any) -> weights.State:
    """Resample a ViT's positions from a rectangle, which timm's conversion takes for a square."""
    patch = _patch_size(net)
    if saved_for.is_square or not patch or state.get("pos_embed", torch.empty(0)).ndim != 3:
        return state
    old = [side // patch for side in saved_for]
    others = state["pos_embed"].shape[1] - old[0] * old[1]
    grid = state["pos_embed"][:, others:].unflatten(1, old).permute(0, 3, 1, 2).float()
    grid = torch.nn.functional.interpolate(grid, net.patch_embed.grid_size, mode="bicubic")
    parts = [state["pos_embed"][:, :others], grid.flatten(2).transpose(1, 2)]
    return state | {"pos_embed": torch.cat(parts, dim=1)}


def _adapted(state: dict[str, torch.Tensor], net: torch.nn.Module) -> dict[str, torch.Tensor]:
    """timm's own conversion, as for a download: old key names, and positions for this size."""
    convert = getattr(sys.modules[type(net).__module__], "checkpoint_filter_fn", None)
    return convert(state, net) if convert else state
