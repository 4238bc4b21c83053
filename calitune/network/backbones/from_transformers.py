"""Vision models from transformers, which is an optional extra."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from calitune.core.errors import CalituneError
from calitune.network.backbones import base
from calitune.records.card import BackboneSpec

try:
    import transformers
    from transformers.models.auto.image_processing_auto import get_image_processor_config
except ModuleNotFoundError:
    raise CalituneError("hf: backbones need transformers: install calitune's `hf` extra.") from None

# For close matches, since the hub's names cannot be listed offline. Any other name works too.
_SUGGESTIONS = [
    "facebook/convnext-tiny-224",
    "facebook/dinov2-base",
    "facebook/dinov2-small",
    "google/vit-base-patch16-224",
    "microsoft/resnet-18",
    "microsoft/resnet-50",
]


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers would warn of the unused ImageNet head, which is expected."""
    logging = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


class LibraryBackbone(base.Backbone):
    net: Any

    def __init__(self, spec: BackboneSpec, net: Any = None) -> None:
        super().__init__(spec)
        if net is None:
            config = transformers.AutoConfig.for_model(**spec.config)
            net = transformers.AutoModel.from_config(config, dtype=torch.float32)
        accepted = inspect.signature(net.forward).parameters
        if "pixel_values" not in accepted or "input_ids" in accepted:
            raise CalituneError(
                f"model.backbone is {spec.name}, which is no model of images alone."
            )
        self.options = {key: True for key in ["interpolate_pos_encoding"] if key in accepted}
        if getattr(net, "pooler", None) is not None and any(True for _ in net.pooler.parameters()):
            net.pooler = None  # most checkpoints have no weights for it
        self.net = net

    @classmethod
    def create(cls, name: str, weights: str, size: int) -> base.Backbone:
        local = weights not in ("pretrained", "random")
        source = weights if local else name.partition(":")[2]
        if local and not Path(weights, "config.json").is_file():
            raise CalituneError(
                f"model.weights is {weights}; for an hf: backbone it accepts pretrained, random, "
                "or a folder with config.json, preprocessor_config.json and model.safetensors."
            )
        with base.fetching(name, _SUGGESTIONS):
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
            processor = get_image_processor_config(source)
        if "image_mean" not in processor:
            raise CalituneError(f"{source} has no preprocessor_config.json with an image_mean.")
        size = base.whole_patches(size, getattr(config, "patch_size", None))
        saved = json.loads(config.to_json_string(use_diff=False))
        for key in ("id2label", "label2id", "_name_or_path"):
            saved.pop(key, None)
        mean, std = processor["image_mean"], processor["image_std"]
        spec = BackboneSpec(name=name, size=size, mean=mean, std=std, config=saved)
        if weights == "random":
            return cls(spec)
        with base.fetching(name), _quietly():
            net, loaded = transformers.AutoModel.from_pretrained(
                source, config=config, dtype=torch.float32, output_loading_info=True
            )
        backbone = cls(spec, net)
        base.require_fit(backbone, sorted(set(loaded["missing_keys"]) & net.state_dict().keys()))
        return backbone

    def forward(self, images: Tensor) -> Tensor:
        output = self.net(pixel_values=images, **self.options)
        hidden = output.last_hidden_state
        if hidden.ndim == 3:  # tokens: the class token beside the mean of the patches
            return torch.cat([hidden[:, 0], hidden[:, 1:].mean(1)], dim=1)
        pooled = getattr(output, "pooler_output", None)
        return hidden.mean((2, 3)) if pooled is None else pooled.flatten(1)
