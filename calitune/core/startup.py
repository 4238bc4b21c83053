"""Settings for a process that is calitune's own: a stage or a command, never a caller's program."""

import atexit
import gc
import sys
from typing import NoReturn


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
