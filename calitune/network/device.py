"""Choosing a device, and scoped seeds and kernel settings that restore a caller's own on exit."""

import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.backends import cuda, cudnn

from calitune.core.errors import CalituneError

FULL_PRECISION, REPEATABLE, REPEATABLE_GRADIENTS = range(3)  # each need includes those before it
ATTENTION_KERNELS = (
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
)


def choose_device() -> torch.device:
    """CUDA, else MPS, else the CPU. The environment variable CALITUNE_DEVICE overrides that."""
    devices = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    available = [name for name, present in devices.items() if present]
    asked_for = os.environ.get("CALITUNE_DEVICE", "").lower()
    name, _, number = (asked_for or available[0]).partition(":")
    if name not in available or (number and not number.isdecimal()):
        has = ", ".join(available)
        raise CalituneError(f"CALITUNE_DEVICE is {asked_for}; this machine has {has}.")
    if name != "cuda":
        return torch.device(name)
    # Under torchrun, the processes take consecutive GPUs.
    index, count = (
        int(number or 0) + int(os.environ.get("LOCAL_RANK", 0)),
        torch.cuda.device_count(),
    )
    if index >= count:
        raise CalituneError(
            f"this process needs GPU {index}, counting from 0, and the machine has {count}. "
            "Check CALITUNE_DEVICE, and give torchrun at most one process per GPU."
        )
    device = torch.device(name, index)
    if not (fault := _unsupported(device)):
        return device
    if asked_for:
        raise CalituneError(f"CALITUNE_DEVICE is {asked_for}, but {fault}")
    warnings.warn(f"calitune uses the CPU, because {fault}", stacklevel=1)  # from here, so once
    return torch.device("cpu")


def _unsupported(device: torch.device) -> str | None:
    """Why this build of PyTorch cannot run on the GPU, which it still calls available, or None."""
    listed = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    built_for = [(kind, divmod(int(number), 10)) for kind, number in listed]  # none under ROCm
    own = torch.cuda.get_device_capability(device)
    # Compiled kernels (sm) run on later cards of one generation, and PTX (compute) on any later.
    if not built_for or any(
        built <= own and (kind == "compute" or built[0] == own[0]) for kind, built in built_for
    ):
        return None
    oldest = min(built for _, built in built_for)
    lack = (
        f"needs {oldest[0]}.{oldest[1]} or more. One for an older"
        if own < oldest
        else "has no kernels for it. One for a newer"
    )
    return (
        f"{torch.cuda.get_device_name(device)} has compute capability {own[0]}.{own[1]}, and this "
        f"build of PyTorch {lack} CUDA may run it."
    )


def layout_for(device: torch.device) -> torch.memory_format:
    """Channels last, except on MPS, where BatchNorm's gradients break (pytorch/pytorch#175189)."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's generators inside the block, and restore the caller's state after it."""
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
def with_gradients() -> Iterator[None]:
    """Undo a caller's `no_grad` or `inference_mode`, to build, copy or train a model."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@dataclass(frozen=True)
class _KernelSettings:
    """Those of PyTorch's settings that `exact_kernels` changes. All threads share them."""

    deterministic: bool
    warn_only: bool
    cudnn_deterministic: bool
    cudnn_benchmark: bool
    precisions: tuple[str, str]  # of convolutions and of matrix products
    attention: tuple[bool, ...]  # whether the plain kernel, and each fused one, is allowed

    @classmethod
    def read(cls) -> "_KernelSettings":
        return cls(
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
            cudnn.deterministic,
            cudnn.benchmark,
            (cudnn.conv.fp32_precision, cuda.matmul.fp32_precision),  # type: ignore[attr-defined]
            tuple(is_enabled() for is_enabled, _ in ATTENTION_KERNELS),
        )

    def apply(self) -> None:
        torch.use_deterministic_algorithms(self.deterministic, warn_only=self.warn_only)
        cudnn.deterministic, cudnn.benchmark = self.cudnn_deterministic, self.cudnn_benchmark
        cudnn.conv.fp32_precision, cuda.matmul.fp32_precision = self.precisions  # type: ignore[attr-defined]
        for (_, enable), allowed in zip(ATTENTION_KERNELS, self.attention, strict=True):
            enable(allowed)


class _OpenBlocks:
    """The open `exact_kernels` blocks of all threads. The strictest one's settings apply."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.needs: list[int] = []

    @contextmanager
    def block(self, need: int) -> Iterator[None]:
        with self.lock:
            if not self.needs:
                self.callers_settings = _KernelSettings.read()
            self.needs.append(need)
            self.settings().apply()
        try:
            yield
        finally:
            with self.lock:
                self.needs.remove(need)
                self.settings().apply()

    def settings(self) -> _KernelSettings:
        if not self.needs:
            return self.callers_settings
        need, attention = max(self.needs), self.callers_settings.attention
        # Under warn_only, fused attention keeps its non-deterministic backward pass.
        if need == REPEATABLE_GRADIENTS:
            attention = (True, False, False, False)
        repeats = need >= REPEATABLE
        return _KernelSettings(
            deterministic=repeats,
            warn_only=True,
            cudnn_deterministic=repeats,
            cudnn_benchmark=not repeats,
            precisions=("ieee", "ieee"),
            attention=attention,
        )


_open_blocks = _OpenBlocks()
_apple_gpu = threading.RLock()  # two threads at once can abort the process (pytorch/pytorch#197805)


@contextmanager
def exact_kernels(device: torch.device, deterministic: bool = True) -> Iterator[None]:
    """On CUDA: no TF32, so that logits match the CPU's, and if asked, deterministic kernels.

    An operation that has no such kernel still runs, and PyTorch warns of it by name.
    On an Apple GPU, one thread at a time enters the block.
    """
    need = FULL_PRECISION
    if deterministic:
        need = REPEATABLE_GRADIENTS if torch.is_grad_enabled() else REPEATABLE
    guards: dict[str, AbstractContextManager] = {
        "cuda": _open_blocks.block(need),
        "mps": _apple_gpu,
    }
    with guards.get(device.type, nullcontext()):
        yield


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has bfloat16. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy to the device. On CUDA the host does not wait for the copy."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
