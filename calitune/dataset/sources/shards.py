"""Parquet files that hold the images themselves, as Hugging Face stores a data set."""

import json
import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from calitune.core.errors import CalituneError, abridge
from calitune.core.tables import PARQUET, read_parquet, reading_parquet
from calitune.dataset.entries import Listing, by_key, split_in_path
from calitune.dataset.params import DataParams
from calitune.dataset.sources.frames import list_frame
from calitune.dataset.sources.path_matching import FileFinder
from calitune.dataset.walk import is_excluded

_NUMBERING = re.compile(r"([-_]?\d+(-of-\d+)?(-[0-9a-f]+)?)?\.parquet$", re.IGNORECASE)


def find_shards(finder: FileFinder, params: DataParams) -> dict[str, Path]:
    """The Parquet files with a column of images, by id. data.table may choose among them."""
    ids = [
        id for id in params.table_names or finder.files if _is_parquet(id) and id in finder.files
    ]
    # Beside images, a file is more likely a table of their labels, whose bytes are no pictures.
    has_images = len(finder.images) > sum(map(_is_parquet, finder.files))
    shards = {}
    for id in ids:
        try:
            if not is_excluded(id, params.exclude) and image_columns(finder.files[id], has_images):
                shards[id] = finder.files[id]
        except CalituneError:
            if not has_images:  # or else it is named as a file that is not read
                raise
    return shards


def list_shards(shards: Mapping[str, Path], params: DataParams) -> Listing:
    """List the rows of all shards, whose paths give the splits. The images stay in memory."""
    splits = {id: split_in_path(id) for id in shards}
    for split, ids in by_key((split, id) for id, split in splits.items() if split).items():
        if len(folders := sorted({posixpath.dirname(id) for id in ids})) > 1:
            raise CalituneError(
                f"the folders {abridge(folders)} each hold shards for {split}, and may be versions "
                "of the same images. Give one as data.source, or leave some out with data.exclude."
            )
    first = next(iter(shards.values()))
    images, names = image_columns(first), _class_names(first)
    changes = {}
    if params.path_column == "path" and len(images) == 1:
        changes["path_column"] = images[0]
    lacks_label = params.label_titles == ["label"] and "label" not in _schema(first).names
    if lacks_label and len(names) == 1:
        changes["label_column"] = next(iter(names))
    params = params.model_copy(update=changes)

    parts = []
    for id, path in shards.items():
        part = read_parquet(path)
        part.index = [f"{row} of {id}" for row in range(1, len(part) + 1)]
        own = _class_names(path).get(params.label_column)
        if own and params.label_column in part:
            own = params.class_names or own
            part[params.label_column] = [
                _named(cell, own, id) for cell in part[params.label_column]
            ]
        if any(splits.values()) and params.split_column == "split" and "split" not in part:
            part["split"] = splits[id] or _NUMBERING.sub("", posixpath.basename(id))
        parts.append(part)
    listing = list_frame(pd.concat(parts), params, abridge(shards, 3))
    if not params.label_columns:
        listing.class_names = names.get(params.label_column)
    listing.choices.append(
        f"Took the images in {params.path_column!r} and the labels in "
        f"{abridge(map(repr, params.label_titles))} from {abridge(shards, 3)}."
    )
    return listing


def _is_parquet(id: str) -> bool:
    return id.lower().endswith(PARQUET)


def _schema(path: Path) -> Any:
    with reading_parquet(path):
        from pyarrow import parquet

        return parquet.read_schema(path)


def image_columns(path: Path, strict: bool = False) -> list[str]:
    """The columns of Hugging Face's {bytes, path} and, unless `strict`, those of plain bytes."""
    kind = r"struct<.*bytes: \w*binary" + ("" if strict else r"|\w*binary")
    return [field.name for field in _schema(path) if re.match(kind, str(field.type))]


def _class_names(path: Path) -> dict[str, list[str]]:
    """The names that Hugging Face's metadata gives to each column's numbers, or lists of them."""
    metadata = _schema(path).metadata or {}
    with suppress(KeyError, TypeError, ValueError, AttributeError):  # another writer's file
        features = json.loads(metadata[b"huggingface"])["info"]["features"].items()
        inner = {t: f[0] if isinstance(f, list) else f.get("feature", f) for t, f in features}
        return {title: list(map(str, f["names"])) for title, f in inner.items() if "names" in f}
    return {}


def _named(cell: Any, names: list[str], shard: str) -> object:
    """The class of a number, or those of a list. -1 is Hugging Face's mark for no label."""
    if pd.api.types.is_list_like(cell):
        return [_named(item, names, shard) for item in cell]
    if pd.isna(cell) or cell == -1:
        return None
    if cell not in range(len(names)):
        raise CalituneError(f"{shard} has the label {cell}, and names only {len(names)} classes.")
    return names[int(cell)]
