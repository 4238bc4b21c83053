"""Finding BatchNorm layers and swapping in GroupNorm. The policy is in finetune/batchnorm.py."""

import math

from torch import Tensor, nn

GROUPS = 4

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


def batch_norms(model: nn.Module) -> dict[str, BatchNorm]:
    return {name: m for name, m in model.named_modules() if isinstance(m, BatchNorm)}


def activation_of(norm: nn.Module) -> nn.Module:
    """The dropout and activation that timm keeps inside some norm layers, as children."""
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
    """Replace each BatchNorm2d in place by a GroupNorm with the same scale and shift."""
    for name, old in batch_norms(model).items():
        if isinstance(old, nn.BatchNorm2d):
            model.set_submodule(name, GroupNormAct(old))
