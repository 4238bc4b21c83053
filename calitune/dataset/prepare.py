"""From a source to split and decoded images: the steps of `prepare`, in order."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median_low

import pandas as pd

from calitune.core import paths, progress
from calitune.core.dataset import REVISION, SPLITS, DatasetInfo, Preprocessing
from calitune.core.errors import CalituneError, abridge
from calitune.core.files import scratch_folder
from calitune.core.split import Split
from calitune.core.tables import write_table
from calitune.core.task import TaskName
from calitune.dataset.census import (
    Census,
    count_images,
    describe,
    write_contact_sheet,
)
from calitune.dataset.classes import as_model_knows, training_task, within
from calitune.dataset.corrections import Corrections, read_corrections
from calitune.dataset.entries import Entry, Skipped, by_key, of_split
from calitune.dataset.findings import check_images, check_pictures
from calitune.dataset.folds import assign_folds
from calitune.dataset.params import DataParams
from calitune.dataset.pixels.cache import DecodedCache
from calitune.dataset.pixels.images import short_side
from calitune.dataset.sources.listing import list_source
from calitune.dataset.splits import assign_splits, hold_out_val, split_choices
from calitune.dataset.store import Spool, rows_of, with_contents, write_store
from calitune.dataset.tasks import labelling_for
from calitune.dataset.units import rank

AUTO_SIZES = (64, 224)
SIZE_SAMPLE = 500  # headers read for the typical size


@dataclass(frozen=True)
class Prepared:
    info: DatasetInfo
    census: Census
    train: Split
    val: Split
    test: Split
    contact_sheet: Path


def prepare(
    params: DataParams,
    folder: Path,
    frame: pd.DataFrame | None = None,
    corrections: Path | pd.DataFrame | None = None,
    cache: DecodedCache | None = None,
) -> Prepared:
    """Write each split's arrays, the manifest, the two records and the contact sheet into `folder`.

    `frame` is a label table in memory, which takes the place of data.source.
    """
    if frame is None and folder.resolve().is_relative_to(Path(params.source).resolve()):
        raise CalituneError(
            f"data.source is {params.source}, which holds the pipeline's own {folder}. "
            "Keep the images in a folder of their own."
        )
    # A fixed name, so that the next run removes what a killed one left.
    with scratch_folder(folder / ".partial-spool") as scratch:
        prepared = _save(
            folder, params, *_decode_and_split(params, scratch, frame, corrections, cache)
        )
    progress.say(describe(prepared.census))
    if cache and cache.reused:  # not in the census, which no earlier run may change
        progress.say(f"{len(cache.reused):,} decoded images came from {cache.folder}.")
    return prepared


def _save(
    folder: Path,
    params: DataParams,
    entries: list[Entry],
    spool: Spool,
    info: DatasetInfo,
    census: Census,
) -> Prepared:
    train, val, test = [
        _write(folder / split, of_split(split, entries), spool, info, params) for split in SPLITS
    ]
    census = _with_pictures(census, spool)
    contact_sheet = folder / paths.CONTACT_SHEET.name
    write_contact_sheet(contact_sheet, Split.join(train, val), info.task)
    manifest = [(entry.id, entry.label, entry.split) for entry in entries]
    columns = ["id", "label", "split"]
    write_table(folder / paths.MANIFEST.name, [pd.DataFrame(manifest, columns=columns)])
    info.save(folder / paths.DATASET.name)
    census.save(folder / paths.CENSUS.name)
    return Prepared(info, census, train, val, test, contact_sheet)


def read_labelled(
    params: DataParams,
    preprocessing: Preprocessing,
    classes: Sequence[str],
    scratch: Path,
    task_name: TaskName = "single",
) -> tuple[Split, Census]:
    """Every labelled image of a source, whatever its split, as a trained model takes them.

    The pictures are mapped from a file in `scratch`. The census counts them all as `test`, and
    `rows["unlike"]` marks the files that prediction would refer as unlike the training files.
    """
    params = params.model_copy(update={"task": task_name})
    labelling = labelling_for(task_name)
    listing = labelling.for_model(list_source(params, scratch), classes)
    listed = with_contents(as_model_knows(classes, listing, params.source))
    spool = Spool(scratch / "pixels", listed, preprocessing)
    _refuse_unreadable(spool.unreadable, len(listed), params)
    entries = [replace(entry, split="test") for entry in listed if entry.id in spool.digests]
    if not entries:
        raise CalituneError(f"{params.source} has no labelled images that can be read.")
    info = DatasetInfo(classes=list(classes), preprocessing=preprocessing, task_name=task_name)
    census = count_images(entries, info).replace(
        skipped=listing.skipped + spool.unreadable,
        findings=listing.findings + check_images(entries, spool.traits),
        choices=[
            *listing.choices,
            *labelling.choices(entries, classes, params),
            *_all_scored(listed),
        ],
    )
    split = _write(scratch / "labelled", entries, spool, info, params)
    split.rows["unlike"] = [entry.id in spool.unlike for entry in entries]
    return split, _with_pictures(census, spool)


def _all_scored(entries: Sequence[Entry]) -> Iterator[str]:
    sizes = {split: len(of_split(split, entries)) for split in ("train", "val")}
    if parts := [f"{size:,} of {split}" for split, size in sizes.items() if size]:
        yield (
            f"Every image is scored, whatever its split: also the source's {' and '.join(parts)}. "
            "Leave out any that trained or calibrated the model."
        )


def _decode_and_split(
    params: DataParams,
    scratch: Path,
    frame: pd.DataFrame | None,
    given_corrections: Path | pd.DataFrame | None,
    cache: DecodedCache | None,
) -> tuple[list[Entry], Spool, DatasetInfo, Census]:
    source = params.source if frame is None else "the DataFrame"
    listing = list_source(params, scratch, frame)
    listed = hold_out_val(listing.entries) if params.held_out == "val" else listing.entries
    asked, params = params, params.model_copy(update={"task": listing.task_name})
    labelling = labelling_for(listing.task_name)
    corrections = Corrections()
    if given_corrections is not None:
        corrections = read_corrections(given_corrections, listing, labelling, params)
    training_task(corrections.apply(listed), source, listing)  # refuses before the long wait
    listed = with_contents(corrections.before_splitting(listed, labelling), cache)
    given = {entry.split for entry in listed}

    # The size needs the splits, which need the copies, which only decoding shows. So the size
    # comes from a draft of the splits, and in the rare case that it was wrong we decode again.
    drafted = assign_splits(listed, {}, params, corrections).entries
    size = _image_size(corrections.apply(drafted), params)
    draft = Preprocessing(
        size=size, revision=REVISION, **params.model_dump(include={"fit", "bands", "window"})
    )
    spool = Spool(scratch / "pixels", listed, draft, cache)
    unreadable = [file for file in spool.unreadable if file.id not in corrections.left_out]
    _refuse_unreadable(unreadable, len(listed), params)
    readable = [entry for entry in listed if entry.id in spool.digests]
    splits = assign_splits(readable, spool.digests, params, corrections)
    entries = corrections.apply(splits.entries)
    task = training_task(entries, source, listing)
    about_labels = list(labelling.findings(entries, task.classes, listing))
    entries = within(task.classes, entries)
    if empty := [split for split in SPLITS if not of_split(split, entries)]:
        raise CalituneError(f"no image is left in {' or '.join(empty)}. Leave fewer out.")
    if (size := _image_size(entries, params)) != draft.size:
        spool = Spool(scratch / "pixels", entries, draft.replace(size=size), cache)

    folds = assign_folds(entries, spool.digests, params, own_val="val" in given)
    preprocessing = spool.preprocessing(of_split("train", entries))
    info = DatasetInfo(
        classes=list(task.classes),
        preprocessing=preprocessing,
        folds=folds.count,
        task_name=task.name,
    )
    census = count_images(entries, info)
    auto = " (auto)" if params.image_size == "auto" else ""
    census = census.replace(
        skipped=[*listing.skipped, *unreadable, *corrections.left_out.values()],
        findings=[
            *listing.findings,
            *listing.unused,
            *about_labels,
            *check_images(entries, spool.traits),
            *splits.findings,
        ],
        relabelled=list(corrections.relabelled.values()),
        choices=[
            f"image_size: {size}{auto}, fit: {params.fit}",
            *listing.choices,
            *labelling.choices(entries, task.classes, asked),
            *_window_choices(preprocessing, any(file.kind for file in spool.traits.values())),
            *split_choices(params, given, census),
            folds.choice,
            *corrections.remarks(splits.entries),
        ],
    )
    return folds.entries, spool, info, census


def _write(
    folder: Path, entries: Sequence[Entry], spool: Spool, info: DatasetInfo, params: DataParams
) -> Split:
    pictures = spool.pictures(entries, info.preprocessing)
    indices = {name: index for index, name in enumerate(info.classes)}
    targets = labelling_for(info.task_name).targets(entries, indices)
    rows = rows_of(entries, params.subgroup_columns)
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


def _with_pictures(census: Census, spool: Spool) -> Census:
    """Add what showed only once the pictures were made."""
    by_conversion = by_key((conversion, id) for id, conversion in spool.converted.items())
    said = [
        f"In {len(ids):,} files, {what}: {abridge(ids, 3)}" for what, ids in by_conversion.items()
    ]
    findings = census.findings + check_pictures(spool.faults, spool.unlike)
    return census.replace(findings=findings, choices=census.choices + said)


def _window_choices(how: Preprocessing, has_deep: bool) -> Iterator[str]:
    if how.bands:
        yield f"bands: {how.bands}"
    if how.window == "auto":
        for kind, levels in how.levels.items():
            windows = [f"[{low:.6g}, {high:.6g}]" for low, high in levels.windows]
            shown = windows[0] if len(set(windows)) == 1 else ", ".join(windows)
            yield f"window: {shown} (auto, for {kind})"
    elif how.window == "bits":
        if has_deep:
            yield f"Images of more than 8 bits are scaled so that {how.white} is white."
    else:
        unused = "" if has_deep else " is not used, as every image has 8 bits"
        yield f"window: [{how.window[0]:g}, {how.window[1]:g}]{unused}"


def _refuse_unreadable(files: Sequence[Skipped], listed: int, params: DataParams) -> None:
    by_reason = by_key((file.reason, file.id) for file in files)
    # Where every file fails, as under a wrong data.bands, skipping would only hide the cause.
    if files and (not params.skip_unreadable or len(files) == listed):
        lines = []
        for why, ids in by_reason.items():
            is_setting = "data." in why or "pip install" in why
            lines += [f"  {names}: {why}" for names in ([abridge(ids, 5)] if is_setting else ids)]
        skipping = "Mend or remove them, or set data.skip_unreadable to true to leave them out."
        lines += [skipping] if len(files) < listed else []
        raise CalituneError(f"{len(files):,} of the images cannot be read:\n" + "\n".join(lines))
