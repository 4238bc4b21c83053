"""Folders that can be read in two ways. Each finding gives the data.layout of both."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from calitune.core.text import some
from calitune.dataset.entries import split_named
from calitune.records.findings import Finding


@dataclass(frozen=True, slots=True)
class Place:
    label: str
    split: str | None
    layout: Sequence[str]  # what each folder from the source down is: any, split or class
    below: Sequence[str]  # the folders under those, such as one a patient


def other_readings(places: Sequence[Place]) -> list[Finding]:
    inside: dict[str, set[str]] = defaultdict(set)  # a class -> the folders directly in it
    for place in places:
        inside[place.label].update(place.below[:1])
    holders = Counter(name for names in inside.values() for name in names)
    if not holders:
        return _splits_in_names(places)
    layout = "/".join(next(place.layout for place in places if place.below))
    classes = some(inside, 4)

    splits = sorted(name for name in holders if split_named(name))
    shared = sorted(name for name, count in holders.items() if count > 1)
    misplaced = [
        f"{a}/{b}" for a, names in inside.items() for b in sorted(names) if b in inside and b != a
    ]
    if splits and "split" not in layout:
        doubt = (
            f"The classes ({classes}) hold the folders {some(splits, 4)}, which were mixed and "
            f"split anew. If those are your splits, set data.layout to {layout}/split"
        )
    elif misplaced:
        doubt = (
            f"The folders {some(misplaced, 4)} are named after one class and lie in another, "
            "whose label their images got. If that is wrong, leave them out with data.exclude"
        )
    elif len(shared) > max(1, len(holders) / 2):
        doubt = (
            f"The folders {classes} were taken for the classes, but they hold the same folders: "
            f"{some(shared, 4)}. If those are the classes, set data.layout to "
            f"{layout.replace('class', 'any')}/class, or leave some folders out with data.exclude"
        )
    else:
        return []
    message = f"{doubt}. If all is as you meant it, set data.layout to {layout}."
    return [Finding("ambiguous_layout", None, message)]


def _splits_in_names(places: Sequence[Place]) -> list[Finding]:
    splits = {name: split_named(name) for name in sorted({place.label for place in places})}
    if len(set(splits.values()) - {None}) < 2:
        return []
    message = (
        f"The folders {some(filter(splits.get, splits), 4)} were taken for classes, but are named "
        "after splits. If they are splits, arrange them as train/CLASS and test/CLASS. If all is "
        f"as you meant it, set data.layout to {'/'.join(places[0].layout)}."
    )
    return [Finding("ambiguous_layout", None, message)]
