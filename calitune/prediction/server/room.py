"""The cap on the bytes of all requests' bodies that the server holds at once.

An upload is charged only for what has arrived, so one that states a size and sends nothing costs
nothing. It may go on only while all its rest would fit, and otherwise waits, which slows its client
through TCP. So some upload can always finish, and a small one passes the large ones that wait.
"""

import asyncio
import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import HTTPException

from calitune.prediction.server.limits import Limits

LARGE, TRIM_EVERY = 1e6, 16e6  # bytes of one body, and of all such bodies
HAS_GLIBC = platform.libc_ver()[0] == "glibc"


def busy(cause: str) -> HTTPException:
    return HTTPException(503, f"The server is busy: {cause}. Try again.", {"Retry-After": "1"})


class Room:
    """Only the event loop's thread may use it."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._cap = 1e6 * max(limits.total_megabytes, limits.megabytes)
        self._freed = asyncio.Event()
        self._untrimmed = 0
        self.held = self.waiting = 0  # bytes, and uploads

    @contextmanager
    def share(self) -> Iterator["Share"]:
        share = Share(self)
        try:
            yield share
        finally:
            self.held -= share.held
            self._freed.set()
            self._freed.clear()  # those who were waiting still wake

    async def wait_for(self, size: float, deadline: float) -> None:
        """Return once `size` bytes are free, or raise 503."""
        if self.held + size <= self._cap:
            return
        cause = f"uploads fill its {self._cap / 1e6:g} MB (--max-total-megabytes)"
        if self.waiting >= self._limits.queue:
            raise busy(cause)
        self.waiting += 1
        try:
            async with asyncio.timeout_at(deadline):
                while self.held + size > self._cap:
                    await self._freed.wait()
        except TimeoutError:
            raise busy(cause) from None
        finally:
            self.waiting -= 1

    def trim_after(self, size: int) -> None:
        """Now and then, return the blocks that growing bodies have left, which glibc would keep."""
        self._untrimmed += size
        if self._untrimmed > TRIM_EVERY and HAS_GLIBC:
            ctypes.CDLL(None).malloc_trim(0)
            self._untrimmed = 0


class Share:
    """One request's part of the room."""

    def __init__(self, room: Room) -> None:
        self._room = room
        self.held = 0

    async def take(self, size: int, whole: float, deadline: float) -> None:
        """Hold `size` more bytes of a body that has at most `whole`."""
        await self._room.wait_for(whole - self.held, deadline)
        self.held += size
        self._room.held += size
        if self.held > LARGE:
            self._room.trim_after(size)

    @property
    def is_in_the_way(self) -> bool:
        return self.held > 0 and self._room.waiting > 0
