"""From a source to split and decoded images: the steps of `prepare`, in order."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median_low

import pandas as pd

from calitune.core import paths, progress
from calitune.core.errors import CalituneError
from calitune.core.tables import write_table
from calitune.core.text import some
from calitune.dataset.census import count_images, describe, find_leaks
from calitune.dataset.corrections import Corrections, read_corrections
from calitune.dataset.entries import Entry, of_split
from calitune.dataset.folds import assign_folds
from calitune.dataset.images import short_side
from calitune.dataset.pack import Spool, rows_of, targets_of, write_store
from calitune.dataset.sources import list_source, training_classes
from calitune.dataset.splits import assign_splits, hold_out_val, rank
from calitune.params.data import DataParams
from calitune.records.dataset import SPLITS, Census, DatasetInfo, Preprocessing, Skipped
from calitune.records.split import Split

AUTO_SIZES = (64, 224)
SIZE_SAMPLE = 500  # headers read for the typical size


@dataclass(frozen=True)
class Prepared:
    info: DatasetInfo
    census: Census
    train: Split
    val: Split
    test: Split


def prepare(
    params: DataParams,
    folder: Path,
    frame: pd.DataFrame | None = None,
    corrections: Path | None = None,
) -> Prepared:
    """Write the stores, the manifest and the two records into `folder`.

    `frame` is a label table in memory, which takes the place of data.source.
    """
    if frame is None and folder.resolve().is_relative_to(Path(params.source).resolve()):
        raise CalituneError(
            f"data.source is {params.source}, which holds the pipeline's own {folder}. "
            "Keep the images in a folder of their own."
        )
    with _scratch_in(folder) as scratch:
        entries, spool, info, census = _decode_and_split(params, scratch, frame, corrections)
        stores = [
            _write(folder / split, of_split(split, entries), spool, info, params)
            for split in SPLITS
        ]
    manifest = [(entry.id, entry.label, entry.split) for entry in entries]
    columns = ["id", "label", "split"]
    write_table(folder / paths.MANIFEST.name, [pd.DataFrame(manifest, columns=columns)])
    info.save(folder / paths.DATASET.name)
    census.save(folder / paths.CENSUS.name)
    progress.say(describe(census))
    return Prepared(info, census, *stores)


def read_labelled(
    params: DataParams, preprocessing: Preprocessing, classes: Sequence[str], scratch: Path
) -> tuple[Split, Census]:
    """Every labelled image of a source, whatever its split, as a trained model takes them.

    The pictures are mapped from a file in `scratch`. The census counts them all as `test`.
    """
    listing = list_source(params, scratch)
    spellings = {name.casefold(): name for name in classes}
    labels = {entry.label for entry in listing.entries}
    if unknown := sorted(label for label in labels if label.casefold() not in spellings):
        raise CalituneError(
            f"{params.source} has the class {some(map(repr, unknown))}, which the model does not "
            f"know. Its classes are {some(map(repr, classes), 30)}. Rename or leave out the others."
        )
    spool = Spool(scratch / "pixels", listing.entries, preprocessing.size, preprocessing.fit)
    _refuse_unreadable(spool.unreadable, params)
    entries = [
        replace(entry, label=spellings[entry.label.casefold()], split="test")
        for entry in listing.entries
        if entry.id in spool.digests
    ]
    if not entries:
        raise CalituneError(f"{params.source} has no labelled images that can be read.")
    info = DatasetInfo(classes=classes, preprocessing=preprocessing)
    census = Census(
        classes=info.classes,
        counts={"test": count_images(entries, classes)["test"]},
        image_size=preprocessing.size,
        fit=preprocessing.fit,
        grouped=any(entry.group for entry in entries),
        skipped=listing.skipped + spool.unreadable,
        findings=find_leaks(entries, spool.digests),
    )
    return _write(scratch / "labelled", entries, spool, info, params), census


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    # A fixed name, so that what a killed run left is overwritten and then removed.
    scratch = folder / ".partial-spool"
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _decode_and_split(
    params: DataParams, scratch: Path, frame: pd.DataFrame | None, corrections_path: Path | None
) -> tuple[list[Entry], Spool, DatasetInfo, Census]:
    source = params.source if frame is None else "the DataFrame"
    listing = list_source(params, scratch, frame)
    listed = hold_out_val(listing.entries) if params.held_out == "val" else listing.entries
    corrections = read_corrections(corrections_path, listed) if corrections_path else Corrections()
    training_classes(corrections.apply(listed), source)  # refuses bad labels before the long wait
    listed = corrections.before_splitting(listed)
    given = {entry.split for entry in listed}

    # The size needs the splits, which need the copies, which only decoding shows. So the size
    # comes from a draft of the splits, and in the rare case that it was wrong we decode again.
    size = _image_size(corrections.apply(assign_splits(listed, {}, params)), params)
    spool = Spool(scratch / "pixels", listed, size, params.fit)
    unreadable = [file for file in spool.unreadable if file.id not in corrections.left_out]
    _refuse_unreadable(unreadable, params)
    readable = [entry for entry in listed if entry.id in spool.digests]
    uncorrected = assign_splits(readable, spool.digests, params)
    entries = corrections.apply(uncorrected)
    classes = training_classes(entries, source, listing.class_names)
    if empty := [split for split in SPLITS if not of_split(split, entries)]:
        raise CalituneError(f"no image is left in {' or '.join(empty)}. Leave fewer out.")
    if (size := _image_size(entries, params)) != spool.size:
        spool = Spool(scratch / "pixels", entries, size, params.fit)

    folds = assign_folds(entries, spool.digests, params, own_val="val" in given)
    peaks = [spool.peaks[e.id] for e in of_split("train", entries) if e.id in spool.peaks]
    preprocessing = Preprocessing(size=size, fit=params.fit, white=_white(peaks))
    counts = count_images(entries, classes)
    auto = " (auto)" if params.image_size == "auto" else ""
    census = Census(
        classes=classes,
        counts=counts,
        image_size=size,
        fit=params.fit,
        grouped=any(entry.group for entry in entries),
        skipped=[*listing.skipped, *unreadable, *corrections.left_out.values()],
        findings=listing.findings + find_leaks(entries, spool.digests),
        relabelled=list(corrections.relabelled.values()),
        choices=[
            f"image_size: {size}{auto}, fit: {params.fit}",
            *_split_choices(params, given, dict(zip(classes, counts["test"], strict=True))),
            folds.choice,
            *corrections.remarks(uncorrected),
        ],
    )
    info = DatasetInfo(classes=classes, preprocessing=preprocessing, folds=folds.count)
    return folds.entries, spool, info, census


def _write(
    folder: Path, entries: Sequence[Entry], spool: Spool, info: DatasetInfo, params: DataParams
) -> Split:
    pictures = spool.pictures(entries, info.preprocessing)
    targets, rows = targets_of(entries, info.classes), rows_of(entries, params.subgroup_columns)
    return write_store(folder, pictures, info.preprocessing.size, targets, rows)


def _image_size(entries: Sequence[Entry], params: DataParams) -> int:
    if params.image_size != "auto":
        return params.image_size
    sides = []
    shuffled = sorted(of_split("train", entries), key=lambda entry: rank(entry.id, 0))
    for entry in shuffled[:SIZE_SAMPLE]:
        with suppress(CalituneError):  # decoding names every unreadable file
            sides.append(short_side(entry.image))
    smallest, largest = AUTO_SIZES
    return min(max(median_low(sides or [smallest]), smallest), largest)


def _white(peaks: Sequence[float]) -> int:
    """The top of the fewest bits that hold every peak: 4095 for a 12-bit sensor, 1 for floats."""
    bits = max(1, round(max(peaks))).bit_length() if peaks else 16
    return 2**bits - 1


def _split_choices(
    params: DataParams, given: set[str | None], held_out: dict[str, int]
) -> Iterator[str]:
    if params.held_out == "val":
        yield "The source's val is the held-out set. Took a new val out of train."
    elif "train" in given and (missing := [split for split in SPLITS if split not in given]):
        yield f"Took {' and '.join(missing)} out of train, as the source has none."
        absent = [repr(name) for name, count in held_out.items() if not count]
        if missing == ["test"] and absent and params.held_out == "stable":
            yield f"No image of {some(absent)} is held out; data.held_out: exact would take one."


def _refuse_unreadable(files: Sequence[Skipped], params: DataParams) -> None:
    if files and not params.skip_unreadable:
        listed = "".join(f"  {file.id}: {file.reason}\n" for file in files)
        raise CalituneError(
            f"{len(files):,} of the images cannot be read:\n{listed}"
            "Mend or remove them, or set data.skip_unreadable to true to leave them out."
        )
