"""`data.group_by`: give each image its group, and the key by which that group is drawn."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.sparse import coo_array, csgraph
from threadpoolctl import threadpool_limits

from calitune.dataset.entries import Column, Entry, by_key
from calitune.dataset.params import DataParams
from calitune.dataset.pixels.identity import unpack_sketches
from calitune.dataset.pixels.images import FileProperties
from calitune.dataset.related.evidence import Evidence, components, numbered_by
from calitune.dataset.related.look import look_alikes
from calitune.dataset.related.proposals import proposals
from calitune.dataset.units import INSIDE, rank, shortest

# A chain of look-alikes is no subject if it has several labels and more images than both of these.
LONGEST_CHAIN, LONGEST_CHAIN_PROPORTION = 12, 0.05
PURE = 0.9  # of its images have one label
COMMON_LABELS = 0.05  # of the images must have a set of labels for it to count as a class
BY_LOOK, AS_COPIES = "look", "equal pixels"

Files = Mapping[str, FileProperties]  # by id


@dataclass(frozen=True)
class Groups:
    entries: list[Entry]  # as they came, with `group` and `key`
    sources: list[str]  # what joined them, in words
    near_test: set[str]  # the ids of other images that are related to the user's held-out ones


# With more threads, the many small steps of an eigendecomposition crawl on a busy machine.
@threadpool_limits.wrap(limits=1, user_api="blas")
def find_groups(
    entries: Sequence[Entry], columns: Sequence[Column], files: Files, params: DataParams
) -> Groups:
    """Join related images. A held-out set that the user made affects no other image's group."""
    whole, sources = _grouped(entries, columns, files, params)
    others = [entry for entry in entries if entry.split != "test"]
    if len(others) in (0, len(entries)):
        return Groups([whole[entry.id] for entry in entries], sources, set())
    own = _grouped(others, columns, files, params)[0]
    near_test = set()
    for unit in by_key((entry.key, entry) for entry in whole.values()).values():
        held_out = [entry for entry in unit if entry.split == "test"]
        relatives = [own[entry.id] for entry in unit if entry.split != "test" and held_out]
        near_test |= {entry.id for entry in relatives}
        # Sharing a labelled relative's group is what shows later that a held-out image has one.
        names = [entry.group or entry.id for entry in relatives if entry.split]
        own |= {
            entry.id: replace(entry, group=min(names, default=entry.group)) for entry in held_out
        }
    return Groups([own[entry.id] for entry in entries], sources, near_test)


def describe_groups(groups: Groups, params: DataParams) -> list[str]:
    """The line that says what was found and how to overrule it, if anything was."""
    sizes = Counter(entry.group or entry.id for entry in groups.entries)
    joined = [size for size in sizes.values() if size > 1]
    if not groups.sources or not joined:
        return []
    found = (
        f"groups: {sum(joined):,} of {len(groups.entries):,} images are related, by "
        f"{' and by '.join(groups.sources)}. They form {len(joined):,} "
        f"group{'s' * (len(joined) > 1)} of up to {max(joined):,}, which calitune never splits."
    )
    overrule = " To overrule that, set data.group_by to none or to a regular expression."
    return [found + overrule * (params.group_by == "auto" and groups.sources != [AS_COPIES])]


