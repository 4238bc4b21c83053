"""Progress messages, progress bars and a stopwatch. Nothing is printed outside a `shown` block."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TextIO, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left"
COUNTER = "{desc}: {n} steps in {elapsed}"
QUICK = 3  # seconds; work that ends sooner gets no bar

_stream: ContextVar[TextIO | None] = ContextVar("stream", default=None)


@contextmanager
def shown(stream: TextIO | None) -> Iterator[None]:
    """Inside the block, lines go to `stream` and bars to standard error. None silences both."""
    before = _stream.set(stream)
    try:
        yield
    finally:
        _stream.reset(before)


def say(text: str) -> None:
    if text and (stream := _stream.get()):
        tqdm.write(text, file=stream)  # above a bar, if one is showing
        stream.flush()


@contextmanager
def steps(
    label: str | None, total: int | None = None, done: int = 0
) -> Iterator[Callable[[], object]]:
    """Yield a function to call after each step. Without a `total`, steps are only counted."""
    with tqdm(
        desc=label,
        total=total,
        initial=done,
        disable=label is None or _stream.get() is None,
        bar_format=COUNTER if total is None else BAR,
        delay=QUICK,
        mininterval=1,
        leave=False,
        smoothing=0,  # or the time left would jump after each pause
    ) as bar:
        yield bar.update


def track(items: Iterable[Item], label: str, total: int) -> Iterator[Item]:
    with steps(label, total) as advance:
        for item in items:
            yield item
            advance()


@dataclass
class Stopwatch:
    seconds: float = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start
