"""The files below a folder, without what operating systems and editors leave there."""

import os
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from calitune.dataset.pixels.formats import SUFFIXES

EXCLUDED = "matches data.exclude"
_JUNK = {
    *("__macosx", "icon\r", "__pycache__", "@eadir", "lost+found"),
    *("$recycle.bin", "system volume information", "thumbs.db", "ehthumbs.db", "desktop.ini"),
}
_TABLES = (".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".txt")
# Nobody expects these to be read as images. Any other file that is left out is reported.
_PAPERWORK = (*_TABLES, ".md", ".rst", ".xml", ".yaml", ".yml", ".dvc")
_NOTES = ("readme", "license", "licence", "dicomdir")


def walk(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file, sorted by name within each folder. Links are followed, but never in a circle."""
    real = folder.resolve()
    if real in _above:
        return
    with os.scandir(folder) as found:
        children = sorted(found, key=lambda child: child.name)
    for child in children:
        if child.name.startswith((".", "~$")) or child.name.lower() in _JUNK:
            continue
        if child.is_dir():
            yield from walk(folder / child.name, _above | {real})
        else:
            yield folder / child.name


def is_image(path: Path) -> bool:
    """By its name. Scanners name their DICOM files IM0001 or 1.2.840.7, so those are opened."""
    if path.name.lower().endswith(SUFFIXES):
        return True
    if is_paperwork(path) or not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def is_paperwork(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith(_PAPERWORK) or name.startswith(_NOTES)


def is_excluded(id: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches the name, or the path's end, of the file or a folder above it."""
    return any(
        fnmatchcase(f"/{id}/".lower(), f"*/{pattern.strip('/').lower()}/*") for pattern in patterns
    )


def tables_among(ids: Iterable[str]) -> list[str]:
    """The likeliest first: a source may also have a text or JSON file for every image."""
    tables = [
        id for id in ids if id.lower().endswith(_TABLES) and not id.lower().startswith(_NOTES)
    ]
    return sorted(tables, key=lambda id: (id.lower().endswith((".txt", ".json")), id.count("/")))


def files_by_id(folder: Path) -> dict[str, Path]:
    return {id_of(path, folder): path for path in walk(folder)}


def id_of(path: Path, folder: Path) -> str:
    """The path below `folder`, with forward slashes and any stray bytes escaped."""
    below = "/".join(path.parts[len(folder.parts) :])
    return os.fsencode(below).decode(errors="backslashreplace")
