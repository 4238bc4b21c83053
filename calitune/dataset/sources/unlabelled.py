"""List all of a project's images: those of the source, and those of data.unlabelled."""

import os
import shutil
from pathlib import Path

import pandas as pd

from calitune.core import paths
from calitune.core.errors import CalituneError, abridge
from calitune.core.files import write_text
from calitune.dataset.entries import PATIENT_ID, Entry, Listing, Skipped, by_key
from calitune.dataset.params import DataParams
from calitune.dataset.pixels.images import threaded_map
from calitune.dataset.sources.listing import list_source, with_patient, with_subject
from calitune.dataset.walk import EXCLUDED, find_images, is_excluded, is_image, is_paperwork, walk

PREFIX = "unlabelled/"  # of the ids of data.unlabelled's images
_README = """\
Images without labels go here, and `calitune label` asks for the labels that help most.
Git ignores the images. It keeps this file, whose last line tells DVC that an experiment's copy
of the folder is not the whole of it.

Images at the last run: """


def list_images(params: DataParams, scratch: Path, frame: pd.DataFrame | None = None) -> Listing:
    """List both. If the source is data.unlabelled itself, only a table can give it labels."""
    folder = Path(params.unlabelled).resolve() if params.unlabelled else None
    source = Path(params.source).resolve()
    has_class_folders = frame is None and not params.table
    if has_class_folders and folder == source:
        listing = Listing(task_name="multi" if params.task == "multi" else "single")
    else:
        listing = list_source(params, scratch, frame)
    if has_class_folders and folder and folder.is_relative_to(source):
        _leave_out_of_source(listing, f"{folder.relative_to(source).as_posix()}/")
    _announce_those_of_source(listing)
    if folder:
        _add_folder(listing, folder, params)
    if params.group_column == PATIENT_ID:
        listing.unlabelled = list(threaded_map(with_patient, listing.unlabelled))
    listing.unlabelled = [with_subject(entry, params) for entry in listing.unlabelled]
    every = listing.entries + listing.unlabelled
    if params.group_by not in ("auto", "none") and every and not any(e.group for e in every):
        raise CalituneError(
            f"data.group_by, {params.group_by!r}, finds a subject in no image's id, such as "
            f"{every[0].id!r}."
        )
    return listing


def _leave_out_of_source(listing: Listing, below: str) -> None:
    listing.entries = [entry for entry in listing.entries if not entry.id.startswith(below)]
    listing.unlabelled = [entry for entry in listing.unlabelled if not entry.id.startswith(below)]
    listing.skipped = [file for file in listing.skipped if not file.id.startswith(below)]


def _announce_those_of_source(listing: Listing) -> None:
    """Report the source's unlabelled images as such. Only `calitune evaluate` skips them."""
    ids = {entry.id for entry in listing.unlabelled}
    for why, some in by_key((f.reason, f.id) for f in listing.skipped if f.id in ids).items():
        listing.choices.append(f"Took {len(some):,} as unlabelled ({why}): {abridge(some, 5)}")
    listing.skipped = [file for file in listing.skipped if file.id not in ids]


def _add_folder(listing: Listing, folder: Path, params: DataParams) -> None:
    if not os.path.isdir(folder):  # noqa: PTH112, since Path.is_dir raises for a long name
        if params.unlabelled == paths.UNLABELLED.as_posix():
            return
        raise CalituneError(f"data.unlabelled is {params.unlabelled}, which is no folder.")
    no_subgroups = ("",) * len(params.subgroup_columns)
    found = []
    for name, path in walk(folder):
        id = PREFIX + name
        if is_excluded(name, params.exclude):
            listing.skipped.append(Skipped(id, EXCLUDED))
        elif name.endswith("/"):
            listing.skipped.append(Skipped(id, "a folder that cannot be read"))
        elif is_image(path):
            found.append(Entry(id, path, (), subgroups=no_subgroups))
        elif not is_paperwork(path):
            listing.skipped.append(Skipped(id, "not a known image extension"))
    of_source = {entry.id: entry.image for entry in listing.entries + listing.unlabelled}
    found = [entry for entry in found if not _is_same_file(entry.image, of_source.get(entry.id))]
    if clashes := [entry.id for entry in found if entry.id in of_source]:
        raise CalituneError(
            f"the ids of data.unlabelled's images start with {PREFIX}, and the source has some of "
            f"the same ids: {abridge(clashes, 3)}. Rename the source's folder {PREFIX}."
        )
    if found and params.group_column not in (None, PATIENT_ID):
        listing.choices.append(
            f"data.unlabelled's images have no {params.group_column}, so only their look can "
            "relate them. To give them one, list them in the source's table with an empty label."
        )
    listing.unlabelled += found


def _is_same_file(first: object, second: object) -> bool:
    return isinstance(first, Path) and isinstance(second, Path) and first == second.resolve()


def readme(count: int = 0) -> str:
    return f"{_README}{count}\n"


def complete_own_folder(project: Path) -> None:
    """Copy data/unlabelled from `project` if this is a copy of it, and put the count in its README.

    DVC runs a temporary or queued experiment in a copy that has only what git tracks. Without the
    count, it would see a folder with no images and restore the cached results for that.
    """
    original, note = project / paths.UNLABELLED, paths.UNLABELLED_README
    if original.is_dir() and original.resolve() != paths.UNLABELLED.resolve():
        shutil.copytree(original, paths.UNLABELLED, dirs_exist_ok=True)
    text = note.read_text(encoding="utf-8", errors="replace") if note.is_file() else ""
    current = readme(sum(1 for _ in find_images(paths.UNLABELLED)))
    if text.startswith(_README) and text != current:
        write_text(note, current)
