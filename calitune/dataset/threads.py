"""Work on several images at once. Pillow releases the GIL while it decodes and resizes."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def thread_count() -> int:
    setting = os.environ.get("OMP_NUM_THREADS", "").strip()
    if setting.isdecimal() and int(setting) > 0:
        return int(setting)
    if hasattr(os, "sched_getaffinity"):  # a container may get fewer cores than the host has
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def threaded_map(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` in order. Unlike `Executor.map`, it runs only a little ahead of its reader."""
    threads = thread_count()
    if threads == 1:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) >= 4 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
