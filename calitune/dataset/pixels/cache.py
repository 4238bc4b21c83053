"""What decoding gave for a file, kept between runs so that only new files are decoded.

A kept result is named by all that decides it: the file's content, the preprocessing, this
package's code and the decoders' versions. One that is missing or damaged is decoded again, so
the folder can be deleted at any time.
"""

import hashlib
import json
import os
import uuid
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import numpy as np

from calitune.core.dataset import Preprocessing
from calitune.core.files import sha256
from calitune.dataset.pixels.formats import Source
from calitune.dataset.pixels.images import Traits, survey

MOST_BYTES = 2 * 2**30
SMALLEST_FILE = 20_000  # bytes; decoding a smaller file costs little more than looking it up
DECODERS = ("pillow", "numpy", "tifffile", "imagecodecs", "pydicom", "python-gdcm", "pillow-heif")
CHECKSUM = 32  # bytes at the start of each kept file


class DecodedCache:
    def __init__(self, folder: Path, most_bytes: int = MOST_BYTES) -> None:
        self.folder, self.most_bytes = folder, most_bytes
        self.reused: set[Path] = set()
        self._used_bytes = 0
        self._hashed: dict[tuple[Path, tuple[int, int]], str] = {}
        code = [sha256(file) for file in sorted(Path(__file__).parents[1].rglob("*.py"))]
        self._decoder = repr([*code, *map(_version, DECODERS)])

    def sha256(self, file: Path) -> str:
        """Its digest, which `survey` then takes over unless the file has changed."""
        stamp = _stamp(file)
        self._hashed[file, stamp] = content = sha256(file)
        return content

    def survey(self, source: Source, how: Preprocessing) -> tuple[Traits, np.ndarray]:
        """As `images.survey`."""
        if not isinstance(source, Path):
            return survey(source, how)
        try:
            stamp = _stamp(source)
            content = None
            if source.stat().st_size >= SMALLEST_FILE:
                content = self._hashed.pop((source, stamp), None) or sha256(source)
        except OSError:  # decoding says what is wrong
            content = None
        if content is None:
            return survey(source, how)

        name = f"{content} {how.model_dump_json()} {self._decoder}"
        kept = self.folder / hashlib.sha256(name.encode()).hexdigest()
        if result := _load(kept):
            self.reused.add(source)
        else:
            result = survey(source, how)
            # A full or read-only disk only costs time. A file that changed meanwhile is not kept.
            with suppress(OSError):
                if self._used_bytes < self.most_bytes and _stamp(source) == stamp:
                    _save(kept, *result)
        self._used_bytes += result[1].nbytes
        return result

    def trim(self) -> None:
        """Remove what was used longest ago, until the rest is within the limit."""
        with suppress(OSError):  # another run may be trimming too
            files = [(file.stat(), file) for file in self.folder.iterdir()]
            total = 0
            for status, file in sorted(files, key=lambda pair: -pair[0].st_mtime_ns):
                total += status.st_size
                if total > self.most_bytes:
                    file.unlink()


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _save(path: Path, traits: Traits, array: np.ndarray) -> None:
    header = [asdict(traits) | {"digest": traits.digest.hex()}, array.shape, array.dtype.str]
    body = json.dumps(header).encode() + b"\n" + array.tobytes()
    path.parent.mkdir(exist_ok=True)
    # Not `atomic`: threads and experiments may save the same name at once, and the checksum
    # makes waiting for the disk needless.
    scratch = path.with_name(f".partial-{uuid.uuid4().hex}")
    scratch.write_bytes(hashlib.sha256(path.name.encode() + body).digest() + body)
    scratch.replace(path)


def _load(path: Path) -> tuple[Traits, np.ndarray] | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, body = content[:CHECKSUM], content[CHECKSUM:]
    if checksum != hashlib.sha256(path.name.encode() + body).digest():
        return None
    with suppress(OSError):
        os.utime(path)  # `trim` goes by this
    header, _, values = body.partition(b"\n")
    fields, shape, dtype = json.loads(header)
    traits = Traits(**fields | {"digest": bytes.fromhex(fields["digest"])})
    return traits, np.frombuffer(values, dtype).reshape(shape)
