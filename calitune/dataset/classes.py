"""The classes of a source: their names, their order, and what they need in order to train."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import count

from calitune.core.errors import CalituneError, abridge
from calitune.core.task import Task, task_named
from calitune.dataset.entries import Entry, Listing, by_key, labels_among
from calitune.dataset.tasks import labelling_for

MAX_CLASSES = 10_000
NAMES_SHOWN = 30


def name_classes(listing: Listing, names: list[str]) -> None:
    """Give the classes these names, in this order. Numbered labels count from 0, or else from 1."""
    if len(set(names)) < len(names) or not all(names):
        raise CalituneError(f"each class needs a name of its own, and these are {abridge(names)}.")
    labels = labels_among(listing.entries).union(listing.columns or [])
    listing.class_names = names
    from_0, from_1 = (dict(zip(map(str, count(first)), names, strict=False)) for first in (0, 1))
    by_number = from_0 if labels <= from_0.keys() else from_1
    if by_number is from_1 and labels <= set(names):
        return
    if not labels <= by_number.keys():
        raise CalituneError(
            f"the class names ({abridge(names)}) stand for the labels 0 to {len(names) - 1}, and "
            f"the source also has {abridge(map(repr, sorted(labels - from_0.keys())))}. List a "
            "name for each number from 0 or from 1 in data.class_names."
        )
    if labels and "0" not in labels:
        pairs = (f"{number} is {name}" for number, name in by_number.items())
        listing.choices.append(f"class_names: {abridge(pairs, 3)}")
    listing.entries = [entry.renamed(by_number.__getitem__) for entry in listing.entries]
    listing.columns = listing.columns and [by_number[number] for number in listing.columns]


def training_task(entries: Sequence[Entry], source: str, listing: Listing) -> Task:
    """The task with the classes of the images that may train. Refuses labels that cannot."""
    classes = sorted(labels_among(entry for entry in entries if entry.is_trainable))
    if not classes:
        raise CalituneError(f"{source} has no labelled images to train on.")
    if len(classes) > MAX_CLASSES:
        raise CalituneError(
            f"{source} has {len(classes):,} classes, past the limit of {MAX_CLASSES:,}. "
            f"Are {abridge(map(repr, classes), 3)} really classes?"
        )
    _refuse_case_clashes(labels_among(entries))
    try:
        labelling_for(listing.task_name).check(entries, classes, source)
        if len(classes) == 1:
            raise CalituneError(
                f"{source} has one class only, {classes[0]!r}; it takes at least two."
            )
    except CalituneError as error:
        raise CalituneError("\n".join([str(error), *listing.advice])) from None
    if listing.class_names:
        classes.sort(key=[*listing.class_names, *classes].index)  # answers may add some
    elif all(name.isdecimal() for name in classes):
        classes.sort(key=int)  # so that class 10 has index 10, not 2
    return task_named(listing.task_name, classes)


def within(classes: Sequence[str], entries: Sequence[Entry]) -> list[Entry]:
    """The entries with only the labels that are in `classes`, in that order."""
    places = {name: place for place, name in enumerate(classes)}

    def kept(labels: Sequence[str]) -> tuple[str, ...]:
        return tuple(sorted(places.keys() & labels, key=places.__getitem__))

    return [replace(e, labels=kept(e.labels), unknown=kept(e.unknown)) for e in entries]


def unknown_to_model(classes: Sequence[str], listing: Listing) -> list[str]:
    """The listing's labels that are not among a trained model's `classes`, ignoring case."""
    known = {name.casefold() for name in classes}
    spellings = by_key((label.casefold(), label) for label in sorted(labels_among(listing.entries)))
    return [names[0] for folded, names in spellings.items() if folded not in known]


def misspelt(unknown: Sequence[str], classes: Sequence[str]) -> dict[str, str]:
    """Map each of the first few `unknown` names to the class that it seems to misspell, if any."""

    def letters(name: str) -> str:
        return "".join(filter(str.isalnum, name.casefold()))

    by_letters, meant = {letters(name): name for name in classes}, {}
    for name in unknown[:NAMES_SHOWN]:
        swapped = [each for each in by_letters if sorted(each) == sorted(letters(name))]
        close = get_close_matches(letters(name), by_letters, n=1, cutoff=0.75) or swapped
        if close and not name.isdecimal():
            meant[name] = by_letters[close[0]]
    return meant


def refuse_unknown(unknown: Sequence[str], classes: Sequence[str], source: str) -> None:
    if unknown:
        raise CalituneError(
            f"{source} has the class {abridge(map(repr, unknown))}, which the model does not know. "
            f"Its classes are {abridge(map(repr, classes), 30)}. Rename or leave out the others."
            + "".join(
                f" {name!r} looks like a misspelling of {known!r}: if so, rename it."
                for name, known in misspelt(unknown, classes).items()
            )
        )


def spelt_as(classes: Sequence[str], listing: Listing) -> list[Entry]:
    """The listing's entries, with their labels in the letter case of `classes`."""
    spellings = {name.casefold(): name for name in classes}
    entries = [e.renamed(lambda x: spellings.get(x.casefold(), x)) for e in listing.entries]
    return within(classes, entries)


def _refuse_case_clashes(labels: set[str]) -> None:
    spellings = by_key((label.casefold(), repr(label)) for label in sorted(labels))
    if clashes := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        raise CalituneError(
            f"these classes differ only in case: {abridge(clashes, separator='; ')}. Spell them "
            "alike if they are one class, and further apart if they are not."
        )
