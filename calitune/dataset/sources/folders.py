"""A source of class folders, with or without split folders, and other ways to read them."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from calitune.core.errors import CalituneError, abridge
from calitune.core.facts import Facts
from calitune.dataset import facts
from calitune.dataset.entries import PATIENT_ID, Entry, Listing, Skipped, by_key, split_named
from calitune.dataset.facts import Options
from calitune.dataset.params import DataParams
from calitune.dataset.walk import EXCLUDED, is_excluded, is_image, is_paperwork

SMALL_CLASS = 20  # images
_NO_LABEL = re.compile(r"(no[_ -]?labels?|un[_ -]?labell?ed)([_ -]?(images|data))?", re.IGNORECASE)
MASKS = re.compile(r"(.+[_ -])?(masks?|labels|gt|ground[_ -]?truth|segmentations?)", re.IGNORECASE)
_CONTAINERS = {"images", "imgs", "img", "data", "unknown"}  # around unlabelled held-out images
_OUTSIDE, _NO_CLASS = "outside the train, val and test folders", "not in a class folder"
_UNLABELLED, _MASK = "in a folder of unlabelled images", "in a folder of masks"
_UNKNOWN = "not a known image extension"
_CAUSES: dict[str, Literal["masks", "outside the splits", "no class", "unknown format"]] = {
    _MASK: "masks",
    _OUTSIDE: "outside the splits",
    _NO_CLASS: "no class",
    _UNKNOWN: "unknown format",
}
CONVERSIONS = {
    ".npy": "Save arrays in one .npz file, with `numpy.savez(FILE, images=..., labels=...)`.",
    ".npz": "To read an .npz file, give the file itself as data.source.",
    ".arrow": "Save a Hugging Face data set with its `to_parquet`.",
}


@dataclass(frozen=True, slots=True)
class Place:
    label: str
    split: str | None
    layout: Sequence[str]  # what each folder from the source down is: any, group, split or class
    below: Sequence[str]  # the folders under those, such as one per patient
    group: str | None


def list_folders(source: Path, files: Mapping[str, Path], params: DataParams) -> Listing:
    refuse_columns(params)
    listing, layout = Listing(), params.layout
    excluded = [Skipped(id, EXCLUDED) for id in files if is_excluded(id, params.exclude)]
    files = {id: path for id, path in files.items() if not is_excluded(id, params.exclude)}
    folders = {}  # an image's id -> the folders above it
    for id, path in files.items():
        if is_image(path):
            folders[id] = id.split("/")[:-1]
        elif not is_paperwork(path):
            listing.skipped.append(Skipped(id, _UNKNOWN))
    if not folders:
        others = f" It holds {abridge(files, 3)}." if files else ""
        suffixes = {path.suffix.lower() for path in files.values()}
        others += "".join(f" {how}" for suffix, how in CONVERSIONS.items() if suffix in suffixes)
        raise CalituneError(f"{source} holds no images in a format that calitune reads.{others}")

    if layout == "auto":
        found = _find_places(source, folders)
        places = _without_unlabelled(found)
        listing.findings += _layout_doubts([p for p in places.values() if isinstance(p, Place)])
    else:
        found = places = {id: _place(above, layout.split("/")) for id, above in folders.items()}
    for id, place in places.items():
        if isinstance(place, Place):
            listing.entries.append(Entry(id, files[id], (place.label,), place.split, place.group))
        else:
            listing.skipped.append(Skipped(id, place))
            if _is_unlabelled(folders[id], place):
                listing.unlabelled.append(Entry(id, files[id], ()))

    if not listing.entries:
        where = "" if layout == "auto" else f" where data.layout, {layout}, has them"
        raise CalituneError(
            f"{source} has no class folders to train on{where}. Put each class's images in a "
            "folder of its own, or set data.table to a label table inside the source."
        )
    meant = Path(params.unlabelled).resolve() if params.unlabelled else None
    root = source.resolve()
    left_out = [s for s in listing.skipped if not (meant and (root / s.id).is_relative_to(meant))]
    listing.findings += _folders_left_out(left_out, listing.entries, found)
    listing.pooling = _pooling(places)
    listing.skipped += excluded
    return listing


def refuse_columns(params: DataParams) -> None:
    for key in ("group_column", "subgroup_columns", "label_columns", "label_separator"):
        if getattr(params, key) not in (None, [], PATIENT_ID):
            raise CalituneError(
                f"data.{key} is for a label table: set data.table too. Without a table, "
                "data.group_by or a level `group` in data.layout names the groups."
            )


def _folders_left_out(
    skipped: Sequence[Skipped], used: Sequence[Entry], found: Mapping[str, Place | str]
) -> Iterator[Facts]:
    """Findings on the folders of which no file is used. `found` has each image's first place."""
    in_use = {posixpath.dirname(entry.id) for entry in used} | {""}
    unused = (file for file in skipped if posixpath.dirname(file.id) not in in_use)
    for reason, ids in by_key((file.reason.partition(";")[0], file.id) for file in unused).items():
        folders = list(dict.fromkeys(map(posixpath.dirname, ids)))
        if reason != _UNLABELLED:
            yield facts.UnusedFolders(cause=_CAUSES[reason], folders=folders, files=len(ids))
        elif isinstance(place := found[ids[0]], Place):
            yield facts.FolderIsNoClass(
                folders=folders, images=len(ids), layout="/".join(place.layout)
            )


