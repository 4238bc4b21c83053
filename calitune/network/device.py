"""Where a model runs, and settings that last only while it does: the process may be a caller's."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from calitune.core.errors import CalituneError


def choose_device() -> torch.device:
    """CUDA, else MPS, else the CPU. CALITUNE_DEVICE overrules that, and is no parameter."""
    devices = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    available = [name for name, present in devices.items() if present]
    name = os.environ.get("CALITUNE_DEVICE", "").lower() or available[0]
    if name not in available:
        raise CalituneError(f"CALITUNE_DEVICE is {name}; this machine has {', '.join(available)}.")
    if name == "cuda":
        return torch.device(name, int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device(name)


def layout_for(device: torch.device) -> torch.memory_format:
    """On Apple's GPUs, channels-last BatchNorm has had wrong gradients (pytorch/pytorch#175189)."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Inside the block torch draws from `seed`. After it, the caller's draws go on as before."""
    device = choose_device()
    accelerators = [] if device.type == "cpu" else [device.index or 0]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        yield


@contextmanager
def exact_kernels(device: torch.device, deterministic: bool = True) -> Iterator[None]:
    """On CUDA: no TF32, so that logits match the CPU's, and if asked, kernels that repeat.

    An operation that has no such kernel still runs, and PyTorch warns of it by name.
    """
    with ExitStack() as restore:
        if device.type == "cuda":
            restore.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(deterministic, warn_only=True)
            for owner, setting, value in (
                (torch.backends.cudnn, "benchmark", not deterministic),
                (torch.backends.cudnn, "deterministic", deterministic),
                (torch.backends.cudnn.conv, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
                (torch.backends.cuda.matmul, "fp32_precision", "ieee"),
            ):
                restore.callback(setattr, owner, setting, getattr(owner, setting))
                setattr(owner, setting, value)
            if deterministic and torch.is_grad_enabled():
                # Under warn_only, fused attention keeps a backward pass that does not repeat.
                restore.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy to the device. On CUDA the host does not wait for the copy."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
