"""Vision models from transformers, which is an optional extra."""

import inspect
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, metadata_load
from PIL import Image
from torch import Tensor

from calitune.core.card import BackboneSpec
from calitune.core.errors import CalituneError
from calitune.core.shape import Shape
from calitune.network.backbones import base, weights
from calitune.network.backbones.uninitialised import Uninitialised
from calitune.network.params import ModelParams
from calitune.network.taps import mean_of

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
    """Silence transformers, which would warn of the unused ImageNet head."""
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
            with _quietly():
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
        # A masked autoencoder drops most patches at random, even in prediction.
        self.masks_patches = "noise" in accepted and hasattr(net.config, "mask_ratio")
        if self.masks_patches:
            net.config.mask_ratio = 0.0
        self.net = net

    @classmethod
    def create(cls, params: ModelParams, size: Shape) -> base.Backbone:
        spec = _bundled(params) or _described(params)
        patch = spec.config.get("patch_size")
        spec = spec.replace(
            size=base.whole_patches(size, patch if isinstance(patch, int) else None)
        )
        if params.weights == "random":
            return cls(spec)
        if params.is_local and not _is_folder(params):
            with Uninitialised():
                backbone = cls(spec)
            state = weights.unwrapped(weights.read_weights(params), backbone)
            weights.load_weights(backbone, state, ["pooler"])
            return backbone
        source, revision = _source(params)
        config = _config(params)
        with base.fetching(spec.name, revision), _quietly():
            net, loaded = transformers.AutoModel.from_pretrained(
                source,
                revision=revision,
                config=config,
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # they are refused below, by name
            )
            commit = None if Path(source).is_dir() else base.fetched_commit(source, revision)
        backbone = cls(spec.replace(revision=commit, licence=_licence(source, commit)), net)
        _require_fit(backbone, loaded)
        return backbone

    @classmethod
    def own_size(cls, params: ModelParams) -> int | None:
        size: Any = (_bundled(params) or _described(params)).config.get("image_size")
        return size[0] if isinstance(size, list | tuple) else size

    def forward(self, images: Tensor) -> Tensor:
        options: dict[str, object] = dict(self.options)
        if self.masks_patches:  # it sorts the patches by this noise, so they stay in their order
            patches = self.spec.size.area // self.net.config.patch_size**2
            order = torch.arange(patches, device=images.device, dtype=torch.float32)
            options["noise"] = order.expand(images.shape[0], -1)
        output = self.net(pixel_values=images, **options)
        hidden, pooled = output.last_hidden_state, getattr(output, "pooler_output", None)
        if hidden.ndim == 3:  # tokens: the class token, if there is one, beside the patches' mean
            pooled = pooled if self.spec.own_pooling else None
            if not self.spec.all_tokens and pooled is None:
                return mean_of(hidden, self.spec, class_token=True)
            mean = (
                hidden[:, 1:].mean(1) if self.spec.all_tokens else mean_of(hidden, self.spec, False)
            )
            return torch.cat([hidden[:, 0] if pooled is None else pooled, mean], dim=1)
        return hidden.mean((2, 3)) if pooled is None else pooled.flatten(1)


def _is_folder(params: ModelParams) -> bool:
    """Whether the weights are a folder that transformers saved."""
    return params.is_local and Path(params.weights, "config.json").is_file()


def _source(params: ModelParams) -> tuple[str, str | None]:
    """Where the configuration is: a folder, or a repository and its revision."""
    if _is_folder(params):
        return params.weights, None
    return params.backbone.partition(":")[2], params.revision


def _bundled(params: ModelParams) -> BackboneSpec | None:
    saved = None if _is_folder(params) else weights.saved_spec(params)
    return saved and saved.replace(revision=None, all_tokens=False, resample="bicubic")


def _described(params: ModelParams) -> BackboneSpec:
    """The spec that the model's configuration and its image processor give, but for the size."""
    (source, revision), config = _source(params), _config(params)
    saved = json.loads(config.to_json_string(use_diff=False))
    for key in ("id2label", "label2id", "_name_or_path"):
        saved.pop(key, None)
    with base.fetching(params.backbone, revision), _quietly():
        mean, std, bgr = _normalisation(source, revision)
    return BackboneSpec(
        name=params.backbone,
        size=Shape(1, 1),
        mean=mean,
        std=std,
        bgr=bgr,
        own_pooling=config.model_type.endswith("_vision_model"),
        config=saved,
    )


def _require_fit(backbone: "LibraryBackbone", loaded: Mapping[str, Iterable]) -> None:
    """Spare tensors count only in the network's own modules: the others are heads, or for text."""
    wanted, buffers = backbone.net.state_dict(), dict(backbone.net.named_buffers())
    misfits = {*loaded["missing_keys"], *(key for key, *_ in loaded["mismatched_keys"])}
    own = {key.split(".")[0] for key in wanted}
    prefix = f"{backbone.net.base_model_prefix}."
    unexpected = {key.removeprefix(prefix) for key in loaded["unexpected_keys"]} - buffers.keys()
    spare = [key for key in sorted(unexpected) if key.split(".")[0] in own]
    weights.require_fit(backbone, sorted(misfits & wanted.keys()), spare)


def _licence(source: str, commit: str | None) -> str | None:
    """The licence in the header of the model's README.md, if it has one."""
    with suppress(Exception):  # no such file, no network, or a header that is not YAML
        path = hf_hub_download(source, "README.md", revision=commit) if commit else None
        header = metadata_load(path or Path(source, "README.md")) or {}
        stated = header.get("license_name") or header["license"]
        return stated if isinstance(stated, str) else ", ".join(stated)
    return None


def _config(params: ModelParams) -> Any:
    source, revision = _source(params)
    with base.fetching(params.backbone, revision, _SUGGESTIONS), _quietly():
        whole = transformers.AutoConfig.from_pretrained(
            source, revision=revision, trust_remote_code=False
        )
    return getattr(whole, "vision_config", whole)  # CLIP and its kin: the vision tower alone


def _normalisation(source: str, revision: str | None) -> tuple[list[float], list[float], bool]:
    """The mean, the deviation and whether blue comes first, as the model's own processor has them.

    Its `image_mean` and `image_std` do not tell all: EfficientNet's divides twice, and
    MobileViT's swaps the channels. So we watch what it makes of three plain pictures.
    """
    settings = get_image_processor_config(source, revision=revision)
    if not settings.keys() & {"image_processor_type", "feature_extractor_type"}:
        if not settings.keys() >= {"image_mean", "image_std"}:
            raise CalituneError(f"{source} has no preprocessor_config.json with an image_mean.")
        return settings["image_mean"], settings["image_std"], False
    processor = transformers.AutoImageProcessor.from_pretrained(
        source, revision=revision, trust_remote_code=False
    )
    pictures = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red")]
    pixels = processor(pictures, return_tensors="pt")["pixel_values"].double()
    black, white, red = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2]
    std = 1 / (white - black)
    mean = -black * std
    bgr = bool((red - black).argmax() == 2)
    # Rounded, so that the usual 0.485 comes back as it is written.
    return mean.round(decimals=6).tolist(), std.round(decimals=6).tolist(), bgr
