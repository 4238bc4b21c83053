"""Settings for a process that is calitune's own: a stage or a command, never a caller's program."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from typing import NoReturn

# docs/guides/install.md lists these for programs that import calitune.
NO_TELEMETRY = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Transformers would ask a service of Hugging Face's to convert a model's older weights.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "DVC_NO_ANALYTICS": "1",
}
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def begin_process() -> None:
    """Call this before the libraries are imported, since they read their settings only then."""
    os.environ.update(NO_TELEMETRY)
    spare_garbage_collection()
    keep_freed_memory()


def spare_garbage_collection() -> None:
    """Keep the garbage collector from scanning again and again all that importing torch makes.

    Those full scans, and the ones at exit, are a third of a stage's start-up. Young garbage,
    which may hold images, is still collected.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)


def keep_freed_memory() -> None:
    """glibc would give each batch's activations back to Linux, and fault them in for the next."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it accepts
        mallopt(M_TRIM_THRESHOLD, 256 * 2**20)


def start_lightly() -> NoReturn:
    """The scripts in a project of 0.1.0 call this first, so it must keep its name and place."""
    sys.exit("error: this project is from an earlier release of calitune. Run `calitune upgrade`.")
