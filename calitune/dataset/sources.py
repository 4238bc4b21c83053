"""List the labelled images of any kind of source, and settle its classes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from calitune.core.errors import CalituneError
from calitune.core.text import some
from calitune.dataset.arrays import list_arrays
from calitune.dataset.entries import Entry, Listing, tidy
from calitune.dataset.folders import list_folders
from calitune.dataset.label_table import list_frame, list_table
from calitune.params.data import DataParams
from calitune.records.findings import Finding

MAX_CLASSES = 10_000


def list_source(params: DataParams, scratch: Path, frame: pd.DataFrame | None = None) -> Listing:
    listing = _list_path(params, scratch) if frame is None else list_frame(frame, params)
    listing.entries = [replace(entry, label=tidy(entry.label)) for entry in listing.entries]
    if names := params.class_names or listing.class_names:
        listing.class_names = [tidy(name) for name in names]
        listing.entries = _name_classes(listing.entries, listing.class_names)
    return listing


def _list_path(params: DataParams, scratch: Path) -> Listing:
    source = Path(params.source)
    for key in ("group_column", "subgroup_columns"):
        if getattr(params, key) and not params.table:
            raise CalituneError(f"data.{key} is for a label table: set data.table too.")
    if source.is_dir():
        listing = list_table(source, params.table, params) if params.table else list_folders(source)
        listing.findings += _linked_folders(source, listing.entries)
        return listing
    if source.is_file() and source.suffix.lower() == ".npz":
        if params.table:
            raise CalituneError(f"{source} holds its own labels: set data.table to null.")
        return list_arrays(source, scratch, picks_bands=params.bands is not None)
    if source.exists():
        raise CalituneError(
            f"data.source is {source}; it must be a folder or an .npz file. Unpack an archive "
            "first. For a label table, give its folder here and its name in data.table."
        )
    raise CalituneError(f"data.source is {source}, which does not exist.")


def _name_classes(entries: Sequence[Entry], names: Sequence[str]) -> list[Entry]:
    by_number = {str(number): name for number, name in enumerate(names)}
    if len(set(names)) < len(names) or not all(names):
        raise CalituneError(f"each class needs a name of its own, and these are {some(names)}.")
    if unnamed := sorted({entry.label for entry in entries}.difference(by_number)):
        raise CalituneError(
            f"the class names ({some(names)}) stand for the labels 0 to {len(names) - 1}, and the "
            f"source also has {some(map(repr, unnamed))}. List a name for each number from 0 in "
            "data.class_names."
        )
    return [replace(entry, label=by_number[entry.label]) for entry in entries]


def training_classes(
    entries: Sequence[Entry], source: str, order: Sequence[str] | None = None
) -> list[str]:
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
    if order:
        classes.sort(key=order.index)
    elif all(name.isdecimal() for name in classes):
        classes.sort(key=int)  # so that class 10 has index 10, not 2
    return classes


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
