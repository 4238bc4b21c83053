"""Every image's split, group and embedding, cached between rounds since no answer changes them.

It is made again when an image, a parameter or calitune changes. The folder can be deleted.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from calitune.core import paths
from calitune.core.dataset import DatasetInfo, Preprocessing
from calitune.core.errors import CalituneError
from calitune.core.files import atomic, reading, scratch_folder
from calitune.core.fingerprints import source_digest
from calitune.core.split import Pictures
from calitune.dataset.corrections import Corrections
from calitune.dataset.decoding import Decoded, decode, stored_pictures
from calitune.dataset.entries import Entry, Listing
from calitune.dataset.pixels.cache import DecodedCache
from calitune.pipeline.params import Params
from calitune.probe.embedding import embed

FILE = paths.LABELLING / "catalogue.npz"
LOCK = paths.LABELLING / "catalogue.lock"
_SETTLED = ("content", "key", "group", "split", "chosen")  # the fields that decoding gives an entry


@dataclass(frozen=True)
class Catalogue:
    """The images that can be read, with the splits and groups that `prepare` gives them."""

    source: list[Entry]
    unlabelled: list[Entry]
    preprocessing: Preprocessing
    own_val: bool
    embedding: np.ndarray  # of the images that are not held out; empty without unlabelled ones
    rows: dict[str, int]  # from their ids to their rows of it


def catalogue_of(listing: Listing, corrections: Corrections, params: Params) -> Catalogue:
    """Load the catalogue, or build it if it is stale. `params.data.task` must be the listing's."""
    key = _fingerprint(listing, params)
    with FileLock(LOCK):
        with suppress(CalituneError, OSError):  # a missing or damaged one is made again
            if catalogue := _load(listing, key):
                return catalogue
        with scratch_folder(paths.LABELLING) as scratch:
            _save(listing, corrections, params, scratch, key)
        catalogue = _load(listing, key)
    assert catalogue
    return catalogue


def _save(
    listing: Listing, corrections: Corrections, params: Params, scratch: Path, key: str
) -> None:
    decoded = decode(listing, corrections, params.data, scratch, DecodedCache(paths.DECODED))
    entries = decoded.source.entries + decoded.unlabelled
    embedded = [entry for entry in entries if entry.split != "test" and decoded.unlabelled]
    labelled = [entry for entry in embedded if entry.id not in decoded.pictures]
    pictures = [
        *stored_pictures(labelled, decoded, scratch / "labelled"),
        *(decoded.pictures[entry.id] for entry in embedded[len(labelled) :]),
    ]
    embedding = _embedding(pictures, decoded, params) if pictures else np.empty(0)
    rows = {entry.id: {name: getattr(entry, name) for name in _SETTLED} for entry in entries}
    arrays: Any = {
        "key": key,
        "rows": np.frombuffer(json.dumps(rows).encode(), np.uint8),
        "preprocessing": decoded.preprocessing.model_dump_json(),
        "own_val": "val" in decoded.given,
        "embedding": embedding,
    }
    with atomic(FILE) as partial, partial.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def _embedding(pictures: Pictures, decoded: Decoded, params: Params) -> np.ndarray:
    # torch takes seconds to import, which later rounds are spared.
    from calitune.network.classifier import Classifier
    from calitune.network.feature_cache import frozen_features

    info = DatasetInfo(
        classes=["unused", "head"],
        preprocessing=decoded.preprocessing,
        input_size=decoded.sizes.input,
    )
    model = Classifier.create(params.model, info, params.seed).place()
    return embed(frozen_features(model, pictures, paths.FEATURE_CACHE, "features"), model.widths)


def _load(listing: Listing, key: str) -> Catalogue | None:
    with reading(FILE), np.load(FILE) as arrays:
        if arrays["key"] != key:
            return None
        rows = json.loads(arrays["rows"].tobytes())
        preprocessing = Preprocessing.model_validate_json(str(arrays["preprocessing"]))
        own_val, embedding = bool(arrays["own_val"]), arrays["embedding"]

    source, unlabelled = (
        [replace(entry, **rows[entry.id]) for entry in entries if entry.id in rows]
        for entries in (listing.entries, listing.unlabelled)
    )
    embedded = (entry.id for entry in source + unlabelled if entry.split != "test")
    places = {id: place for place, id in enumerate(embedded)}
    return Catalogue(source, unlabelled, preprocessing, own_val, embedding, places)


def _fingerprint(listing: Listing, params: Params) -> str:
    """The cache key. It takes the files' sizes and times, so that none has to be read."""
    weights = Path(params.model.weights)
    parts: list[object] = [params.seed, params.data, params.model, source_digest([paths.PACKAGE])]
    parts += listing.hints
    parts += map(_stamp, [Path(params.data.source), weights, *sorted(weights.rglob("*"))])
    for entry in listing.entries + listing.unlabelled:
        stamp = _stamp(entry.image) if isinstance(entry.image, Path) else None
        parts.append((entry.id, entry.labels, entry.split, entry.group, stamp))
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        if not path.is_dir():
            status = path.stat()
            return status.st_size, status.st_mtime_ns
    return None
