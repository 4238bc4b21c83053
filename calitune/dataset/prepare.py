"""From a source to split and decoded images: the steps of `prepare`, in order."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from calitune.core import paths, progress
from calitune.core.callers import as_typed, caller
from calitune.core.dataset import SPLITS, DatasetInfo, Preprocessing
from calitune.core.errors import CalituneError, abridge
from calitune.core.files import scratch_folder
from calitune.core.split import NO_FOLD, Split
from calitune.core.tables import write_table
from calitune.core.task import UNKNOWN, Task
from calitune.dataset.census import Census, count_images, describe, write_contact_sheet
from calitune.dataset.classes import (
    refuse_unknown,
    spelt_as,
    training_task,
    unknown_to_model,
    within,
)
from calitune.dataset.corrections import Corrections, CorrectionsReader
from calitune.dataset.decoding import Decoded, decode, refuse_unreadable
from calitune.dataset.entries import Entry, Listing, by_key, labels_among, of_split
from calitune.dataset.facts import FolderIsNoClass, SeenImages, TooFewGroups
from calitune.dataset.findings import check_images, check_pictures
from calitune.dataset.folds import assign_folds
from calitune.dataset.held_out import moved_since_last_run
from calitune.dataset.misspellings import misspellings
from calitune.dataset.names import check_names
from calitune.dataset.params import DataParams
from calitune.dataset.pixels.cache import DecodedCache
from calitune.dataset.related.groups import describe_groups, find_groups
from calitune.dataset.sources.listing import list_source
from calitune.dataset.sources.unlabelled import list_images
from calitune.dataset.splits import Splits, split_choices
from calitune.dataset.store import DecodedImages, rows_of, write_store
from calitune.dataset.tasks import labelling_for
from calitune.dataset.unlabelled import place_answers, still_unlabelled


@dataclass(frozen=True)
class Prepared:
    info: DatasetInfo
    census: Census
    train: Split
    val: Split
    test: Split
    contact_sheet: Path
    unlabelled: int  # images that may be learnt from


def prepare(
    params: DataParams,
    folder: Path,
    frame: pd.DataFrame | None = None,
    corrections: Path | pd.DataFrame | None = None,
    cache: DecodedCache | None = None,
) -> Prepared:
    """Write each split's arrays, the manifest, dataset.json, the census and the contact sheet.

    `frame` is a label table in memory, which takes the place of data.source.
    """
    inputs = {"source": params.source if frame is None else None, "unlabelled": params.unlabelled}
    for key, path in inputs.items():
        if path and folder.resolve().is_relative_to(Path(path).resolve()):
            raise CalituneError(
                f"data.{key} is {path}, which holds the pipeline's own {folder}. "
                "Keep the images in a folder of their own."
            )
    with scratch_folder(folder) as scratch:
        parts = _decode_and_split(params, scratch, frame, corrections, cache)
        prepared = _save(folder, params, *parts)
    progress.say(describe(prepared.census))
    for line in moved_since_last_run(parts[0], cache) if cache else ():
        progress.say(line)
    if cache and cache.reused:  # not in the census, which must not depend on the cache
        progress.say(f"{len(cache.reused):,} decoded images came from {cache.folder}.")
    return prepared


def _save(
    folder: Path,
    params: DataParams,
    entries: list[Entry],
    unlabelled: list[Entry],
    decoded: Decoded,
    info: DatasetInfo,
    census: Census,
) -> Prepared:
    images = decoded.images
    train, val, test = [
        _write(folder / split, of_split(split, entries), images, info, params) for split in SPLITS
    ]
    pictures = (decoded.pictures[entry.id] for entry in unlabelled)
    unknown = np.full((len(unlabelled), *train.targets.shape[1:]), UNKNOWN, train.targets.dtype)
    store = folder / paths.store("unlabelled").name
    write_store(store, pictures, info.preprocessing.size, unknown, rows_of(unlabelled, []))
    census = _with_pictures(census, images, entries)
    contact_sheet = folder / paths.CONTACT_SHEET.name
    write_contact_sheet(contact_sheet, Split.join(train, val), info.task)
    manifest = [
        (e.id, e.label, e.split, e.group or e.id, "" if e.fold in (None, NO_FOLD) else str(e.fold))
        for e in entries
    ]
    columns = ["id", "label", "split", "group", "fold"]
    write_table(folder / paths.MANIFEST.name, [pd.DataFrame(manifest, columns=columns)])
    info.save(folder / paths.DATASET.name)
    census.save(folder / paths.CENSUS.name)
    return Prepared(info, census, train, val, test, contact_sheet, len(unlabelled))


def read_labelled(
    params: DataParams,
    preprocessing: Preprocessing,
    task: Task,
    scratch: Path,
    keeps_unknown: bool = False,
    has_seen: Callable[[str], bool] = lambda digest: False,
    frame: pd.DataFrame | None = None,
) -> tuple[Split, Census]:
    """Every labelled image of a source, whatever its split, as a trained model takes them.

    The pictures are mapped from a file in `scratch`. The census counts them all as `test`, and
    `rows["unlike"]` marks the files that prediction would refer as unlike the training files.
    Unknown classes are refused or, with `keeps_unknown`, are appended to the task's. The pictures
    that the model `has_seen` are set aside with their relatives, and the census counts them.
    """
    task_name, classes = task.name, list(task.classes)
    params = params.model_copy(update={"task": task_name})
    labelling = labelling_for(task_name)
    listing = labelling.for_model(list_source(params, scratch, frame), classes)
    unknown = unknown_to_model(classes, listing)
    if not keeps_unknown:
        refuse_unknown(unknown, classes, params.source)
    classes = [*classes, *unknown]
    listed = spelt_as(classes, listing)
    images = DecodedImages(scratch / "pixels", listed, preprocessing)
    refuse_unreadable(images.unreadable, len(listed), params)
    read = [replace(entry, split="test") for entry in images.readable(listed)]
    if not read:
        raise CalituneError(f"{params.source} has no labelled images that can be read.")
    groups = find_groups(read, listing.hints, images.properties, params)
    seen = {entry.key for entry in groups.entries if has_seen(entry.content)}
    entries = [entry for entry in groups.entries if entry.key not in seen]
    info = DatasetInfo(classes=list(classes), preprocessing=preprocessing, task_name=task_name)
    census = count_images(entries, info).replace(
        skipped=listing.skipped + images.unreadable,
        seen=len(read) - len(entries),
        findings=[
            *listing.findings,
            *check_images(groups.entries, images.properties),
            *([SeenImages(seen=len(read) - len(entries), others=len(entries))] if seen else []),
        ],
        choices=[
            *listing.choices,
            *labelling.choices(read, classes, params),
            *describe_groups(groups, params),
            *_all_scored([] if seen else listed),
        ],
    )
    split = _write(scratch / "labelled", entries, images, info, params)
    split.rows["unlike"] = [entry.id in images.unlike for entry in entries]
    return split, _with_pictures(census, images, entries)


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
) -> tuple[list[Entry], list[Entry], Decoded, DatasetInfo, Census]:
    """Returns the labelled entries first, and then the unlabelled ones for self-training."""
    source = params.source if frame is None else "the DataFrame"
    listing = list_images(params, scratch, frame)
    asked, params = params, params.model_copy(update={"task": listing.task_name})
    labelling = labelling_for(listing.task_name)
    corrections = Corrections()
    if given_corrections is not None:
        reader = CorrectionsReader(listing, params, cache)
        corrections = reader.read(reader.table(given_corrections))
    _refuse_before_decoding(listing, corrections, source)

    decoded = decode(listing, corrections, params, scratch, cache)
    splits, own_val = decoded.source, "val" in decoded.given
    placed = place_answers(splits.entries, decoded.unlabelled, corrections, params, own_val)
    if empty := [split for split in SPLITS if not of_split(split, placed.entries)]:
        if listing.unlabelled:
            raise CalituneError(
                f"there is no image in {' or '.join(empty)} yet. Only images that were picked at "
                f"random validate or are held out: {caller().label_more}."
            )
        raise CalituneError(f"no image is left in {' or '.join(empty)}. Leave fewer out.")
    task = training_task(placed.entries, source, listing)
    about_labels = list(labelling.findings(placed.entries, task.classes, listing))
    entries = within(task.classes, placed.entries)
    waiting = still_unlabelled(decoded.unlabelled, splits.entries, corrections)
    learnable = [entry for entry in waiting if entry.split != "test"]

    folds = assign_folds(entries, params, own_val)
    preprocessing, properties = decoded.preprocessing, decoded.images.properties
    info = DatasetInfo(
        classes=list(task.classes),
        preprocessing=preprocessing,
        input_size=decoded.sizes.input,
        folds=folds.count,
        task_name=task.name,
    )
    census = count_images(entries, info)
    auto = " (auto)" if params.image_size == "auto" else ""
    counts = Counter(label for entry in entries for label in entry.labels)
    census = census.replace(
        own_size=(own := decoded.sizes.own),
        skipped=[
            *listing.skipped,
            *decoded.unreadable,
            *corrections.left_out.values(),
            *placed.unused,
        ],
        findings=[
            *listing.findings,
            *listing.unused,
            *about_labels,
            *check_names(entries, params.class_names or []),
            *check_images(_as_drawn(entries, splits), properties),
            *splits.findings,
            *corrections.findings(),
        ],
        relabelled=list(corrections.relabelled.values()),
        choices=[
            f"image_size: {as_typed(info.input_size.plain())}{auto}, fit: {params.fit}"
            + f"; the images come at about {own}" * (own != info.input_size),
            *listing.choices,
            *labelling.choices(entries, task.classes, asked),
            *_window_choices(preprocessing, any(file.kind for file in properties.values())),
            *decoded.about_groups,
            *split_choices(params, decoded.given, census),
            folds.choice,
            *_unlabelled_choices(entries, learnable, decoded, corrections),
            *corrections.remarks(splits.entries),
            *misspellings(counts, counts.keys() - labels_among(listing.entries)),
        ],
    )
    return folds.entries, learnable, decoded, info, census


def _as_drawn(entries: Sequence[Entry], splits: Splits) -> list[Entry]:
    """The entries to check for leaks, without the groups that `too_few_groups` names already."""
    parted = {label for f in splits.findings if isinstance(f, TooFewGroups) for label in f.classes}
    groups = {entry.group for entry in entries if entry.label in parted}
    return [replace(e, group=None) if e.group in groups else e for e in entries if not e.chosen]


def _refuse_before_decoding(listing: Listing, corrections: Corrections, source: str) -> None:
    labelled = corrections.apply(listing.entries) + corrections.answered(listing.unlabelled)
    classes = labels_among(labelled)
    if listing.unlabelled and len(classes) < 2 and not (listing.entries and listing.advice):
        state = f"only {classes.pop()!r} has labelled images" if classes else "no image has a label"
        if stale := corrections.stale:
            state = (
                f"{len(stale):,} answers are for pictures that were replaced or removed "
                f"({abridge(stale, 3)}). Without them, {state}"
            )
        raise CalituneError(
            f"{state} so far, and training takes two classes: {caller().label_more}."
            + "".join(
                f" If {abridge(found.folders)} is a class, set data.layout to {found.layout}."
                for found in listing.findings
                if isinstance(found, FolderIsNoClass)
            )
        )
    if classes <= labels_among(listing.entries):  # a new class gets its training image later
        training_task(labelled, source, listing)


def _unlabelled_choices(
    entries: Sequence[Entry], learnable: Sequence[Entry], decoded: Decoded, corrections: Corrections
) -> Iterator[str]:
    if unanswered := [e for e in decoded.unlabelled if e.id not in corrections.cells]:
        held_out = len(of_split("test", unanswered))
        copies = len(unanswered) - held_out - len(learnable)
        yield (
            f"unlabelled: {len(learnable):,} images may be learnt from. Set aside {held_out:,} "
            "that would be held out, or are related to a held-out image"
            + (f", and {copies:,} copies of other images." if copies else ".")
        )
    if chosen := sum(entry.chosen for entry in entries):
        yield (
            f"{chosen:,} labelled images only train, and never validate: they were not picked at "
            "random, or their class has too few images to spare them."
        )


def _write(
    folder: Path,
    entries: Sequence[Entry],
    images: DecodedImages,
    info: DatasetInfo,
    params: DataParams,
) -> Split:
    pictures = images.pictures(entries, info.preprocessing)
    indices = {name: index for index, name in enumerate(info.classes)}
    targets = labelling_for(info.task_name).targets(entries, indices)
    rows = rows_of(entries, params.subgroup_columns)
    return write_store(folder, pictures, info.preprocessing.size, targets, rows)


def _with_pictures(census: Census, images: DecodedImages, labelled: Sequence[Entry]) -> Census:
    """The census with the conversions and faults that `DecodedImages.pictures` recorded."""
    by_conversion = by_key((conversion, id) for id, conversion in images.converted.items())
    said = [
        f"In {len(ids):,} files, {what}: {abridge(ids, 3)}" for what, ids in by_conversion.items()
    ]
    ids = {entry.id for entry in labelled}
    faults, unlike = (
        {id: what for id, what in each.items() if id in ids}
        for each in (images.faults, images.unlike)
    )
    findings = [*census.findings, *check_pictures(faults, unlike)]
    return census.replace(findings=findings, choices=census.choices + said)


def _window_choices(preprocessing: Preprocessing, has_deep: bool) -> Iterator[str]:
    if preprocessing.bands:
        yield f"bands: {preprocessing.bands}"
    if preprocessing.window == "auto":
        for kind, levels in preprocessing.levels.items():
            windows = [f"[{low:.6g}, {high:.6g}]" for low, high in levels.windows]
            shown = windows[0] if len(set(windows)) == 1 else ", ".join(windows)
            marks = "; small marks lie far outside it, so values there are compressed, not cut off"
            yield f"window: {shown} (auto, for {kind}){marks * bool(levels.extremes)}"
    elif preprocessing.window == "bits":
        if has_deep:
            yield f"Images of more than 8 bits are scaled so that {preprocessing.white} is white."
    else:
        unused = "" if has_deep else " is not used, as every image has 8 bits"
        yield f"window: [{preprocessing.window[0]:g}, {preprocessing.window[1]:g}]{unused}"
