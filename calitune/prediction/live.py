"""Splitting a generator's images into batchable runs, so that a camera's frame waits for no other.

Only asking tells whether a generator has its next image, and asking blocks. A thread could do the
waiting, but a camera or a database may belong to the caller's thread. So the generator's pace so
far decides: its images are batched only after many in a row have come without a wait.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, takewhile
from time import perf_counter
from typing import TypeVar

WAIT = 0.002  # seconds; an image that takes longer to come was waited for
STREAK = 32  # images in a row without a wait, which is more than a camera's buffer holds

Item = TypeVar("Item")

_PAUSE = object()


def runs_of(source: Iterable[Item]) -> Iterator[Iterator[Item]]:
    """Yield runs, each to be consumed before the next. Ending one never blocks on a live source."""
    marked: Iterator = _with_pauses(source)
    for first in marked:
        yield chain([first], takewhile(lambda item: item is not _PAUSE, marked))


def _with_pauses(source: Iterable[object]) -> Iterator[object]:
    streak, asked = 0, perf_counter()
    for item in source:
        streak = streak + 1 if perf_counter() - asked < WAIT else 0
        yield item
        if streak < STREAK:
            yield _PAUSE
        asked = perf_counter()
