"""Reading the outputs of a backbone's stages, whatever its library.

A tap is the name of the module that ends a stage. Forward hooks listen to it, so the backbone's
own code runs as it is.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn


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

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(net.get_submodule(name).register_forward_hook(partial(keep, name)))
        yield outputs


@torch.no_grad()
def find_taps(
    net: nn.Module, stages: Sequence[Iterable[nn.Parameter]], images: Tensor
) -> list[str]:
    """For each of `stages`, the last module to finish whose parameters are all that stage's."""
    stage_of = {id(p): index for index, stage in enumerate(stages) for p in stage}
    owner = {}
    for name, module in net.named_modules():
        owners = {stage_of.get(id(p)) for p in module.parameters()}
        if len(owners) == 1:
            owner[name] = owners.pop()
    with listening(net, owner) as outputs:
        net(images)
    last = {owner[name]: name for name, output in outputs.items() if len(output) == len(images)}
    return [last[index] for index in range(len(stages)) if index in last]


def pooled(output: Tensor) -> Tensor:
    """(N, channels): a map averaged over space, or tokens averaged over the sequence."""
    output = output.float()
    if output.ndim == 4:
        channels_first = output.shape[2] == output.shape[3]  # maps are square
        return output.mean((2, 3) if channels_first else (1, 2))
    return output.mean(1) if output.ndim == 3 else output
