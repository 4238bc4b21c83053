"""Settings of the whole process. A caller's program gets only those that turn telemetry off."""

import atexit
import ctypes
import gc
import os
import platform
import signal
import sys
from typing import NoReturn

NO_TELEMETRY = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Transformers would ask a service of Hugging Face's to convert a model's older weights.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "DVC_NO_ANALYTICS": "1",
}
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def opt_out_of_telemetry() -> None:
    """In a program that imports calitune. A variable that the program has set stays as it is."""
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)


def begin_process() -> None:
    """Turn telemetry off and tune memory. Libraries read their settings on import: call first."""
    os.environ.update(NO_TELEMETRY)
    # By default SIGTERM ends a process at once, and would leave its scratch files behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    spare_garbage_collection()
    keep_freed_memory()


def spare_garbage_collection() -> None:
    """Make full garbage collections rare, and skip those at exit.

    Scanning the objects that importing torch makes is a third of a stage's start-up. Young
    generations, which may hold images, are still collected.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)


def keep_freed_memory() -> None:
    """Make glibc reuse freed memory, or every batch would page-fault its activations in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it accepts
        mallopt(M_TRIM_THRESHOLD, 256 * 2**20)


def start_lightly() -> NoReturn:
    """The scripts in a project of 0.1.0 call this first, so it must keep its name and place."""
    sys.exit("error: this project is from an earlier release of calitune. Run `calitune upgrade`.")
