"""Reading a user's weights, and loading them so that no tensor is dropped or left random."""

import re
from argparse import Namespace
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from calitune.core import progress
from calitune.core.card import CARD, WEIGHTS, BackboneSpec
from calitune.core.errors import CalituneError, abridge, reason
from calitune.core.files import read_json
from calitune.core.records import parse
from calitune.network.backbones.base import Backbone
from calitune.network.params import ModelParams

State = dict[str, Tensor]

HUB_FILES = ("model.safetensors", "pytorch_model.bin")  # which lie beside a config.json
# Tensors that a network works out itself, or that only its pretraining used.
NOT_NEEDED = re.compile(
    r"(.*\.)?(num_batches_tracked|relative_position_index|position_ids|mask_token)|(?i:aux).*"
)


def weights_file(params: ModelParams) -> Path:
    path = Path(params.weights)
    files = [path / name for name in (*HUB_FILES, WEIGHTS)] if path.is_dir() else [path]
    if not (found := [file for file in files if file.is_file()]):
        raise CalituneError(
            f"model.weights accepts pretrained, random or a path, and there is no file {files[0]}."
        )
    return found[0]


def saved_spec(params: ModelParams) -> BackboneSpec | None:
    """What a calitune bundle's card, or timm's config.json, says of the weights beside it."""
    if not params.is_local:
        return None
    file = weights_file(params)
    path = file.with_name(CARD if file.name == WEIGHTS else "config.json")
    values = read_json(path) if file.name in (*HUB_FILES, WEIGHTS) and path.is_file() else None
    if not isinstance(values, dict) or not values.keys() & {"backbone", "architecture"}:
        return None
    described = _from_timm_config(values) if "architecture" in values else values["backbone"]
    spec = parse(BackboneSpec, described, path)
    # Another architecture may have tensors of the same shapes, and use them otherwise.
    if _architecture(params.backbone) not in (_architecture(spec.name), spec.name.split(":")[0]):
        raise CalituneError(
            f"{path} says that the weights are those of {spec.name}, and model.backbone is "
            f"{params.backbone}. Set model.backbone to {spec.name}."
        )
    return spec


def _from_timm_config(values: dict) -> dict:
    known = values.get("pretrained_cfg", values)  # older files have one level
    return {
        "name": f"timm:{values['architecture']}",
        "size": known.get("input_size", [3, 224, 224])[1:],
        "mean": known.get("mean"),
        "std": known.get("std"),
        "licence": known.get("license") or None,
        "config": (values.get("model_args") or {}) | {"model_name": values["architecture"]},
    }


def _architecture(name: str) -> str:
    """The name without its tag. A repository's name tells only the library."""
    return name.split(":")[0] if "/" in name or name.startswith("hf:") else name.split(".")[0]


def read_weights(params: ModelParams) -> State:
    """Every tensor of the checkpoint, with the keys of nested dicts joined by dots."""
    from timm.models import load_state_dict  # transformers' and torchvision's do without it

    file = weights_file(params)
    try:
        with torch.serialization.safe_globals([Namespace]):  # timm's train.py saves its options
            return dict(_tensors(load_state_dict(str(file), weights_only=True)))
    except Exception as error:  # a damaged file fails in many ways
        if objects := _pickled_objects(file):
            raise CalituneError(
                f"model.weights: {file} holds Python objects ({abridge(objects, 3)}), and reading "
                "those could run any code. In the program that made it, save the tensors alone: "
                "torch.save(model.state_dict(), path)."
            ) from None
        cause = reason(error)
        cause = "" if "weights_only" in cause else f" ({cause})"  # which advises running a pickle
        raise CalituneError(
            f"model.weights: {file} is no safetensors file or state dict{cause}."
        ) from None


def _pickled_objects(file: Path) -> list[str]:
    try:
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    except Exception:  # it is no checkpoint at all
        return []


def _tensors(saved: Mapping, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in saved.items():
        if isinstance(value, Mapping):
            yield from _tensors(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            yield f"{prefix}{key}".replace("_orig_mod.", ""), value  # torch.compile, on any part


def unwrapped(state: State, backbone: Backbone) -> State:
    """The tensors under the prefix that holds most of the network's keys, without that prefix."""
    wanted = backbone.net.state_dict()
    counts = Counter(
        key[: start.end()]
        for key in state
        for start in re.finditer(r"^|\.", key)
        if key[start.end() :] in wanted
    )
    most = max(counts.values(), default=0)
    if most <= len(wanted) / 2:  # its library may yet know these names
        return state
    prefix, *others = (prefix for prefix, count in counts.items() if count == most)
    if others:
        raise CalituneError(
            f"model.weights holds {1 + len(others)} such networks, under "
            f"{abridge(map(repr, [prefix, *others]))}. Save the state dict of one alone."
        )
    if outside := [key for key in state if not key.startswith(prefix)]:
        progress.say(
            f"model.weights: the backbone is under {prefix!r}. Not used: {abridge(outside, 4)}."
        )
    return {k.removeprefix(prefix): tensor for k, tensor in state.items() if k.startswith(prefix)}


def load_weights(backbone: Backbone, state: State, heads: Iterable[str] = ()) -> None:
    """Load every tensor but those of the old head, which lie in the top modules of `heads`."""
    wanted, buffers = backbone.net.state_dict(), dict(backbone.net.named_buffers())
    misfits = [k for k in wanted if k not in state or state[k].shape != wanted[k].shape]
    old = {head.split(".")[0] for head in heads}
    known = wanted.keys() | buffers.keys()
    spare = [k for k in state if k not in known and k.split(".")[0] not in old]
    require_fit(backbone, misfits, spare, found=state)
    # The network's own state dict carries the layers' version numbers, which MNASNet demands.
    wanted.update({name: state[name] for name in wanted if name in state})
    backbone.net.load_state_dict(wanted)


def require_fit(
    backbone: Backbone, misfits: Iterable[str], spare: Iterable[str], found: Collection[str] = ()
) -> None:
    """Refuse missing or misshapen tensors, and spare ones, which show another architecture."""
    start = f"model.weights does not fit {backbone.spec.name}"
    if misfits := [key for key in misfits if not NOT_NEEDED.fullmatch(key)]:
        keys = f" The file has {abridge(found, 3)}." if found else ""
        raise CalituneError(
            f"{start}: {len(misfits)} tensors are missing or have another shape, such as "
            f"{misfits[0]}.{keys} Check that model.backbone names the network that saved it."
        )
    if spare := [key for key in spare if not NOT_NEEDED.fullmatch(key)]:
        raise CalituneError(
            f"{start}, which has no place for {abridge(spare, 2)}. "
            "Check that model.backbone names the network that saved it."
        )
