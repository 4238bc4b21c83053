"""What decoding gave for a file, kept between runs so that only new files are decoded.

A kept result is named by all that decides it: the file's content, the preprocessing, this
package's code and the decoders' versions.
"""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

from calitune.core.cache import MOST_BYTES, Cache, code_digest
from calitune.core.dataset import Preprocessing
from calitune.core.files import sha256
from calitune.dataset.pixels.formats import Source
from calitune.dataset.pixels.images import Traits, survey

SMALLEST_FILE = 20_000  # bytes; decoding a smaller file costs little more than looking it up
DECODERS = ("pillow", "numpy", "tifffile", "imagecodecs", "pydicom", "python-gdcm", "pillow-heif")


class DecodedCache(Cache):
    def __init__(self, folder: Path, most_bytes: int = MOST_BYTES) -> None:
        super().__init__(folder, most_bytes)
        self.reused: set[Path] = set()
        self._hashed: dict[tuple[Path, tuple[int, int]], str] = {}
        self._decoder = code_digest(("dataset",), DECODERS)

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
        if kept := self.load(name):
            self.reused.add(source)
            return _unpacked(kept)
        result = survey(source, how)
        with suppress(OSError):
            if _stamp(source) == stamp:  # a file that changed meanwhile is not kept
                self.save(name, _packed(*result))
        return result


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _packed(traits: Traits, array: np.ndarray) -> bytes:
    header = [asdict(traits) | {"digest": traits.digest.hex()}, array.shape, array.dtype.str]
    return json.dumps(header).encode() + b"\n" + array.tobytes()


def _unpacked(body: bytes) -> tuple[Traits, np.ndarray]:
    header, _, values = body.partition(b"\n")
    fields, shape, dtype = json.loads(header)
    traits = Traits(**fields | {"digest": bytes.fromhex(fields["digest"])})
    return traits, np.frombuffer(values, dtype).reshape(shape)
