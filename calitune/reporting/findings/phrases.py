"""Phrases that the wordings of several findings share."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from calitune.core.callers import Changes, caller, data_options_in_words
from calitune.core.errors import abridge
from calitune.decisions.facts import Sample
from calitune.evaluation.stored import Proportion

_shows_names = ContextVar("shows_names", default=True)


@contextmanager
def without_names() -> Iterator[None]:
    """Inside the block, `named` counts. A file's or a group's name may identify a patient."""
    before = _shows_names.set(False)
    try:
        yield
    finally:
        _shows_names.reset(before)


def named(names: Iterable[str], noun: str, most: int = 10, separator: str = ", ") -> str:
    """The first few names of files, folders or groups. Every wording lists them through this."""
    if _shows_names.get():
        return abridge(names, most, separator)
    count = len(list(names))
    return f"{count:,} {noun}{'' if count == 1 else 's'} that the report names"


def name_of(sample: Sample) -> str:
    return "The site's sample" if sample.source == "site" else sample.source.capitalize()


def size_of(sample: Sample) -> str:
    groups = "" if sample.groups is None else f" in {sample.groups:,} groups"
    return f"{sample.rows:,} rows{groups}"


def rows_of(sample: Sample) -> str:
    return f"{sample.rows:,} {'labelled' if sample.source == 'site' else sample.source} rows"


def get_more(sample: Sample) -> str:
    return "add validation data" if sample.source == "validation" else "label more images"


def target(proportion: float) -> str:
    return f"{100 * proportion:g}%"


def measured(proportion: Proportion) -> str:
    assert proportion.value is not None and proportion.interval is not None
    low, high = proportion.interval
    counts = f"{proportion.count:,} of {proportion.rows:,}"
    return f"{proportion.value:.1%} ({counts}; {low:.1%} to {high:.1%})"


def trying(advice: Changes) -> str:
    return f" Try: {caller().trying(advice)}"


def how_to_keep(options: Sequence[Changes], columns: str = "path, label, split and group") -> str:
    """Advice on how to keep the labels, splits or groups of files that calitune does not read."""
    advice = data_options_in_words(options)
    if advice and not _shows_names.get():
        advice = "set the options that the report gives"
    advice = advice or f"make one table of each image's {columns}, and name it in data.table"
    return f"To keep them, {advice}. If they do not apply, name the files in data.exclude."
