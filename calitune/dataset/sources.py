"""List the labelled images of any kind of source, and settle its classes."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from calitune.core.errors import CalituneError
from calitune.dataset.arrays import list_arrays
from calitune.dataset.entries import Entry, Listing, some
from calitune.dataset.folders import list_folders
from calitune.dataset.label_table import list_table
from calitune.params.data import DataParams
from calitune.records.findings import Finding

MAX_CLASSES = 10_000


def list_source(params: DataParams, scratch: Path) -> Listing:
    source = Path(params.source)
    if params.group_column and not params.table:
        raise CalituneError("data.group_column names a column of a table: set data.table too.")
    if source.is_dir():
        listing = list_table(source, params.table, params) if params.table else list_folders(source)
        listing.findings += _linked_folders(source, listing.entries)
    elif source.is_file() and source.suffix.lower() == ".npz":
        if params.table:
            raise CalituneError(f"{source} holds its own labels: set data.table to null.")
        listing = list_arrays(source, scratch)
    elif source.exists():
        raise CalituneError(
            f"data.source is {source}; it must be a folder or an .npz file. Unpack an archive "
            "first. For a label table, give its folder here and its name in data.table."
        )
    else:
        raise CalituneError(f"data.source is {source}, which does not exist.")
    listing.entries = [replace(entry, label=_tidy(entry.label)) for entry in listing.entries]
    return listing


def training_classes(entries: Sequence[Entry], source: str) -> list[str]:
    """The classes in index order. Only images that are, or may become, training images count."""
    classes = sorted({entry.label for entry in entries if entry.split in (None, "train")})
    if not classes:
        raise CalituneError(f"{source} has no labelled images to train on.")
    if len(classes) > MAX_CLASSES:
        raise CalituneError(
            f"{source} has {len(classes):,} classes, past the limit of {MAX_CLASSES:,}. "
            f"Are {some(map(repr, classes), 3)} really classes?"
        )
    labels = {entry.label for entry in entries}
    _refuse_lookalikes(labels)
    if unseen := sorted(labels.difference(classes)):
        raise CalituneError(
            f"no training image has the class {some(map(repr, unseen))}, which validation or "
            "held-out images have. Add training images of it, or take those out."
        )
    if len(classes) == 1:
        raise CalituneError(f"{source} has one class only, {classes[0]!r}; it takes at least two.")
    if all(name.isdecimal() for name in classes):
        classes.sort(key=int)  # so that class 10 has index 10, not 2
    return classes


def _tidy(label: str) -> str:
    """Drop the differences that nobody can see."""
    return unicodedata.normalize("NFC", " ".join(label.split()))


def _refuse_lookalikes(labels: set[str]) -> None:
    spellings = defaultdict(list)
    for label in sorted(labels):
        spellings[label.casefold()].append(repr(label))
    if clashes := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        raise CalituneError(
            f"these classes differ only in case: {some(clashes, separator='; ')}. Spell them "
            "alike if they are one class, and further apart if they are not."
        )


def _linked_folders(source: Path, entries: Sequence[Entry]) -> list[Finding]:
    holders = {entry.id.rpartition("/")[0] for entry in entries}
    folders = {above for holder in holders for above in Path(holder, "image").parents[:-1]}
    links = sorted(folder.as_posix() for folder in folders if (source / folder).is_symlink())
    if not links:
        return []
    message = (
        f"DVC does not look inside linked folders ({some(links)}), so it will not notice when "
        "their images change. Use real folders, or run `dvc repro --force` after a change."
    )
    return [Finding("linked_folders", None, message)]