def _pooling(places: Mapping[str, Place | str]) -> Options:
    """The options that join the splits' folders, and still leave out what is left out now."""
    layout = next(place.layout for place in places.values() if isinstance(place, Place))
    if "split" not in layout:
        return {}
    others: set[str] = set()
    for id, place in places.items():
        if place == _OUTSIDE and len(folders := id.split("/")[:-1]) > layout.index("split"):
            others.add(folders[layout.index("split")])
        elif isinstance(place, str) and place.startswith(_MASK):
            others.update(filter(MASKS.fullmatch, id.split("/")[len(layout) : -1]))
        elif isinstance(place, str) and len(folders := id.split("/")[:-1]) >= len(layout):
            others.add("/".join(folders[: len(layout)]))
    options: Options = {"layout": "/".join(layout).replace("split", "any")}
    return options | {"exclude": sorted(others)} if others else options


def _is_unlabelled(folders: Sequence[str], why_skipped: str) -> bool:
    """Whether an image without a class may be learnt from: not a mask, nor in a test folder."""
    if "test" in map(split_named, folders) or any(map(MASKS.fullmatch, folders[1:])):
        return False
    return why_skipped == _NO_CLASS or any(map(_NO_LABEL.fullmatch, folders))


def _place(folders: Sequence[str], layout: Sequence[str]) -> Place | str:
    """Where an image is under a layout, or why it has no place in it."""
    named = dict(zip(layout, folders, strict=False))
    split = split_named(named.get("split", ""))
    if "split" in layout and not split:
        return _OUTSIDE
    if "class" not in named:
        return _NO_CLASS
    group = "/".join(name for level, name in zip(layout, folders, strict=False) if level == "group")
    return Place(named["class"], split, layout, folders[len(layout) :], group or None)


def _find_places(source: Path, folders: Mapping[str, list[str]]) -> dict[str, Place | str]:
    wrappers = _count_wrappers(list(folders.values()))
    has_splits = _starts_with_splits(source, [above[wrappers:] for above in folders.values()])
    places = {}
    for id, above in folders.items():
        layout = ["any"] * wrappers
        if has_splits:
            layout.append("split")
            # Archives often repeat a level: seg_train/seg_train/forest, train/images/forest.
            if len(above) > wrappers + 2:
                split, inner = above[wrappers : wrappers + 2]
                if inner in ("images", "data") or split_named(inner) == split_named(split):
                    layout.append("any")
        places[id] = _place(above, [*layout, "class"])
    return places


