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
JSON_LINES = (".jsonl", ".ndjson", ".manifest")
_TEXTS = (".csv", ".tsv", ".xlsx", ".json", *JSON_LINES, ".txt")
_TABLES = (*_TEXTS, ".parquet")  # which may also hold images
# Nobody expects these to be read as images. Any other file that is left out is reported.
_PAPERWORK = (*_TEXTS, ".md", ".rst", ".xml", ".yaml", ".yml", ".dvc")
_NOTES = ("readme", "license", "licence", "dicomdir")


def walk(
    folder: Path, _prefix: str = "", _above: frozenset[Path] = frozenset()
) -> Iterator[tuple[str, Path]]:
    """Every file's id and path, sorted by name. Links are followed, but never in a circle.

    A folder that cannot be read is given in the place of its files, with a slash after its id.
    """
    real = folder.resolve()
    if real in _above:
        return
    try:
        with os.scandir(folder) as found:
            children = sorted(found, key=lambda child: child.name)
    except OSError:
        yield _prefix or "./", folder
        return
    for child in children:
        if child.name.startswith((".", "~$")) or child.name.lower() in _JUNK:
            continue
        id, path = _prefix + id_of(child.name), folder / child.name
        # `child.is_dir` raises for a link that leads to itself, or through a closed folder.
        if os.path.isdir(path) if child.is_symlink() else child.is_dir():  # noqa: PTH112
            yield from walk(path, f"{id}/", _above | {real})
        else:
            yield id, path


def id_of(path: str) -> str:
    """A file's id is its path below the source, with forward slashes and stray bytes escaped."""
    return os.fsencode(path).decode(errors="backslashreplace")


def find_images(folder: Path) -> Iterator[Path]:
    """The image files below `folder`, and any unreadable folder, so that it is reported too."""
    return (path for id, path in walk(folder) if id.endswith("/") or is_image(path))


def other_files(folder: Path) -> Iterator[Path]:
    """The files that `find_images` leaves out, and that a person might take for images."""
    files = (path for id, path in walk(folder) if not id.endswith("/"))
    return (path for path in files if not is_image(path) and not is_paperwork(path))


def is_image(path: Path) -> bool:
    """Judged by extension, or else by DICOM's signature: scanners use names such as IM0001."""
    if path.name.lower().endswith(SUFFIXES):
        return True
    if is_paperwork(path) or not os.access(path, os.R_OK) or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def is_paperwork(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith(_PAPERWORK) or name.startswith(_NOTES)


def is_note(id: str) -> bool:
    """Whether it is a README or a licence, and not a table such as license_plates.csv."""
    name = id.rpartition("/")[2].lower()
    return name.startswith(_NOTES) and (name.endswith(".txt") or not name.endswith(_TABLES))


def is_excluded(id: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches the name, or the path's end, of the file or a folder above it."""
    return any(
        fnmatchcase(f"/{id}/".lower(), f"*/{pattern.strip('/').lower()}/*") for pattern in patterns
    )


def tables_among(ids: Iterable[str]) -> list[str]:
    """The possible label tables, likeliest first, as every image may have a text or JSON file."""
    tables = [id for id in ids if id.lower().endswith(_TABLES) and not is_note(id)]
    return sorted(tables, key=lambda id: (id.lower().endswith((".txt", ".json")), id.count("/")))
