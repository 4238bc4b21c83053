"""Faults that a user can fix, and how they reach the terminal."""

import errno
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

INTERRUPTED = "\nInterrupted. Nothing half-written was kept."


class CalituneError(ValueError):
    """Bad input or a bad setting. The message names the cause and, where there is one, the fix."""


def shorten_interrupts() -> None:
    """For a Ctrl-C before `plain_errors` is entered: importing torch takes seconds."""

    def hook(kind: type[BaseException], *details: Any) -> None:
        if kind is KeyboardInterrupt:
            print(INTERRUPTED, file=sys.stderr)
        else:
            sys.__excepthook__(kind, *details)

    sys.excepthook = hook


@contextmanager
def plain_errors() -> Iterator[None]:
    """End the program with a short message for faults that are not bugs of ours."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # class names may be in any script
    try:
        yield
    except CalituneError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print(INTERRUPTED, file=sys.stderr)
        sys.exit(130)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            sys.exit("error: the disk is full. Free some space and run the command again.")
        sys.exit(f"error: {error}")
