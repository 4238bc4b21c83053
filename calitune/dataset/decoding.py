"""The slow half of `prepare`: decode every image, split the source, and settle the preprocessing.

None of it depends on the answers for unlabelled images, so labelling reuses it between rounds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from calitune.core.dataset import Preprocessing
from calitune.core.errors import CalituneError, abridge
from calitune.core.facts import Facts
from calitune.core.split import Pictures
from calitune.dataset.corrections import Corrections
from calitune.dataset.entries import Entry, Listing, Skipped, by_key, of_split
from calitune.dataset.params import DataParams
from calitune.dataset.pixels.cache import DecodedCache
from calitune.dataset.related.groups import describe_groups, find_groups
from calitune.dataset.sizes import Sizes, sizes_of
from calitune.dataset.sources.unlabelled import PREFIX
from calitune.dataset.splits import Splits, assign_splits, hold_out_val, part_scarce_groups
from calitune.dataset.store import DecodedImages, rows_of, write_store
from calitune.dataset.tasks import labelling_for
from calitune.dataset.unlabelled import tie_to_splits


@dataclass(frozen=True)
class Decoded:
    source: Splits  # its labelled images
    given: set[str | None]  # the splits that the source made itself
    unlabelled: list[Entry]  # answered or not; with a split where that is settled
    about_groups: list[str]  # in words
    sizes: Sizes
    preprocessing: Preprocessing
    images: DecodedImages
    unreadable: list[Skipped]
    pictures: dict[str, np.ndarray]  # of the unlabelled images, mapped from the scratch folder


def decode(
    listing: Listing,
    corrections: Corrections,
    params: DataParams,
    scratch: Path,
    cache: DecodedCache | None,
) -> Decoded:
    """Decode and split the listing's images. `params.task` must be the listing's, not auto."""
    listed = hold_out_val(listing.entries) if params.held_out == "val" else listing.entries
    listed = corrections.before_splitting(listed, labelling_for(listing.task_name))
    unlabelled = listing.unlabelled
    given = {entry.split for entry in listed}
    if any(entry.id.startswith(PREFIX) for entry in unlabelled):
        listed = _with_tiny_classes_in_train(listed, listing)

    # The size needs the splits, which need the pictures. So it first comes from every image that
    # may train, and in the rare case that the training images give another we decode again.
    size = sizes_of([entry for entry in listed if entry.is_trainable] or unlabelled, params).stored
    draft = Preprocessing(size=size, **params.model_dump(include={"fit", "bands", "window"}))
    images = DecodedImages(scratch / "pixels", listed + unlabelled, draft, cache)
    unreadable = [file for file in images.unreadable if file.id not in corrections.left_out]
    # An image that nobody has labelled is no reason to stop, unless there is nothing else.
    needed = {entry.id for entry in listed} | corrections.labels.keys()
    broken = [file for file in unreadable if file.id in needed or not images.properties]
    refuse_unreadable(broken, len(needed) if images.properties else len(broken), params)

    read = images.readable(listed + unlabelled, by_bytes=params.split_by == "content")
    groups = find_groups(read, listing.hints, images.properties, params)
    count = sum(entry.id in images.properties for entry in listed)
    listed, scarce = groups.entries[:count], list[Facts]()
    if params.task != "multi":
        listed, scarce = part_scarce_groups(listed, {entry.id: entry for entry in read})
    splits = assign_splits(listed, params, corrections)
    splits = replace(splits, findings=[*scarce, *splits.findings])
    unlabelled = tie_to_splits(
        groups.entries[count:], splits.entries, groups.near_test, params, "test" not in given
    )

    training = of_split("train", corrections.apply(splits.entries))
    training = training or [entry for entry in unlabelled if entry.split != "test"]
    if (sizes := sizes_of(training, params)).stored != draft.size:
        images = DecodedImages(scratch / "pixels", read, draft.replace(size=sizes.stored), cache)
    preprocessing, said = images.preprocessing(training), describe_groups(groups, params)
    decoded = Decoded(splits, given, unlabelled, said, sizes, preprocessing, images, unreadable, {})
    pictures = stored_pictures(unlabelled, decoded, scratch / "unlabelled") if unlabelled else []
    return replace(decoded, pictures={e.id: pictures[row] for row, e in enumerate(unlabelled)})


def _with_tiny_classes_in_train(entries: Sequence[Entry], listing: Listing) -> list[Entry]:
    """Mark classes too small to split as chosen, so that labelling can start from one example."""
    too_small = labelling_for(listing.task_name).too_small_to_split(entries)
    return [replace(e, chosen=True) if e.label in too_small and not e.split else e for e in entries]


def stored_pictures(entries: Sequence[Entry], decoded: Decoded, folder: Path) -> Pictures:
    """The entries' pictures, memory-mapped from a file in `folder`."""
    pictures = decoded.images.pictures(entries, decoded.preprocessing)
    size, no_targets = decoded.preprocessing.size, np.zeros(len(entries))
    return write_store(folder, pictures, size, no_targets, rows_of(entries, [])).images


def refuse_unreadable(files: Sequence[Skipped], listed: int, params: DataParams) -> None:
    by_reason = by_key((file.reason, file.id) for file in files)
    # Where every file fails, as under a wrong data.bands, skipping would only hide the cause.
    if files and (not params.skip_unreadable or len(files) == listed):
        lines = []
        for why, ids in by_reason.items():
            has_one_cure = any(sign in why for sign in ("data.", "pip install", "git lfs"))
            lines += [f"  {names}: {why}" for names in ([abridge(ids, 5)] if has_one_cure else ids)]
        skipping = "Mend or remove them, or set data.skip_unreadable to true to leave them out."
        lines += [skipping] if len(files) < listed else []
        raise CalituneError(f"{len(files):,} of the images cannot be read:\n" + "\n".join(lines))
