"""The files below a folder, without what operating systems and editors leave there."""

import os
from collections.abc import Iterator
from pathlib import Path

_JUNK = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}


def walk(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file, sorted by name within each folder. Links are followed, but never in a circle."""
    real = folder.resolve()
    if real in _above:
        return
    with os.scandir(folder) as found:
        children = sorted(found, key=lambda child: child.name)
    for child in children:
        if child.name.startswith(".") or child.name.lower() in _JUNK:
            continue
        if child.is_dir():
            yield from walk(folder / child.name, _above | {real})
        else:
            yield folder / child.name


def files_by_id(folder: Path) -> dict[str, Path]:
    return {id_of(path, folder): path for path in walk(folder)}


def id_of(path: Path, folder: Path) -> str:
    """The path below `folder`, with forward slashes and any stray bytes escaped."""
    below = "/".join(path.parts[len(folder.parts) :])
    return os.fsencode(below).decode(errors="backslashreplace")
