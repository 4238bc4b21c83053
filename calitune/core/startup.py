"""Settings for a process that is calitune's own: a stage or a command, never a caller's program."""

import atexit
import gc
import os
import sys
from typing import NoReturn

# docs/install.md lists these for programs that import calitune.
NO_TELEMETRY = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Transformers would ask a service of Hugging Face's to convert a model's older weights.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "DVC_NO_ANALYTICS": "1",
}


def begin_process() -> None:
    """Call this before the libraries are imported, since they read their settings only then."""
    os.environ.update(NO_TELEMETRY)
    spare_garbage_collection()


def spare_garbage_collection() -> None:
    """Keep the garbage collector from scanning again and again all that importing torch makes.

    Those full scans, and the ones at exit, are a third of a stage's start-up. Young garbage,
    which may hold images, is still collected.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)


def start_lightly() -> NoReturn:
    """Only the scripts of a 0.1.0 project call this, before they import modules that have moved.

    They also import `errors.shorten_interrupts`, so both names must stay.
    """
    sys.exit(
        "error: this project's scripts are from calitune 0.1.0, and a later release is installed. "
        "Run `calitune upgrade`."
    )
