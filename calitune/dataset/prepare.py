"""From a source to split and decoded images: the steps of `prepare`, in order."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low

from calitune.core.errors import CalituneError
from calitune.dataset.census import Census, count_images, find_leaks
from calitune.dataset.entries import SPLITS, Entry, Skipped
from calitune.dataset.images import short_side
from calitune.dataset.pack import Spool
from calitune.dataset.sources import list_source, training_classes
from calitune.dataset.splits import assign_splits, rank
from calitune.dataset.store import DatasetInfo, Preprocessing
from calitune.params.data import DataParams

AUTO_SIZES = (64, 224)
SIZE_SAMPLE = 500  # headers read for the typical size


@dataclass(frozen=True)
class Prepared:
    entries: list[Entry]
    info: DatasetInfo
    census: Census
    choices: list[str]  # what was decided for the user, in words
    spool: Spool

    def write_store(self, split: str, folder: Path) -> None:
        self.spool.write_store(folder, _of(split, self.entries), self.info)


@contextmanager
def prepare(params: DataParams, workspace: Path) -> Iterator[Prepared]:
    """The decoded pictures lie in a scratch folder in `workspace` until the block ends."""
    if workspace.resolve().is_relative_to(Path(params.source).resolve()):
        raise CalituneError(
            f"data.source is {params.source}, which holds the pipeline's own {workspace}. "
            "Keep the images in a folder of their own."
        )
    # A fixed name, so that what a killed run left is overwritten and then removed.
    scratch = workspace / ".partial-spool"
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        yield _prepare(params, scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _prepare(params: DataParams, scratch: Path) -> Prepared:
    listing = list_source(params, scratch)
    training_classes(listing.entries, params.source)  # refuses bad labels before the long wait

    # The size needs the splits, which need the copies, which only decoding shows. So the size
    # comes from a draft of the splits, and in the rare case that it was wrong we decode again.
    size = _image_size(assign_splits(listing.entries, {}, params), params)
    spool = Spool(scratch / "pixels", listing.entries, size, params.fit)
    if spool.unreadable and not params.skip_unreadable:
        raise _unreadable(spool.unreadable)
    skipped = listing.skipped + spool.unreadable
    readable = [entry for entry in listing.entries if entry.id in spool.digests]
    entries = assign_splits(readable, spool.digests, params)
    classes = training_classes(entries, params.source)
    if (size := _image_size(entries, params)) != spool.size:
        spool = Spool(scratch / "pixels", entries, size, params.fit)

    peaks = [spool.peaks[entry.id] for entry in _of("train", entries) if entry.id in spool.peaks]
    census = Census(
        classes=classes,
        counts=count_images(entries, classes),
        image_size=size,
        fit=params.fit,
        grouped=any(entry.group for entry in entries),
        skipped=skipped,
        findings=listing.findings + find_leaks(entries, spool.digests),
    )
    info = DatasetInfo(classes, Preprocessing(size, params.fit, _white(peaks)))
    choices = _choices(params, info.preprocessing, readable, has_deep=bool(spool.peaks))
    return Prepared(entries, info, census, choices, spool)


def _of(split: str, entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.split == split]


def _image_size(entries: Sequence[Entry], params: DataParams) -> int:
    if params.image_size != "auto":
        return params.image_size
    sides = []
    for entry in sorted(_of("train", entries), key=lambda entry: rank(entry.id, 0))[:SIZE_SAMPLE]:
        with suppress(CalituneError):  # decoding names every unreadable file
            sides.append(short_side(entry.image))
    smallest, largest = AUTO_SIZES
    return min(max(median_low(sides or [smallest]), smallest), largest)


def _white(peaks: Sequence[float]) -> int:
    """The top of the fewest bits that hold every peak: 4095 for a 12-bit sensor, 1 for floats."""
    bits = max(1, round(max(peaks))).bit_length() if peaks else 16
    return 2**bits - 1


def _choices(
    params: DataParams, chosen: Preprocessing, listed: Sequence[Entry], has_deep: bool
) -> list[str]:
    auto = " (auto)" if params.image_size == "auto" else ""
    choices = [f"image_size: {chosen.size}{auto}, fit: {chosen.fit}"]
    given = {entry.split for entry in listed}
    if "train" in given and (missing := [split for split in SPLITS if split not in given]):
        choices.append(f"Took {' and '.join(missing)} out of train, as the source has none.")
    if has_deep:
        choices.append(f"Images of more than 8 bits are scaled so that {chosen.white} is white.")
    return choices


def _unreadable(files: Sequence[Skipped]) -> CalituneError:
    listed = "".join(f"  {file.id}: {file.reason}\n" for file in files)
    return CalituneError(
        f"{len(files):,} of the images cannot be read:\n{listed}"
        "Mend or remove them, or set data.skip_unreadable to true to leave them out."
    )
