"""Reading the outputs of a backbone's stages, whatever its library.

A tap is the name of the module that ends a stage. Forward hooks listen to it, so the backbone's
own code runs as it is.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

from calitune.core.card import BackboneSpec
from calitune.core.shape import Shape

STRIDES = (16, 14, 8, 4, 32, 2, 7, 28, 64)  # of tokens, in pixels
MOST_OTHER_TOKENS = 9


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
    net: nn.Module, stages: Sequence[Iterable[nn.Parameter]], images: Tensor, spec: BackboneSpec
) -> tuple[list[str], str | None]:
    """The taps of the stages below the top one, and the last module that gives the top one's map.

    A stage's tap is the last of its modules to finish before a later stage's does. `images` are two
    different ones. A module that gives both the same output, as a position embedding does, is none.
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
    top = None
    for name, output in outputs.items():
        if len(output) != 2 or torch.equal(*output):
            continue
        grid = as_map(output, spec)  # which attention heads, among others, are not
        if owner[name] == len(stages) - 1:
            top = name if grid is not None and grid[0, 0].numel() > 1 else top
        elif (grid is not None or output.ndim in (2, 3)) and owner[name] >= max(last, default=0):
            last[owner[name]] = name
    return list(last.values()), top


def as_map(output: Tensor, spec: BackboneSpec) -> Tensor | None:
    """(N, channels, H, W), from a map in either layout or from tokens; None if it is neither."""
    if output.ndim == 3 and (grid := _grid_of(output.shape[1], spec.size)):
        patches = output[:, -grid.area :]  # class and register tokens come before them
        return patches.unflatten(1, grid).permute(0, 3, 1, 2)
    if output.ndim != 4:
        return None
    layouts = [output, output.permute(0, 3, 1, 2)]
    fitting = (
        m for m in layouts[:: -1 if spec.channels_last else 1] if _fits(m.shape[2:], spec.size)
    )
    return next(fitting, None)


def _fits(grid: Sequence[int], size: Shape) -> bool:
    """Whether a map has the input's proportions, give or take the rounding of a stride."""
    error = abs(grid[0] * size.width - grid[1] * size.height)
    return error == 0 or (not size.is_square and error < size.height + size.width)


def _grid_of(tokens: int, size: Shape) -> Shape | None:
    """The patches' rows and columns: those of the stride that leaves the fewest other tokens.

    A stride that divides both sides comes first, as a transformer's input is whole patches.
    """
    if size.is_square:
        return Shape.of(math.isqrt(tokens))
    fitting = []
    for stride, rounded in product(STRIDES, (math.floor, math.ceil)):
        grid = Shape(rounded(size.height / stride), rounded(size.width / stride))
        if max(1, tokens - MOST_OTHER_TOKENS) <= grid.area <= tokens:
            fitting.append((math.gcd(*size) % stride == 0, grid))
    return max(fitting, key=lambda each: (each[0], each[1].area))[1] if fitting else None


def mean_of(output: Tensor, spec: BackboneSpec, class_token: bool) -> Tensor:
    """(N, features): the mean over positions and, if asked, the class token where there is one."""
    output = output.float()
    if (grid := as_map(output, spec)) is None:
        return output if output.ndim == 2 else output.mean(1)
    if class_token and output.ndim == 3 and output.shape[1] > grid.shape[2] * grid.shape[3]:
        return torch.cat([output[:, 0], grid.mean((2, 3))], dim=1)
    return grid.mean((2, 3))


def maximum_of(output: Tensor | None, spec: BackboneSpec) -> list[Tensor]:
    """The (N, channels) maximum over positions, which a small defect moves; none without a map."""
    grid = None if output is None else as_map(output, spec)
    return [] if grid is None else [grid.amax((2, 3)).float()]
