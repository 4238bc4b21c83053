"""The processes of a run under `torchrun`. Without it there is one, of rank 0."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar

import torch
from torch import Tensor, distributed

from calitune.core import progress
from calitune.core.errors import CalituneError
from calitune.network.device import choose_device

_is_joined = ContextVar("is_joined", default=False)


@contextmanager
def joined(is_own_program: bool = True) -> Iterator[None]:
    """Join torchrun's process group. Not under `calitune.fit`, whose caller may have its own."""
    if not is_own_program or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    device = choose_device()
    if device.type == "mps":
        raise CalituneError(
            "several processes cannot share an Apple GPU. Run the stage without torchrun, "
            "or set CALITUNE_DEVICE=cpu."
        )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    has_nccl = device.type == "cuda" and distributed.is_nccl_available()  # Windows has none
    distributed.init_process_group("nccl" if has_nccl else "gloo")
    _is_joined.set(True)
    try:
        with nullcontext() if is_first() else progress.shown(None):
            yield
    finally:
        _is_joined.set(False)
        distributed.destroy_process_group()


def count() -> int:
    return distributed.get_world_size() if _is_joined.get() else 1


def rank() -> int:
    return distributed.get_rank() if _is_joined.get() else 0


def is_first() -> bool:
    """Whether this is rank 0, which alone prints and writes."""
    return rank() == 0


def total(values: Tensor) -> Tensor:
    if count() > 1:
        values = values.clone()
        distributed.all_reduce(values)
    return values


def wait_for_all() -> None:
    if count() > 1:
        distributed.barrier()
