"""Where a model runs, and the settings that make it fast there."""

import ctypes
import os
import platform
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from calitune.core.errors import CalituneError
from calitune.network.small_maps import use_small_map_convolutions

Model = TypeVar("Model", bound=nn.Module)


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


def tune_process(deterministic: bool = True) -> None:
    """Settings for the whole process: for stages and commands, never for a caller's program."""
    if platform.libc_ver()[0] == "glibc":
        # By default each large tensor is mapped and unmapped, at 30,000 page faults a step.
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**30)
    if (device := choose_device()).type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # logits must match the CPU's
        torch.backends.cudnn.benchmark = not deterministic
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True, warn_only=True)


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def place(model: Model) -> Model:
    """Move `model` to the device, in the layout and with the kernels that are fastest."""
    model.to(choose_device())
    for conv in model.modules():
        if isinstance(conv, nn.Conv2d):
            conv.weight.data = conv.weight.data.contiguous(memory_format=torch.channels_last)
    use_small_map_convolutions(model)
    return model


def send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy to the device. On CUDA the host does not wait for the copy."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
