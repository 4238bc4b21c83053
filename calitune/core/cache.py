"""An on-disk LRU cache of bytes. An entry's name must cover every input that affects its value.

A missing or damaged entry is a cache miss, so the folder can be deleted at any time. A full or
read-only disk only costs time, and several processes may use the folder at once.
"""

import hashlib
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from calitune.core.files import PARTIAL

MOST_BYTES = 2 * 2**30
KEPT_FREE = 2 * 2**30  # bytes of the disk that a cache leaves to the results
CHECKSUM = 32  # bytes at the start of each file


class Cache:
    def __init__(self, folder: Path, most_bytes: int = MOST_BYTES) -> None:
        self.folder, self.most_bytes = folder, most_bytes
        self._used_bytes = 0

    def load(self, name: str) -> bytes | None:
        path = self._path(name)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        checksum, body = content[:CHECKSUM], content[CHECKSUM:]
        if checksum != _checksum(path, body):
            return None
        with suppress(OSError):
            os.utime(path)  # `trim` evicts by modification time
        self._used_bytes += len(body)
        return body

    def save(self, name: str, body: bytes) -> None:
        if self._used_bytes >= self.most_bytes:  # it would only push out this run's other results
            return
        self._used_bytes += len(body)
        path = self._path(name)
        # Not `atomic`: threads and experiments may save the same name at once, and the checksum
        # makes waiting for the disk needless.
        scratch = path.with_name(PARTIAL + uuid.uuid4().hex)
        with suppress(OSError):
            self.folder.mkdir(exist_ok=True)
            if self._shortfall() + len(body) > 0:
                return
            try:
                scratch.write_bytes(_checksum(path, body) + body)
                scratch.replace(path)
            except BaseException:
                scratch.unlink(missing_ok=True)
                raise

    def trim(self) -> None:
        """Remove the least recently used files, until the cache and the disk are within limits."""
        with suppress(OSError):  # another run may be trimming too
            files = [(file.stat(), file) for file in self.folder.iterdir()]
            size = sum(status.st_size for status, _ in files)
            excess = max(size - self.most_bytes, self._shortfall())
            for status, file in sorted(files, key=lambda pair: pair[0].st_mtime_ns):
                if excess > 0:
                    file.unlink()
                    excess -= status.st_size

    def give_way(self) -> None:
        """As `trim`, but only where the disk is nearly full, which is quick to check."""
        with suppress(OSError):
            if self._shortfall() > 0:
                self.trim()

    def _shortfall(self) -> int:
        return KEPT_FREE - shutil.disk_usage(self.folder).free

    def _path(self, name: str) -> Path:
        return self.folder / hashlib.sha256(name.encode()).hexdigest()


def _checksum(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()
