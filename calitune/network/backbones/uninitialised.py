"""Building a network without drawing the random weights that saved ones are about to replace.

The meta device would not do: it also skips the buffers that a network computes and never saves.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

# timm draws a truncated normal as the inverse error function of a uniform.
DRAWS = {"uniform_", "normal_", "trunc_normal_", "kaiming_uniform_", "kaiming_normal_", "erfinv_"}


class Uninitialised(TorchFunctionMode):
    """In this block, and on this thread alone, a parameter gets zeros in place of random values."""

    def __torch_function__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if isinstance(target, nn.Parameter) and getattr(func, "__name__", "") in DRAWS:
            target.detach().zero_()
            return target
        return func(*args, **kwargs)
