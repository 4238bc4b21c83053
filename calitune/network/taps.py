"""Reading the outputs of a backbone's stages, whatever its library.

A tap is the name of the module that ends a stage. Forward hooks listen to it, so the backbone's
own code runs as it is.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn


@contextmanager
def hooked(
    net: nn.Module, names: Iterable[str], hook: Callable[..., None], before: bool = False
) -> Iterator[None]:
    """Call `hook(name, module, inputs, output)` after each named module, or `before` its output."""
    with ExitStack() as hooks:
        for name in names:
            module = net.get_submodule(name)
            register = module.register_forward_pre_hook if before else module.register_forward_hook
            hooks.enter_context(register(partial(hook, name)))
        yield


@contextmanager
def listening(net: nn.Module, names: Iterable[str]) -> Iterator[dict[str, Tensor]]:
    """Yield a dict that gets the output of each named module, in the order that they finish."""
    outputs: dict[str, Tensor] = {}
    caller = threading.get_ident()

    def keep(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
        output = output[0] if isinstance(output, tuple) else output
        # A server may run one model on several threads, each with hooks of its own.
        if isinstance(output, Tensor) and threading.get_ident() == caller:
            outputs.pop(name, None)
            outputs[name] = output

    with hooked(net, names, keep):
        yield outputs


@torch.no_grad()
def find_taps(
    net: nn.Module, stages: Sequence[Iterable[nn.Parameter]], images: Tensor
) -> list[str]:
    """For each of `stages`, the last of its modules to finish before a later stage's does.

    `images` are two different ones. A module that gives both the same output, as a position
    embedding does, is no tap.
    """
    stage_of = {id(p): index for index, stage in enumerate(stages) for p in stage}
    owner: dict[str, int] = {}
    for name, module in net.named_modules():
        owners = {stage_of.get(id(p), -1) for p in module.parameters()}
        if len(owners) == 1 and -1 not in owners:
            owner[name] = owners.pop()
    with listening(net, owner) as outputs:
        net(images)
    last: dict[int, str] = {}
    for name, output in outputs.items():
        if _shows_two_images(output) and owner[name] >= max(last, default=0):
            last[owner[name]] = name
    return list(last.values())


def _shows_two_images(output: Tensor) -> bool:
    """Whether it is two images' distinct features, tokens or maps, and not attention heads."""
    is_map = output.ndim == 4 and output.shape[2] in (output.shape[1], output.shape[3])
    return (is_map or output.ndim in (2, 3)) and len(output) == 2 and not torch.equal(*output)


def pooled(output: Tensor, class_token: bool) -> Tensor:
    """(N, features): the mean over positions and, if asked, the class token where there is one."""
    output = output.float()
    if output.ndim == 4:
        channels_first = output.shape[2] == output.shape[3]  # maps are square
        return output.mean((2, 3) if channels_first else (1, 2))
    if output.ndim == 2:
        return output
    tokens = output.shape[1]
    patches = math.isqrt(tokens) ** 2  # class and register tokens come before them
    mean_patch = output[:, -patches:].mean(1)
    if class_token and tokens > patches:
        return torch.cat([output[:, 0], mean_patch], dim=1)
    return mean_patch
