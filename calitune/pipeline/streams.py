"""The encoding of what a command or a stage prints."""

import io
import sys


def print_as_utf8() -> None:
    """On Windows, output into a file or a pipe would otherwise be in the locale's code page."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.encoding.lower() != "utf-8":
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
