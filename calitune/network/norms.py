"""BatchNorm layers: finding them, fitting them to new images, and turning them into GroupNorm."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

GROUPS = 4

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


def batch_norms(model: nn.Module) -> dict[str, BatchNorm]:
    return {name: m for name, m in model.named_modules() if isinstance(m, BatchNorm)}


@torch.no_grad()
def estimate_statistics(model: nn.Module, norms: list[BatchNorm], images: Tensor) -> None:
    """Replace the running statistics of `norms` by those of `images`."""
    momenta = [norm.momentum for norm in norms]
    model.eval()
    for norm in norms:
        norm.training, norm.momentum = True, 1.0
    model(images)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.training, norm.momentum = False, momentum


def activation_of(norm: nn.Module) -> nn.Module:
    """timm keeps a block's dropout and activation inside some norm layers, as children."""
    return nn.Sequential(*norm.children())


class GroupNormAct(nn.GroupNorm):
    def __init__(self, old: BatchNorm) -> None:
        groups = math.gcd(GROUPS, old.num_features)
        device = None if old.running_mean is None else old.running_mean.device
        super().__init__(groups, old.num_features, old.eps, device=device)
        if old.affine:
            self.weight, self.bias = old.weight, old.bias
        self.activation = activation_of(old)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(super().forward(x))


def swap_in_groupnorm(model: nn.Module) -> None:
    """The swap alone. It ruins a trained network: see `convert_to_groupnorm`."""
    for name, old in batch_norms(model).items():
        if isinstance(old, nn.BatchNorm2d):
            model.set_submodule(name, GroupNormAct(old))


@torch.no_grad()
def convert_to_groupnorm(model: nn.Module, images: Tensor) -> None:
    """Swap, then set each layer's scale and shift to give the old outputs' mean and deviation.

    Layers are fitted in the order of one forward pass, each on the input that the layers
    fitted before it really give, so errors do not pile up.
    """
    wanted = {}

    def record(name: str, old: BatchNorm, x: Tensor) -> None:
        y = torch.nn.functional.batch_norm(
            x, old.running_mean, old.running_var, old.weight, old.bias, eps=old.eps
        )
        wanted[name] = torch.std_mean(y, (0, 2, 3))

    def fit(name: str, new: GroupNormAct, x: Tensor) -> None:
        y = torch.nn.functional.group_norm(x, new.num_groups, eps=new.eps)
        std, mean = torch.std_mean(y, (0, 2, 3))
        old_std, old_mean = wanted[name]
        new.weight.copy_(new.weight.sign() * old_std / std.clamp_min(1e-3))
        new.bias.copy_(old_mean - new.weight * mean)

    model.eval()
    names = [name for name, m in batch_norms(model).items() if isinstance(m, nn.BatchNorm2d)]
    with _on_input(model, names, record):
        model(images)
    swap_in_groupnorm(model)
    with _on_input(model, names, fit):
        model(images)


@contextmanager
def _on_input(
    model: nn.Module, names: Iterable[str], call: Callable[[str, Any, Tensor], None]
) -> Iterator[None]:
    with ExitStack() as hooks:
        for name in names:
            layer = model.get_submodule(name)
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda m, args, name=name: call(name, m, args[0]))
            )
        yield
