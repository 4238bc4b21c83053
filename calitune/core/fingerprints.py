"""Digests of calitune's own code, for a project's pins, for caches and for checkpoints."""

import hashlib
from collections.abc import Iterable, Sequence
from importlib.metadata import distributions
from pathlib import Path

from calitune.core.paths import PACKAGE

SOURCE_SUFFIXES = (".py", ".yaml", ".html", ".css", ".js")


def text_digest(content: bytes) -> str:
    """A digest that treats CRLF as LF, since git may check a file out with either."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def source_digest(places: Iterable[Path]) -> str:
    """A digest of these files and of the source files in these folders, wherever they lie."""
    lines = []
    for place in places:
        for file in (place, *place.rglob("*")):
            name = file.relative_to(place.parent)
            # A wheel has the template inside the package, and a checkout has it outside.
            is_skipped = any(part[0] == "." or part == "template" for part in name.parts)
            if file.suffix in SOURCE_SUFFIXES and not is_skipped:
                lines.append(f"{name.as_posix()} {text_digest(file.read_bytes())}")
    return text_digest("\n".join(sorted(lines)).encode())


def code_digest(folders: Sequence[str], libraries: Sequence[str]) -> str:
    """A digest of these folders of calitune, and of these libraries' versions."""
    versions = [(name, found.version) for name in libraries for found in distributions(name=name)]
    return text_digest(repr((source_digest(PACKAGE / name for name in folders), versions)).encode())
