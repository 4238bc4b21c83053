"""Backbones from three libraries behind one interface. Each library is imported on first use."""

from importlib import import_module

from calitune.network.backbones.base import Backbone
from calitune.records.card import BackboneSpec

_MODULES = {"timm": "from_timm", "torchvision": "from_torchvision", "hf": "from_transformers"}


def create_backbone(name: str, weights: str, size: int) -> Backbone:
    """`name` is LIBRARY:NAME, and `weights` is pretrained, random or a local path."""
    return _kind(name).create(name, weights, size)


def rebuild_backbone(spec: BackboneSpec) -> Backbone:
    """The architecture alone, with no download, ready for saved weights."""
    return _kind(spec.name)(spec)


def _kind(name: str) -> type[Backbone]:
    return import_module(f"{__name__}.{_MODULES[name.partition(':')[0]]}").LibraryBackbone
