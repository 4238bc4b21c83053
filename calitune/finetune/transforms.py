"""`finetune.augment`: torchvision's transforms, by name."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches

import numpy as np
import torch
from pydantic import JsonValue
from torchvision.transforms import InterpolationMode, v2

from calitune.core.errors import CalituneError, reason
from calitune.core.shape import Shape

_KNOWN = {
    name.casefold(): kind
    for name, kind in vars(v2).items()
    if isinstance(kind, type) and issubclass(kind, v2.Transform) and kind is not v2.Transform
}


class Transforms:
    """Transforms of one uint8 picture at a time. The result is resized to the picture's `size`."""

    def __init__(self, listed: Sequence[JsonValue], size: Shape) -> None:
        self.steps = [_tried(each, size) for each in listed]
        self.resize = v2.Resize(size, InterpolationMode.BILINEAR)

    def __call__(self, pictures: np.ndarray, seeds: Sequence[int]) -> np.ndarray:
        """(N, H, W, 3). Each picture has its own seed, so its batch and process play no part."""
        results = np.empty_like(pictures)
        with torch.random.fork_rng([]):
            for row, seed in enumerate(seeds):
                torch.default_generator.manual_seed(seed)
                picture = torch.from_numpy(pictures[row]).permute(2, 0, 1)
                for step in self.steps:
                    picture = step(picture)
                results[row] = self.resize(picture).permute(1, 2, 0).numpy()
        return results


def _tried(item: JsonValue, size: Shape) -> v2.Transform:
    """The transform, once it has turned a black picture of `size` into a uint8 picture."""
    step = _built(item, size)
    try:
        with torch.random.fork_rng([]):
            result = step(torch.zeros(3, *size, dtype=torch.uint8))
        if result.dtype != torch.uint8 or result.ndim != 3 or len(result) not in (1, 3):
            raise TypeError("its result is no uint8 picture; calitune normalises by itself")
    except Exception as error:  # the transform's own code
        raise CalituneError(
            f"finetune.augment: {item} does not work on one picture ({reason(error)})."
        ) from None
    return step


def _built(item: JsonValue, size: Shape) -> v2.Transform:
    """From `Name`, or from `{Name: {argument: value}}`. RandomApply and its kin hold more."""
    (name, given), *more = item.items() if isinstance(item, Mapping) and item else [(item, None)]
    if more or not isinstance(name, str) or not isinstance(given, Mapping | None):
        raise CalituneError(
            f"finetune.augment has {item}. Each item is a name, or one name with its arguments, "
            "such as {ColorJitter: {brightness: 0.2}}."
        )
    if name.casefold() not in _KNOWN:
        close = [_KNOWN[each].__name__ for each in get_close_matches(name.casefold(), _KNOWN)]
        hint = f" Close matches: {', '.join(close)}." if close else ""
        raise CalituneError(f"finetune.augment: torchvision.transforms.v2 has no {name}.{hint}")
    arguments: dict[str, object] = dict(given or {})
    if isinstance(inner := arguments.get("transforms"), list):
        arguments["transforms"] = [_tried(each, size) for each in inner]  # a trial may skip them
    try:
        if "interpolation" in arguments:
            arguments["interpolation"] = InterpolationMode(str(arguments["interpolation"]).lower())
        if "policy" in arguments:
            arguments["policy"] = v2.AutoAugmentPolicy(str(arguments["policy"]).lower())
        return _KNOWN[name.casefold()](**arguments)
    except (TypeError, ValueError) as error:
        raise CalituneError(f"finetune.augment: {name}: {reason(error)}") from None
