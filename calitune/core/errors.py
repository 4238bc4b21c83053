"""Faults that a user can fix, how to word them, and how they reach the terminal."""

import errno
import io
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

REASON_LENGTH = 480  # characters
INTERRUPTED = "\nInterrupted. Nothing half-written was kept."
OUT_OF_MEMORY = (
    "memory ran out. Close other programs, or lower finetune.batch_size or data.image_size."
)
_CONTROL = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the line feed
# How files start that stand where an image or a table was expected, and what they are.
_STAND_INS = {
    b"version https://git-lfs": "a Git LFS pointer, without the content: run `git lfs pull`",
    b"\x93NUMPY": "an .npy array: save it with `numpy.savez(FILE, images=..., labels=...)` as .npz",
}


class CalituneError(ValueError):
    """Bad input or a bad setting. The message names the cause and, where there is one, the fix."""


def stand_in(start: bytes) -> str | None:
    """What a file that starts with these bytes is and how to mend that, for the usual mix-ups."""
    return next((what for sign, what in _STAND_INS.items() if start.startswith(sign)), None)


def missing_extra(format: str, extra: str, packages: str) -> CalituneError:
    return CalituneError(f"{format} needs the extra calitune[{extra}]: pip install {packages}")


def is_out_of_memory(error: BaseException) -> bool:
    # PyTorch and ONNX Runtime raise a generic error, so only its message tells.
    signs = ("can't allocate memory", "out of memory", "bad_alloc", "failed to allocate memory")
    return (
        isinstance(error, MemoryError)
        or getattr(error, "errno", None) == errno.ENOMEM
        or any(sign in str(error).lower() for sign in signs)
    )


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def reason(error: Exception) -> str:
    """A library's error and its cause on one line, to quote in a message of ours.

    It raises MemoryError where memory ran out, which is no fault of the file.
    """
    if is_out_of_memory(error):
        raise MemoryError from error
    lines = _lines_of(error)
    # A long message says first what failed and last why, with advice or a traceback between.
    lines = lines[:1] + lines[1:][-2:]
    first_cause: BaseException = error
    for _ in range(10):  # not `while`, since an error can be its own cause
        first_cause = first_cause.__cause__ or first_cause
    if (cause := _lines_of(first_cause)[0]) not in " ".join(lines):
        lines.append(f"Cause: {cause}")
    most = REASON_LENGTH // len(lines)
    shortened = (line if len(line) <= most else f"{line[:most]}…" for line in lines)
    return " ".join(shortened).removesuffix(".")


def _lines_of(error: BaseException) -> list[str]:
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error))  # PyTorch colours some messages
    return [line.strip() for line in text.splitlines() if line.strip()] or [type(error).__name__]


def shorten_interrupts() -> None:
    """The scripts in a project of 0.1.0 import this, before they are told to upgrade."""


@contextmanager
def plain_errors() -> Iterator[None]:
    """End the program with a short message for faults that are not bugs of ours."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # class names may be in any script
    try:
        yield
    except CalituneError as error:
        sys.exit(printable(f"error: {error}"))
    except KeyboardInterrupt:
        print(INTERRUPTED, file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        if is_out_of_memory(error):
            sys.exit(f"error: {OUT_OF_MEMORY}")
        if not isinstance(error, OSError):
            raise
        if is_disk_full(error):
            sys.exit("error: the disk is full. Free some space and run the command again.")
        sys.exit(printable(f"error: {error}"))


def printable(text: str) -> str:
    """The text with its control characters spelt out, so that a terminal does not obey them."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def abridge(names: Iterable[str], most: int = 10, separator: str = ", ") -> str:
    """The first few names and a count of the rest."""
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return separator.join(map(printable, names[:most])) + rest
