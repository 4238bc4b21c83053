"""A way around a crash in oneDNN, PyTorch's CPU kernels (uxlfoundation/oneDNN#6035).

The weight gradient of a strided 1×1 convolution on a few channels, stored channels last, is
written out of bounds. The stems of RepVGG, MobileOne and FastViT have such a convolution.
"""

from functools import partial

from torch import Tensor, nn

SAFE_CHANNELS = 16  # a whole vector register of them, under AVX-512


def subsample_before_convolving(model: nn.Module) -> None:
    """Have those convolutions read every n-th pixel at a stride of 1, which gives the same sums."""
    for conv in model.modules():
        if isinstance(conv, nn.Conv2d) and _at_risk(conv):
            conv.register_forward_pre_hook(partial(_subsample, conv.stride))
            conv.stride = (1, 1)


def _at_risk(conv: nn.Conv2d) -> bool:
    pointwise = conv.kernel_size == (1, 1) and conv.padding == (0, 0)
    return pointwise and conv.stride != (1, 1) and conv.in_channels // conv.groups < SAFE_CHANNELS


def _subsample(stride: tuple[int, ...], _conv: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, :, :: stride[0], :: stride[1]]
