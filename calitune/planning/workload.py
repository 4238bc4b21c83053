"""What a run on a source has to do, from its list of files and a sample of their headers."""

from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from calitune.core.errors import CalituneError
from calitune.core.files import scratch_folder
from calitune.core.work import Workload
from calitune.dataset.corrections import CorrectionsReader
from calitune.dataset.entries import Entry, Listing, of_split
from calitune.dataset.folds import AUTO_FOLDS, ENOUGH_VALIDATION
from calitune.dataset.params import DataParams
from calitune.dataset.sizes import sizes_of
from calitune.dataset.sources.unlabelled import list_images
from calitune.dataset.walk import find_images

LABELS_TO_COME = 300  # that a project with unlabelled images is taken to get

Answers: TypeAlias = Path | pd.DataFrame | None  # as corrections.csv has them


def workload_of(
    params: DataParams, frame: pd.DataFrame | None = None, corrections: Answers = None
) -> Workload:
    """Of the user's held-out images, only the number is used."""
    with scratch_folder() as scratch:
        listing = list_images(params, scratch, frame)
        if corrections is not None and listing.unlabelled:
            reader = CorrectionsReader(listing, params)
            answers = reader.read(reader.table(corrections))
            listing.entries += answers.answered(listing.unlabelled)
            listing.unlabelled = [e for e in listing.unlabelled if e.id not in answers.cells]
        return _of_listing(listing, params)


def guess_workload(
    params: DataParams, frame: pd.DataFrame | None = None, corrections: Answers = None
) -> Workload | None:
    """As `workload_of` or, for a folder that these parameters cannot read, of all its images."""
    with suppress(CalituneError):
        return workload_of(params, frame, corrections)
    folder = Path(params.source)
    files = find_images(folder) if frame is None and folder.is_dir() else []
    entries = [Entry(file.relative_to(folder).as_posix(), file, ()) for file in files]
    return _of_listing(Listing(entries), params) if entries else None


def _of_listing(listing: Listing, params: DataParams) -> Workload:
    entries = [entry for entry in listing.entries if entry.split != "test"]
    held_out = len(listing.entries) - len(entries)
    images = max(len(entries), min(LABELS_TO_COME, len(entries) + len(listing.unlabelled)))
    if not held_out:
        images -= (held_out := round(params.test_fraction * images))
    folds = params.folds
    if folds == "auto":
        is_small = images * params.val_fraction < ENOUGH_VALIDATION
        folds = AUTO_FOLDS if is_small and not of_split("val", entries) else 0
    own = sizes_of(entries or listing.unlabelled, params).own
    unlabelled = len(listing.unlabelled) if listing.task_name == "single" else 0
    return Workload(max(images, 1), held_out, folds, own, unlabelled=unlabelled)