def _grouped(
    entries: Sequence[Entry], columns: Sequence[Column], files: Files, params: DataParams
) -> tuple[dict[str, Entry], list[str]]:
    """The grouped entries by id, and what joined them."""
    # A random order that depends on no name, and whose start changes little as images are added.
    entries = sorted(entries, key=lambda entry: (entry.content, entry.id))
    names = np.array([entry.group or "" for entry in entries], object)
    groups, sources = numbered_by(names), []

    def join(others: np.ndarray, source: str) -> np.ndarray:
        """Merge the groups, and return (N,) whether each image's has grown."""
        nonlocal groups
        before, groups = groups, components(groups, others)
        if groups.max() < before.max() and source not in sources:
            sources.append(source)
        return np.asarray(np.bincount(groups)[groups] > np.bincount(before)[before])

    if params.group_by == "auto":
        evidence = _evidence(entries, files, params)
        patients = {entry.id: files[entry.id].patient for entry in entries}
        passed: list[Sequence[str]] = []
        for proposal in () if names.any() else proposals(entries, columns, patients):
            if (found := evidence.subjects(proposal, groups, proposal.keys in passed)) is not None:
                passed.append(proposal.keys)
                grown = join(numbered_by(found), proposal.source)
                names = np.array(list(map(_renamed, names, found, grown)), object)
        # A name that only one image has says nothing, so that image keeps its own draw.
        is_alone = np.bincount(groups)[groups] == 1
        names[is_alone] = [entry.group or "" for entry in np.array(entries, object)[is_alone]]
    join(numbered_by(np.array([files[entry.id].digest for entry in entries], object)), AS_COPIES)
    if params.group_by == "auto":
        links = look_alikes(evidence.sketches, _in_sequence(entries))
        join(_without_chains(links, groups, evidence.labels), BY_LOOK)

    grouped: dict[str, Entry] = {}
    for rows in by_key(zip(groups.tolist(), range(len(entries)), strict=True)).values():
        unit = [entries[row] for row in rows]
        group, key = _name_and_key(unit, set(names[rows]) - {""})
        grouped |= {entry.id: replace(entry, group=group, key=key) for entry in unit}
    return grouped, sources


def _renamed(name: str, found: str, has_grown: bool) -> str:
    """The shorter name, but not another one for the same images, which would draw them anew."""
    is_better = has_grown or not name or name.startswith(found.partition(INSIDE)[0])
    return shortest(filter(None, (name, found))) if is_better else name


def _evidence(entries: Sequence[Entry], files: Files, params: DataParams) -> Evidence:
    labels = pd.factorize(np.array([entry.label or None for entry in entries], object))[0]
    is_class = np.bincount(labels + 1)[labels + 1] >= COMMON_LABELS * len(labels)
    classes = np.where(is_class, labels, -1) if params.task == "multi" else labels
    return Evidence(labels, classes, *unpack_sketches([files[e.id].sketch for e in entries]))


def _in_sequence(entries: Sequence[Entry]) -> np.ndarray:
    """The rows in the order of their ids, with 9 before 10."""
    padded = [re.sub(r"\d+", lambda number: number[0].zfill(20), entry.id) for entry in entries]
    return np.array(sorted(range(len(entries)), key=padded.__getitem__))


def _without_chains(links: coo_array, groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(N,) `groups`, joined by the links. A long chain loses its weakest links until it is none."""
    longest = max(LONGEST_CHAIN, LONGEST_CHAIN_PROPORTION * len(groups))
    first, second, distances = groups[links.row], groups[links.col], links.data
    kept = first != second
    while True:
        graph = coo_array((distances[kept], (first[kept], second[kept])), links.shape)
        merged = csgraph.connected_components(graph, directed=False)[1]
        rows = pd.DataFrame({"chain": merged[groups], "label": labels})
        sizes = rows["chain"].value_counts()
        commonest = rows[labels >= 0].value_counts().groupby("chain").max()
        is_mixed = commonest.reindex(sizes.index, fill_value=0) < PURE * sizes
        in_chain = kept & np.isin(merged[first], sizes.index[is_mixed & (sizes > longest)])
        if not in_chain.any():
            return np.asarray(pd.factorize(merged[groups])[0])
        kept &= ~in_chain | (distances < np.quantile(distances[in_chain], 0.8))


def _name_and_key(unit: Sequence[Entry], names: set[str]) -> tuple[str | None, str]:
    """A unit is drawn by its subject's name, or else by the key of one of its images.

    A second hash picks that image, so that the draw is fair and a new relative seldom changes it.
    """
    if names:
        name = shortest(names)
        return "/".join(filter(None, reversed(name.split(INSIDE)))), f"group {name}"
    key = min((entry.key for entry in unit), key=lambda key: rank(f"first {key}", 0))
    return shortest(entry.id for entry in unit) if len(unit) > 1 else None, key
