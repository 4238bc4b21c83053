"""The classes of a source: their names, their order, and what they need in order to train."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from calitune.core.errors import CalituneError, abridge
from calitune.core.records import Finding
from calitune.core.task import JOINER, Task, task_named
from calitune.dataset.entries import Entry, Listing, tidy

MAX_CLASSES = 10_000


def name_classes(listing: Listing, names: list[str]) -> None:
    """Put `names` in the place of labels that are numbered from 0."""
    by_number = {str(number): name for number, name in enumerate(names)}
    if len(set(names)) < len(names) or not all(names):
        raise CalituneError(f"each class needs a name of its own, and these are {abridge(names)}.")
    if unnamed := sorted(_labels(listing.entries).union(listing.columns or []) - by_number.keys()):
        raise CalituneError(
            f"the class names ({abridge(names)}) stand for the labels 0 to {len(names) - 1}, and "
            f"the source also has {abridge(map(repr, unnamed))}. List a name for each number from "
            "0 in data.class_names."
        )
    listing.entries = [entry.renamed(by_number.__getitem__) for entry in listing.entries]
    listing.columns = listing.columns and [by_number[number] for number in listing.columns]
    listing.class_names = names


def training_task(entries: Sequence[Entry], source: str, listing: Listing) -> Task:
    """Only images that are, or may become, training images give it its classes."""
    trainable = [entry for entry in entries if entry.split in (None, "train")]
    classes = sorted(_labels(trainable))
    if not classes:
        raise CalituneError(f"{source} has no labelled images to train on.")
    if len(classes) > MAX_CLASSES:
        raise CalituneError(
            f"{source} has {len(classes):,} classes, past the limit of {MAX_CLASSES:,}. "
            f"Are {abridge(map(repr, classes), 3)} really classes?"
        )
    _refuse_lookalikes(_labels(entries))
    if listing.task_name == "multi":
        _check_labels(trainable, classes, source)
    elif unseen := sorted(_labels(entries).difference(classes)):
        raise CalituneError(
            f"no training image has the class {abridge(map(repr, unseen))}, which validation or "
            "held-out images have. Add training images of it, or take those out."
        )
    if len(classes) == 1:
        refusal = f"{source} has one class only, {classes[0]!r}; it takes at least two."
        raise CalituneError("\n".join([refusal, *listing.advice]))
    if listing.class_names:
        classes.sort(key=listing.class_names.index)
    elif all(name.isdecimal() for name in classes):
        classes.sort(key=int)  # so that class 10 has index 10, not 2
    return task_named(listing.task_name, classes)


def within(classes: Sequence[str], entries: Sequence[Entry]) -> list[Entry]:
    """The entries without any other label, and with their own in the order of `classes`."""
    places = {name: place for place, name in enumerate(classes)}

    def kept(labels: Sequence[str]) -> tuple[str, ...]:
        return tuple(sorted(places.keys() & labels, key=places.__getitem__))

    return [replace(e, labels=kept(e.labels), unknown=kept(e.unknown)) for e in entries]


def as_model_knows(classes: Sequence[str], listing: Listing, source: str) -> list[Entry]:
    """Another source's entries, with their labels spelt as a trained model's `classes`."""
    spellings = {name.casefold(): name for name in classes}
    labels = _labels(listing.entries)
    if strange := sorted(label for label in labels if label.casefold() not in spellings):
        raise CalituneError(
            f"{source} has the class {abridge(map(repr, strange))}, which the model does not know. "
            f"Its classes are {abridge(map(repr, classes), 30)}. Rename or leave out the others."
        )
    entries = [e.renamed(lambda x: spellings.get(x.casefold(), x)) for e in listing.entries]
    if listing.task_name == "multi" and listing.columns:
        given = {tidy(title).casefold() for title in listing.columns}
        if lacking := tuple(name for name in classes if name.casefold() not in given):
            entries = [replace(entry, unknown=entry.unknown + lacking) for entry in entries]
            listing.choices.append(f"{abridge(lacking)}: no column, so unknown for every image.")
    return within(classes, entries)


def unlearnable_labels(entries: Sequence[Entry], task: Task, listing: Listing) -> Iterator[Finding]:
    """`entries` have their splits, and all their labels still."""
    if task.name == "single":
        return
    every = _labels(entries).union(map(tidy, listing.columns or []))
    if dropped := sorted(every.difference(task.classes)):
        message = (
            f"No training image has the label {abridge(map(repr, dropped))}, so the model is "
            "without it. Add training images that have it."
        )
        yield Finding("unlearnable_labels", None, message)
    if never_absent := _never_absent([e for e in entries if e.split == "train"], task.classes):
        message = (
            f"No training image is known to be without {abridge(map(repr, never_absent))}, so the "
            "model will see it everywhere. If a blank cell means absent, set data.unknown_labels "
            "to absent; otherwise leave the label out."
        )
        yield Finding("unlearnable_labels", None, message)


def _labels(entries: Sequence[Entry]) -> set[str]:
    return {label for entry in entries for label in entry.labels}


def _never_absent(entries: Sequence[Entry], classes: Sequence[str]) -> list[str]:
    counts = Counter(label for entry in entries for label in entry.labels + entry.unknown)
    return [name for name in classes if counts[name] == len(entries)]


def _check_labels(trainable: Sequence[Entry], classes: Sequence[str], source: str) -> None:
    if barred := [repr(name) for name in classes if JOINER in name]:
        raise CalituneError(
            f"the label {abridge(barred, 3)} holds {JOINER!r}, which calitune writes between an "
            "image's labels. Rename it, or check data.label_separator."
        )
    if len(classes) > 1 and _never_absent(trainable, classes) == classes:
        raise CalituneError(
            f"{source} never says that a label is absent. If that is what a blank cell or -1 "
            "means, set data.unknown_labels to absent."
        )


def _refuse_lookalikes(labels: set[str]) -> None:
    spellings = defaultdict(list)
    for label in sorted(labels):
        spellings[label.casefold()].append(repr(label))
    if clashes := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        raise CalituneError(
            f"these classes differ only in case: {abridge(clashes, separator='; ')}. Spell them "
            "alike if they are one class, and further apart if they are not."
        )
