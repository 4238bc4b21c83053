"""An on-disk LRU cache of bytes. An entry's name must cover every input that affects its value.

A missing or damaged entry is a cache miss, so the folder can be deleted at any time. A full or
read-only disk only costs time, and several processes may use the folder at once.
"""

import hashlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

from calitune.core.files import PARTIAL

MOST_BYTES = 2 * 2**30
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
            scratch.write_bytes(_checksum(path, body) + body)
            scratch.replace(path)

    def trim(self) -> None:
        """Evict the least recently used entries until the rest are within the limit."""
        with suppress(OSError):  # another run may be trimming too
            files = [(file.stat(), file) for file in self.folder.iterdir()]
            total = 0
            for status, file in sorted(files, key=lambda pair: -pair[0].st_mtime_ns):
                total += status.st_size
                if total > self.most_bytes:
                    file.unlink()

    def _path(self, name: str) -> Path:
        return self.folder / hashlib.sha256(name.encode()).hexdigest()


def _checksum(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()
