"""A source of class folders, with or without split folders above them."""

from pathlib import Path

from calitune.core.errors import CalituneError
from calitune.core.text import some
from calitune.dataset.entries import Entry, Listing, split_named
from calitune.dataset.walk import files_by_id, is_image, is_paperwork
from calitune.records.dataset import Skipped

Places = dict[str, list[str]]  # an image's id -> the folders above it that are not yet explained


def list_folders(source: Path) -> Listing:
    files = files_by_id(source)
    listing = Listing()
    for id in files:
        if not is_image(files[id]) and not is_paperwork(files[id]):
            listing.skipped.append(Skipped(id, "not a known image extension"))
    places = _unwrap({id: id.split("/")[:-1] for id in files if is_image(files[id])})
    if not places:
        others = f" It holds {some(files, 3)}." if files else ""
        raise CalituneError(f"{source} holds no images in a format that calitune reads.{others}")

    splits = _split_folders(source, places)
    for id, folders in places.items():
        split = splits.get(folders[0]) if folders else None
        if splits and not split:
            listing.skipped.append(Skipped(id, "outside the train, val and test folders"))
        elif label := _class_folder(folders, split):
            listing.entries.append(Entry(id, files[id], label, split))
        else:
            listing.skipped.append(Skipped(id, "not in a class folder"))

    if not any(entry.split in (None, "train") for entry in listing.entries):
        tables = [id for id in files if id.lower().endswith((".csv", ".tsv"))]
        found = f" (it holds {some(tables, 3)})" if tables else ""
        raise CalituneError(
            f"{source} has no class folders to train on. Put each class's images in a folder "
            f"of its own, or set data.table to a label table inside the source{found}."
        )
    return listing


def _unwrap(places: Places) -> Places:
    """Step into the lone folder that unpacking an archive leaves around the real layout."""
    while True:
        outer = {folders[0] for folders in places.values() if folders}
        if len(outer) != 1 or all(len(folders) < 2 for folders in places.values()):
            return places
        places = {id: folders[1:] for id, folders in places.items()}


def _split_folders(source: Path, places: Places) -> dict[str, str]:
    """The split of each top folder that is one; nothing if the top folders are classes."""
    tops = sorted({folders[0] for folders in places.values() if folders})
    splits = {top: split for top in tops if (split := split_named(top))}
    nested = {splits.get(folders[0]) for folders in places.values() if len(folders) > 1}
    named = set(splits.values())
    # `train` beside `bus` is a class. It is a split if it holds folders, or only splits are near.
    if "train" not in nested and not ("train" in named and len(named) == len(tops)):
        return {}
    if len(named) < len(splits):
        raise CalituneError(
            f"{source} has more than one folder for a split: {some(splits)}. Keep one for each, "
            "or list the images in a label table."
        )
    return splits


def _class_folder(folders: list[str], split: str | None) -> str | None:
    """Folders below a class's own, such as one a patient, belong to that class."""
    if split:
        folders = folders[1:]
        # Archives often repeat a level: seg_train/seg_train/forest, train/images/forest.
        if len(folders) > 1 and (split_named(folders[0]) == split or folders[0] == "images"):
            folders = folders[1:]
    return folders[0] if folders else None