def _count_wrappers(folders: Sequence[list[str]]) -> int:
    """How many lone folders wrap the real layout, as unpacking an archive leaves them."""
    depth = 0
    while len({above[depth] for above in folders if len(above) > depth}) == 1 and any(
        len(above) > depth + 1 for above in folders
    ):
        depth += 1
    return depth


def _starts_with_splits(source: Path, folders: Sequence[list[str]]) -> bool:
    tops = sorted({above[0] for above in folders if above})
    splits = {top: split for top in tops if (split := split_named(top))}
    nested = {splits.get(above[0]) for above in folders if len(above) > 1}
    named = set(splits.values())
    # `train` beside `bus` is a class. It is a split if it holds folders, or only splits are near.
    only_splits = len(named) == len(tops) and bool(nested or "train" in named)
    if "train" not in nested and not only_splits:
        return False
    if len(named) < len(splits):
        raise CalituneError(
            f"{source} has more than one folder for a split: {abridge(splits)}. Leave some out "
            "with data.exclude, or join them with data.layout: split/class."
        )
    return True


def _without_unlabelled(places: Mapping[str, Place | str]) -> dict[str, Place | str]:
    """Leave out the folders whose names say that they hold no class's images."""
    found = [place for place in places.values() if isinstance(place, Place)]
    trained = {place.label for place in found if place.split in (None, "train")}
    with_images = {place.label for place in found if not any(map(MASKS.fullmatch, place.below))}

    def judged(place: Place | str) -> Place | str:
        if isinstance(place, str):
            return place
        hint = f"; data.layout: {'/'.join(place.layout)} keeps them"
        if _NO_LABEL.fullmatch(place.label):
            return _UNLABELLED + hint
        if place.label in with_images and any(map(MASKS.fullmatch, place.below)):
            return _MASK + hint
        is_container = place.label.lower() in _CONTAINERS or split_named(place.label)
        return _NO_CLASS if is_container and place.label not in trained else place

    return {id: judged(place) for id, place in places.items()}


def _layout_doubts(places: Sequence[Place]) -> list[Facts]:
    inside: dict[str, set[str]] = defaultdict(set)  # a class -> the folders directly in it
    for place in places:
        inside[place.label].update(place.below[:1])
    holders = Counter(name for names in inside.values() for name in names)
    if not holders:
        return _splits_in_names(places)
    layout = "/".join(next(place.layout for place in places if place.below))

    splits = sorted(name for name in holders if split_named(name))
    shared = sorted(name for name, count in holders.items() if count > 1)
    misplaced = [
        f"{a}/{b}" for a, names in inside.items() for b in sorted(names) if b in inside and b != a
    ]
    doubt = partial(facts.AmbiguousLayout, layout=layout, classes=list(inside))
    if splits and "split" not in layout:
        return [doubt(sign="splits inside", folders=splits)]
    if misplaced:
        return [doubt(sign="class inside another", folders=misplaced)]
    if len(shared) > max(1, len(holders) / 2):
        return [doubt(sign="same folders inside", folders=shared)]
    # Subjects' folders are numbered, or many and small. Places' classes lie under their initials.
    are_words = not any(re.search(r"\d", name) for name in holders) and not shared
    are_large = len(places) / len(holders) >= min(len(holders), SMALL_CLASS)
    are_indexed = all(name[0] == label for label, names in inside.items() for name in names)
    are_all_nested = all(place.below for place in places)
    if are_all_nested and len(holders) > len(inside) and (are_indexed or (are_words and are_large)):
        return [doubt(sign="classes inside", folders=sorted(holders))]
    return []


def _splits_in_names(places: Sequence[Place]) -> list[Facts]:
    splits = {name: split_named(name) for name in sorted({place.label for place in places})}
    if len(set(splits.values()) - {None}) < 2:
        return []
    named, layout = list(filter(splits.get, splits)), "/".join(places[0].layout)
    return [
        facts.AmbiguousLayout(
            sign="named as splits", layout=layout, classes=list(splits), folders=named
        )
    ]
