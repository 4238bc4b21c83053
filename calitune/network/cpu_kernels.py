"""Stand-ins for PyTorch's layers on a CPU: three are faster, and one avoids a crash."""

from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad

# The largest output side at which `SmallMapConv2d` wins. It gains most in the backward pass.
LARGEST_SIDE = {"training": 4, "inference": 2}
FEWEST_CHANNELS = 128
LARGEST_DEPTHWISE_SIDE = 64
FEWEST_ROWS = 128  # with fewer, repacking the weights costs more than `LinearByConvolution` gains
SAFE_CHANNELS = 16  # a whole vector register of them, under AVX-512


def use_faster_kernels(model: nn.Module) -> None:
    """Swap layers for faster equivalents, in place. Parameters and their names do not change."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and _is_wide_3x3(layer):
            layer.__class__ = SmallMapConv2d
        elif type(layer) is nn.Conv2d and _is_large_depthwise(layer):
            layer.__class__ = LargeDepthwiseConv2d
        elif type(layer) is nn.Linear and has_slow_matrix_products():
            layer.__class__ = LinearByConvolution


def _is_wide_3x3(conv: nn.Conv2d) -> bool:
    plain = conv.groups == 1 and conv.dilation == (1, 1) and conv.padding_mode == "zeros"
    square = conv.kernel_size == (3, 3) and conv.padding == (1, 1) and len(set(conv.stride)) == 1
    return plain and square and conv.in_channels >= FEWEST_CHANNELS


class SmallMapConv2d(nn.Conv2d):
    """A 3×3 convolution as one matrix product per kernel offset, for tiny feature maps.

    At 64 px a ResNet's last stage works on 2×2 maps. There most of a 3×3 kernel lies on padding,
    which these products skip, and the stock kernel's time goes into repacking weights.
    """

    def forward(self, x: Tensor) -> Tensor:
        largest = LARGEST_SIDE["training" if torch.is_grad_enabled() else "inference"]
        if not x.is_cpu or x.shape[2] != x.shape[3] or x.shape[2] > largest * self.stride[0]:
            return super().forward(x)
        y = _ByOffsets.apply(x, self.weight.to(x.dtype), self.stride[0])  # x may be bfloat16
        return y if self.bias is None else y + self.bias[:, None, None]


def _kernel_offsets(side: int, stride: int) -> list[tuple[tuple[int, int], Any, Any]]:
    """Each offset in the kernel, the outputs that it adds to and the inputs that it reads."""
    spans = []
    for offset in range(3):
        outputs = [o for o in range(-(-side // stride)) if 0 <= o * stride + offset - 1 < side]
        if outputs:
            first, last = outputs[0], outputs[-1]
            inputs = slice(first * stride + offset - 1, last * stride + offset, stride)
            spans.append((offset, slice(first, last + 1), inputs))
    return [
        ((i, j), (slice(None), out_y, out_x), (slice(None), in_y, in_x))
        for (i, out_y, in_y), (j, out_x, in_x) in product(spans, spans)
    ]


def _by_pixel(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1)  # (N, H, W, C)


def _by_offset(weight: Tensor) -> Tensor:
    return weight.permute(2, 3, 0, 1)  # (3, 3, out, in)


class _ByOffsets(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.offsets = _kernel_offsets(x.shape[2], stride)
        side = -(-x.shape[2] // stride)
        shape = (len(x), len(weight), side, side)
        y = torch.empty(shape, dtype=x.dtype, memory_format=torch.channels_last).zero_()
        for offset, outputs, inputs in ctx.offsets:
            read = _by_pixel(x)[inputs].contiguous()
            _by_pixel(y)[outputs].add_(read @ _by_offset(weight)[offset].T)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        x_grad, weight_grad = torch.zeros_like(x), torch.zeros_like(weight)
        for offset, outputs, inputs in ctx.offsets:
            grad = _by_pixel(grads[0])[outputs].contiguous()
            read = _by_pixel(x)[inputs].flatten(0, 2)
            _by_offset(weight_grad)[offset].addmm_(grad.flatten(0, 2).T, read)
            _by_pixel(x_grad)[inputs].add_(grad @ _by_offset(weight)[offset])
        return x_grad, weight_grad, None


def _is_large_depthwise(conv: nn.Conv2d) -> bool:
    depthwise = conv.groups == conv.in_channels == conv.out_channels
    plain = conv.stride == conv.dilation == (1, 1) and conv.padding_mode == "zeros"
    side = conv.kernel_size[0]
    centred = conv.kernel_size == (side, side) and conv.padding == (side // 2, side // 2)
    return depthwise and plain and centred and side in (5, 7)


class LargeDepthwiseConv2d(nn.Conv2d):
    """A depthwise convolution whose gradients are computed as (fast) forward convolutions.

    The stock backward pass of ConvNeXt's 7×7 kernels is half of a training step at 64 px.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or not torch.is_grad_enabled() or x.shape[3] > LARGEST_DEPTHWISE_SIDE:
            return super().forward(x)
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return _Depthwise.apply(x.to(dtype), self.weight.to(dtype), bias)


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return conv2d(x, weight, bias, padding=weight.shape[2] // 2, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        (x, weight), [grad] = ctx.saved_tensors, grads
        reach = weight.shape[2] // 2
        convolve = partial(conv2d, padding=reach, groups=len(weight))
        # The weight's gradient is the input, with the output's gradient as the kernel.
        weight_grad = convolve(_stacked(x, reach), _stacked(grad, reach).transpose(0, 1))
        bias_grad = grad.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        return convolve(grad, weight.flip(2, 3)), weight_grad.transpose(0, 1), bias_grad


def _stacked(images: Tensor, gap: int) -> Tensor:
    """A batch as one tall image, with `gap` rows of zeros below each of its images."""
    spaced = pad(_by_pixel(images), (0, 0, 0, 0, 0, gap))
    return spaced.flatten(0, 1)[None].permute(0, 3, 1, 2)


def has_slow_matrix_products() -> bool:
    """Whether this is an AMD CPU with AVX-512, where Intel MKL's products run at half speed."""
    cpu = torch.cpu.get_capabilities()
    return "AMD" in cpu.get("cpu_name", "") and bool(cpu.get("avx512_f"))


class LinearByConvolution(nn.Linear):
    """A linear layer computed as a 1×1 convolution, so that oneDNN runs it in place of MKL."""

    def forward(self, x: Tensor) -> Tensor:
        few_rows = x.shape[:-1].numel() < FEWEST_ROWS
        if not x.is_cpu or few_rows or torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        column = x.reshape(1, -1, 1, self.in_features).permute(0, 3, 1, 2)
        kernel = self.weight[:, None, None].permute(0, 3, 1, 2)
        # Dilation changes no 1×1 kernel. Without it, PyTorch would go back to MKL on one thread.
        y = conv2d(column, kernel, self.bias, dilation=2)
        return _by_pixel(y).reshape(*x.shape[:-1], self.out_features)


def subsample_before_convolving(model: nn.Module) -> None:
    """Run each strided 1×1 convolution on few channels as subsampling, then a stride of 1.

    In channels-last layout oneDNN, PyTorch's CPU kernels, writes its weight gradient out of bounds
    (uxlfoundation/oneDNN#6035). The stems of RepVGG, MobileOne and FastViT have one.
    """
    for conv in model.modules():
        if isinstance(conv, nn.Conv2d) and _at_risk(conv):
            conv.register_forward_pre_hook(partial(_subsample, conv.stride))
            conv.stride = (1, 1)


def _at_risk(conv: nn.Conv2d) -> bool:
    pointwise = conv.kernel_size == (1, 1) and conv.padding == (0, 0)
    return pointwise and conv.stride != (1, 1) and conv.in_channels // conv.groups < SAFE_CHANNELS


def _subsample(stride: tuple[int, ...], _conv: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, :, :: stride[0], :: stride[1]]
