"""What decoding gave for a file, kept between runs so that only new files are decoded.

The key is the file's content, the preprocessing, this package's code and the decoders' versions.
"""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

from calitune.core.cache import MOST_BYTES, Cache
from calitune.core.dataset import Preprocessing
from calitune.core.files import sha256
from calitune.core.fingerprints import code_digest
from calitune.dataset.pixels.formats import Source
from calitune.dataset.pixels.identity import picture_digest
from calitune.dataset.pixels.images import FileProperties, decode_file

SMALLEST_FILE = 20_000  # bytes; decoding a smaller file costs little more than looking it up
DECODERS = ("pillow", "numpy", "tifffile", "imagecodecs", "pydicom", "python-gdcm", "pillow-heif")
_BYTES = ("digest", "sketch")  # the properties that JSON cannot hold as they are


class DecodedCache(Cache):
    def __init__(self, folder: Path, most_bytes: int = MOST_BYTES) -> None:
        super().__init__(folder, most_bytes)
        self.reused: set[Path] = set()
        self._decoder = code_digest(("dataset",), DECODERS)

    def picture_digest(self, source: Source) -> str:
        """As `identity.picture_digest`, without reading a file again that has not been touched."""
        if not isinstance(source, Path) or not source.is_file():
            return picture_digest(source)
        name = f"digest {source.absolute()!a} {_stamp(source)} {self._decoder}"
        if not (digest := self.load(name)):
            self.save(name, digest := picture_digest(source).encode())
        return digest.decode()

    def decode_file(
        self, source: Source, preprocessing: Preprocessing
    ) -> tuple[FileProperties, np.ndarray]:
        """As `images.decode_file`."""
        if not isinstance(source, Path):
            return decode_file(source, preprocessing)
        try:
            stamp = _stamp(source)
            content = sha256(source) if source.stat().st_size >= SMALLEST_FILE else None
        except OSError:  # decoding says what is wrong
            content = None
        if content is None:
            return decode_file(source, preprocessing)

        name = f"{content} {preprocessing.model_dump_json()} {self._decoder}"
        if kept := self.load(name):
            self.reused.add(source)
            return _unpacked(kept)
        result = decode_file(source, preprocessing)
        with suppress(OSError):
            if _stamp(source) == stamp:  # a file that changed meanwhile is not kept
                self.save(name, _packed(*result))
        return result


def _stamp(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _packed(properties: FileProperties, array: np.ndarray) -> bytes:
    fields = asdict(properties) | {name: getattr(properties, name).hex() for name in _BYTES}
    return json.dumps([fields, array.shape, array.dtype.str]).encode() + b"\n" + array.tobytes()


def _unpacked(body: bytes) -> tuple[FileProperties, np.ndarray]:
    header, _, values = body.partition(b"\n")
    fields, shape, dtype = json.loads(header)
    properties = FileProperties(**fields | {name: bytes.fromhex(fields[name]) for name in _BYTES})
    return properties, np.frombuffer(values, dtype).reshape(shape)
