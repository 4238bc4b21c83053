"""List the labelled images of any kind of source."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pandas as pd

from calitune.core.callers import caller
from calitune.core.errors import CalituneError, abridge
from calitune.core.facts import Facts
from calitune.core.files import sha256
from calitune.core.tables import PARQUET
from calitune.dataset import facts
from calitune.dataset.classes import name_classes
from calitune.dataset.entries import PATIENT_ID, Entry, Listing, Skipped, by_key, labels_among, tidy
from calitune.dataset.params import DataParams
from calitune.dataset.pixels.formats import opened
from calitune.dataset.pixels.images import threaded_map
from calitune.dataset.sources.arrays import list_arrays
from calitune.dataset.sources.folders import CONVERSIONS, refuse_columns
from calitune.dataset.sources.frames import list_frame
from calitune.dataset.sources.path_matching import FileFinder
from calitune.dataset.sources.shards import image_columns, list_shards
from calitune.dataset.sources.suggest import advice_for, list_files, pooling_advice
from calitune.dataset.walk import is_excluded


def list_source(params: DataParams, scratch: Path, frame: pd.DataFrame | None = None) -> Listing:
    listing = _list_path(params, scratch) if frame is None else list_frame(frame, params)
    listing.entries = [entry.renamed(tidy) for entry in listing.entries]
    listing.advice += pooling_advice(listing, params)
    if params.task == "multi":  # class folders too, whose images have one label each
        listing.task_name = "multi"
    if params.group_column == PATIENT_ID and not any(entry.group for entry in listing.entries):
        _group_by_patient(listing)
    listing.entries = [with_subject(entry, params) for entry in listing.entries]
    if names := params.class_names or listing.class_names:
        name_classes(listing, [tidy(name) for name in names])
    return listing


def _list_path(params: DataParams, scratch: Path) -> Listing:
    source = Path(params.source)
    if not os.path.exists(source):  # noqa: PTH110, since Path.exists raises for a long name
        raise CalituneError(f"data.source is {source}, which does not exist.")
    if source.is_dir():
        listing = _list_folder(source, params)
        listing.findings += _linked_folders(source, listing.entries)
        return listing
    suffix = source.suffix.lower() if source.is_file() else ""
    if suffix in (".npz", PARQUET) and params.table:
        raise CalituneError(f"{source} holds its own labels: set data.table to null.")
    if suffix == ".npz":
        refuse_columns(params)
        return list_arrays(source, scratch, params)
    if suffix == PARQUET and image_columns(source):
        return list_shards({source.name: source}, params)
    advice = CONVERSIONS.get(suffix) or (
        "Unpack an archive first. For a label table, give its folder here and its name in "
        "data.table."
    )
    raise CalituneError(
        f"data.source is {source}; it must be a folder, an .npz file or a Parquet file of images. "
        + advice
    )


def _list_folder(source: Path, params: DataParams) -> Listing:
    finder = FileFinder(source)
    closed = [id for id in finder.unreadable_folders if not is_excluded(id, params.exclude)]
    if closed and not params.skip_unreadable:
        raise CalituneError(
            f"these folders of {source} cannot be read: {abridge(closed)}. Check their "
            "permissions, or leave them out with data.exclude or data.skip_unreadable."
        )
    try:
        listing = list_files(finder, params)
    except CalituneError as error:
        raise CalituneError("\n".join([str(error), *advice_for(finder, params)])) from None
    if len({entry.label for entry in listing.entries}) == 1:  # such as `images`, beside a table
        listing.advice = advice_for(finder, params)
    if params.task == "multi" and not params.table:
        _join_copies(listing)
    listing.skipped += [Skipped(id, "a folder that cannot be read") for id in closed]
    ids = [*finder.files, *finder.unreadable_folders]
    for pattern in params.exclude:
        if not any(is_excluded(id, [pattern]) for id in ids):
            listing.choices.append(f"The pattern {pattern!r} in data.exclude matches nothing.")
    return listing


def _join_copies(listing: Listing) -> None:
    """Make one image with several labels of a file that lies in several class folders."""
    files = {e.id: e.image for e in listing.entries if isinstance(e.image, Path)}

    def size(entry: Entry) -> object:
        with suppress(OSError):  # decoding names bad files
            return entry.split, files[entry.id].stat().st_size
        return entry.id

    def digest(entry: Entry) -> str:
        with suppress(OSError):
            return sha256(files[entry.id])
        return entry.id

    joined: dict[str, Entry] = {}
    for same_size in by_key((size(entry), entry) for entry in listing.entries).values():
        if len(labels_among(same_size)) > 1:
            for first, *others in by_key((digest(entry), entry) for entry in same_size).values():
                if len(labels := labels_among([first, *others])) > 1:
                    joined[first.id] = replace(first, labels=tuple(sorted(labels)))
                    listing.aliases |= {entry.id: first.id for entry in others}
    listing.entries = [joined.get(e.id, e) for e in listing.entries if e.id not in listing.aliases]
    if joined:
        listing.choices.append(
            f"{len(joined):,} images lie in several class folders, and have the labels of all: "
            f"{abridge(joined, 3)}"
        )


def with_patient(entry: Entry) -> Entry:
    """The entry with its hashed DICOM PatientID as its group, unless it has a group."""
    if not entry.group:
        with suppress(CalituneError), opened(entry.image) as header:  # decoding names bad files
            return replace(entry, group=header.patient or None)
    return entry


def _group_by_patient(listing: Listing) -> None:
    listing.entries = list(threaded_map(with_patient, listing.entries))
    groups = Counter(entry.group for entry in listing.entries)
    lone = groups.pop(None, 0)
    if listing.entries and not groups:
        raise CalituneError(
            f"data.group_column is {PATIENT_ID}, which neither a table nor a DICOM file has. "
            "DICOM files need the extra calitune[dicom]."
        )
    rest = f"; {lone:,} files without one are groups of their own" if lone else ""
    listing.choices.append(f"groups: {len(groups):,} patients, by DICOM's {PATIENT_ID}{rest}")


def with_subject(entry: Entry, params: DataParams) -> Entry:
    """The entry with the group that the pattern data.group_by finds, unless it has a group."""
    if entry.group or params.group_by in ("auto", "none"):
        return entry
    found = re.search(str(params.group_by), entry.id)
    return replace(entry, group=found[1] or None) if found else entry


def _linked_folders(source: Path, entries: Sequence[Entry]) -> list[Facts]:
    holders = {entry.id.rpartition("/")[0] for entry in entries}
    folders = {above for holder in holders for above in Path(holder, "image").parents[:-1]}
    links = sorted(folder.as_posix() for folder in folders if (source / folder).is_symlink())
    return [facts.LinkedFolders(folders=links)] if links and caller().has_dvc else []
