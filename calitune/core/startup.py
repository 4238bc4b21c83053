"""Settings for a process that is calitune's own: a stage or a command, never a caller's program."""

import atexit
import gc


def spare_garbage_collection() -> None:
    """Keep the garbage collector from scanning again and again all that importing torch makes.

    Those full scans, and the ones at exit, are a third of a stage's start-up. Young garbage,
    which may hold images, is still collected.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)


start_lightly = spare_garbage_collection
