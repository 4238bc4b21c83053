"""Ways in which a table's columns, the folders or the file names might name subjects.

No naming scheme is known here. Every way to read a name is proposed, and `evidence.py` judges it.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Literal

from calitune.dataset.entries import PATIENT_ID, Column, Entry, split_named
from calitune.dataset.sources.unlabelled import PREFIX

MOST_PARTS = 6  # of a name, counted from either end
COMMON_FIELD = 0.05  # a field in more of the names than this, such as `flip`, names no subject
OUTSIZE = 3  # times the next smaller group; such a name is probably that of a batch of files
_FIELD = re.compile(r"[^\W_]+")
_TOKEN = re.compile(r"\d+|[^\W\d_]+")


@dataclass(frozen=True)
class Proposal:
    source: str  # in words
    keys: Sequence[str]  # each image's subject; "" for none
    # What speaks for it beforehand: a title such as `patient`, a folder that someone made, nothing.
    standing: Literal["titled", "folder", "guess"] = "guess"
    scopes: Sequence[str] | None = None  # where keys may start anew in each folder, those folders

    @cached_property
    def size(self) -> float:
        """The mean, over the images, of the number that have an image's key."""
        counts = Counter(self.keys)
        return sum(n * n if key else n for key, n in counts.items()) / len(self.keys)

    def readings(self) -> Iterator["Proposal"]:
        """Itself, and then without any outsize keys, which would hide the subjects beside them."""
        yield self
        counts = Counter(filter(None, self.keys))
        sizes = sorted(set(counts.values()) - {1})
        if gaps := [size for size, larger in pairwise(sizes) if larger > OUTSIZE * size]:
            yield replace(self, keys=[key * (counts[key] <= gaps[-1]) for key in self.keys])


def proposals(
    entries: Sequence[Entry], columns: Sequence[Column], patients: Mapping[str, str | None]
) -> Iterator[Proposal]:
    """The likelier kinds first and, within a kind, the smaller groups first."""

    def of_column(column: Column) -> Proposal:
        keys = [column.cells.get(entry.id, "") for entry in entries]
        standing: Literal["titled", "guess"] = "titled" if column.names_subjects else "guess"
        return Proposal(f"the column {column.title!r}", keys, standing)

    titled = [of_column(column) for column in columns if column.names_subjects]
    keys = [patients.get(entry.id) or "" for entry in entries]
    yield from _finest_first([*titled, Proposal(f"DICOM's {PATIENT_ID}", keys, "titled")])
    paths = [posixpath.split(entry.id.removeprefix(PREFIX)) for entry in entries]
    yield from _of_folders([folder.split("/") for folder, _ in paths], entries)
    common = max(COMMON_FIELD * len(entries), 2)
    starts, others = _of_names([name for _, name in paths], [path for path, _ in paths], common)
    others += [of_column(column) for column in columns if not column.names_subjects]
    # A field with only a few values, such as rot90, must not come before one that names subjects.
    for is_fine in (True, False):
        for some in (starts, others):
            yield from _finest_first([each for each in some if (each.size <= common) == is_fine])


def _finest_first(some: Sequence[Proposal]) -> Iterator[Proposal]:
    """Without those that join no images. They are tried inside each folder, and then across."""
    joining = sorted((each for each in some if each.size > 1), key=lambda each: each.size)
    yield from (each for each in joining if each.scopes and len(set(each.scopes)) > 1)
    yield from (replace(each, scopes=None) for each in joining)


def _of_folders(folders: Sequence[list[str]], entries: Sequence[Entry]) -> Iterator[Proposal]:
    """Each level of folders, the deepest first, apart from those of the class and the split."""
    splits = {name for name in {name for above in folders for name in above} if split_named(name)}

    def levels_of(above: list[str], entry: Entry) -> list[tuple[str, str]]:
        # A patient's folder may have the same number as the class's folder inside it.
        of_class = {name: depth for depth, name in enumerate(above) if name in entry.labels}
        return [
            (name, "/".join(above[:depth]))
            for depth, name in enumerate(above)
            if name and name not in splits and of_class.get(name) != depth
        ]

    levels = list(map(levels_of, folders, entries))
    depths = set(map(len, levels)) - {0}
    # A subject's folder may lie deeper among the unlabelled images than among the labelled ones.
    for depth in [*reversed(range(max(depths, default=0))), *[-1] * (len(depths) > 1)]:
        keys, scopes = zip(*((own[depth:] or [("", "")])[0] for own in levels), strict=True)
        yield from _finest_first([Proposal("folders", keys, "folder", scopes)])


def _of_names(
    names: Sequence[str], folders: Sequence[str], common: float
) -> tuple[list[Proposal], ...]:
    """Proposals from the starts of the names, and from their other parts.

    A field stands between separators. A token is a run of letters or of digits.
    """
    stems = [posixpath.splitext(name)[0].casefold() for name in names]
    fields = [_FIELD.findall(stem) for stem in stems]
    ends = [[token.end() for token in _TOKEN.finditer(stem)] for stem in stems]
    counts = Counter(field for own in fields for field in set(own))

    def read(keys: Iterator[str]) -> Proposal:
        return Proposal("file names", list(keys), scopes=folders)

    def first_tokens(count: int) -> Proposal:
        pairs = zip(stems, ends, strict=True)
        return read(stem[: own[count - 1]] if count <= len(own) else stem for stem, own in pairs)

    starts = [first_tokens(n) for n in range(1, min(max(map(len, ends)), MOST_PARTS) + 1)]
    rare = [[field for field in own if counts[field] <= common] for own in fields]
    numbers = (next((field for field in own if not field.isalpha()), "") for own in rare)
    others = [read(map("_".join, rare)), read(numbers)]
    for n in range(1, min(max(map(len, fields)), MOST_PARTS)):
        starts += [read("_".join(own[part]) for own in fields) for part in (slice(n), slice(-n))]
        others += [read("_".join(own[part]) for own in fields) for part in _later_parts(n)]
    return _distinct(starts), _distinct(others)


def _later_parts(count: int) -> tuple[slice, ...]:
    return slice(count, None), slice(-count, None), slice(count, count + 1)


def _distinct(some: Sequence[Proposal]) -> list[Proposal]:
    return list({tuple(proposal.keys): proposal for proposal in some}.values())
