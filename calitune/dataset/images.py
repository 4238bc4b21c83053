"""The one way from a file to a square uint8 picture, for training and prediction alike."""

import hashlib
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageFile, ImageOps

from calitune.core.errors import CalituneError, reason
from calitune.dataset.threads import threaded_map
from calitune.dataset.walk import walk
from calitune.records.dataset import Preprocessing

MAX_PIXELS = 250_000_000  # the largest phone cameras take 200 million
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".tif", ".tiff", ".webp", ".jp2", ".avif"),
)
# Nobody expects these to be read as images. Any other file that is left out is reported.
_PAPERWORK = (".txt", ".md", ".rst", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".dvc")
_REVERSED = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": "RGB;16B"}
_PLUGINS = {
    rb"\xff\xd8\xff": "Jpeg",
    rb"\x89PNG": "Png",
    rb"BM": "Bmp",
    rb"GIF8": "Gif",
    rb"P[1-6f]": "Ppm",
    rb"II[*+]\0|MM\0[*+]": "Tiff",
    rb"RIFF....WEBP": "WebP",
    rb"\xff\x4f\xff\x51|....jP  ": "Jpeg2K",
    rb"....ftyp": "Avif",
}

Source = Path | bytes | np.ndarray | Image.Image


@dataclass(frozen=True)
class Picture:
    pixels: np.ndarray  # (size, size, 3) uint8
    unlike: str | None = (
        None  # how the file differs from the training files, if it cannot be mended
    )
    converted: str | None = None  # what was done to make it like them


@dataclass(frozen=True)
class Decoded:
    """A picture at its final size, but not yet at 8 bits: `white` needs all training images."""

    pixels: np.ndarray  # (size, size, 3) uint8, or (size, size, 1 or 3) float32 past 8 bits
    digest: bytes  # of the pixels before resizing: equal for copies, whatever their metadata
    peak: float | None  # the brightest value, in a picture of more than 8 bits


def find_images(folder: Path) -> Iterator[Path]:
    return (path for path in walk(folder) if is_image(path.name))


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def other_files(folder: Path) -> Iterator[Path]:
    """The files that `find_images` leaves out, and that a person might take for images."""
    return (
        path for path in walk(folder) if not is_image(path.name) and not is_paperwork(path.name)
    )


def is_paperwork(name: str) -> bool:
    name = name.rpartition("/")[2].lower()
    return name.endswith(_PAPERWORK) or name.startswith(("readme", "license", "licence"))


def load_image(source: Source, preprocessing: Preprocessing) -> Picture:
    """An error gives the reason alone: the caller names the file."""
    decoded = decode(source, preprocessing.size, preprocessing.fit)
    return Picture(to_uint8(decoded.pixels, preprocessing.white))


def load_images(
    sources: Iterable[Source], preprocessing: Preprocessing
) -> Iterator[Picture | CalituneError]:
    """Each picture in order, or in its place the reason why it cannot be read."""

    def attempt(source: Source) -> Picture | CalituneError:
        try:
            return load_image(source, preprocessing)
        except CalituneError as error:
            return error

    return threaded_map(attempt, sources)


def decode(image: Source, size: int, fit: str) -> Decoded:
    """Decode a file, or take an (H, W) or (H, W, C) array, and make it square."""
    if isinstance(image, np.ndarray):
        if image.dtype == np.uint8:
            return _decode_8_bits(Image.fromarray(image), size, fit)
        return _decode_deep(image, size, fit)
    if isinstance(image, Image.Image):
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith(("I", "F")):
            return _decode_deep(np.asarray(upright), size, fit)
        return _decode_8_bits(upright, size, fit)
    with _opened(image) as picture:
        picture.draft(None, (size, size))  # a JPEG decodes faster at down to 1/8 of its size
        low_bytes = _low_bytes(image, picture)
        _load_upright(picture)
        if low_bytes is not None:
            return _decode_deep(np.asarray(picture, np.uint16) * 256 + low_bytes, size, fit)
        if picture.mode.startswith(("I", "F")):
            return _decode_deep(np.asarray(picture), size, fit)
        return _decode_8_bits(picture, size, fit)


def to_uint8(pixels: np.ndarray, white: int) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    scaled = np.rint(pixels * (255 / white)).clip(0, 255).astype(np.uint8)
    return scaled.repeat(3 // scaled.shape[2], axis=2)


def short_side(image: Path | np.ndarray) -> int:
    """From the header alone."""
    if isinstance(image, np.ndarray):
        return min(image.shape[:2])
    with _opened(image) as picture:
        return min(picture.size)


@contextmanager
def _opened(source: Path | bytes) -> Iterator[ImageFile.ImageFile]:
    try:
        if isinstance(source, Path) and not source.is_file():
            raise CalituneError("no such file")
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
            picture = _open(file)
            if picture.width * picture.height > MAX_PIXELS:
                raise CalituneError(f"past the limit of {MAX_PIXELS:,} pixels")
            yield picture
    except CalituneError:
        raise
    except Image.DecompressionBombError:  # WebP and GIF check for themselves
        raise CalituneError("past Pillow's own limit on pixels") from None
    except Exception as error:  # on a damaged file, Pillow's decoders raise all kinds
        problem = f"damaged: {reason(error)}"
        raise CalituneError(getattr(error, "strerror", None) or problem) from None


def _open(file: BinaryIO) -> ImageFile.ImageFile:
    """Through the format's own class, since `Image.open` applies the host program's pixel limit."""
    start = file.read(16)
    file.seek(0)
    for signature, name in _PLUGINS.items():
        if re.match(signature, start, re.DOTALL):
            plugin = import_module(f"PIL.{name}ImagePlugin")
            return getattr(plugin, f"{name}ImageFile")(file)
    raise CalituneError("not a known image format" if start else "empty file")


def _load_upright(picture: Image.Image) -> None:
    picture.load()
    with suppress(Exception):  # viewers show a picture whose EXIF block is broken, and so do we
        ImageOps.exif_transpose(picture, in_place=True)


def _low_bytes(path: Path | bytes, picture: ImageFile.ImageFile) -> np.ndarray | None:
    """The half of 16-bit colour that Pillow drops, which would leave 12-bit files nearly black.

    Pillow keeps each value's high byte, so we decode again with the byte order reversed.
    """
    tiles = []
    for tile in picture.tile:
        layout, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if layout not in _REVERSED:
            return None
        tiles.append(tile._replace(args=(_REVERSED[layout], *rest)))
    if not tiles:
        return None
    with _opened(path) as again:
        again.tile = tiles
        _load_upright(again)
        return np.asarray(again)


def _decode_8_bits(picture: Image.Image, size: int, fit: str) -> Decoded:
    if picture.has_transparency_data:
        page = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(page, picture.convert("RGBA"))
    if picture.mode != "RGB":
        picture = picture.convert("RGB")
    digest = _digest(picture.size, picture.tobytes())
    return Decoded(np.array(_square(picture, size, fit)), digest, peak=None)


def _decode_deep(values: np.ndarray, size: int, fit: str) -> Decoded:
    values = np.atleast_3d(values)[..., :3].astype(np.float32)
    if not np.isfinite(values).all() or values.min() < 0:
        raise CalituneError("has negative or non-finite values; rescale it to start at 0")
    channels = [_square(Image.fromarray(plane), size, fit) for plane in values.transpose(2, 0, 1)]
    pixels = np.dstack([np.asarray(channel) for channel in channels])
    return Decoded(pixels, _digest(values.shape, values.tobytes()), float(values.max()))


def _square(picture: Image.Image, size: int, fit: str) -> Image.Image:
    bicubic = Image.Resampling.BICUBIC
    if fit == "crop":
        return ImageOps.fit(picture, (size, size), bicubic)
    if fit == "squash":
        return picture.resize((size, size), bicubic)
    # ImageOps.pad fails on a strip so thin that it rounds to no pixels.
    width, height = (max(1, round(side * size / max(picture.size))) for side in picture.size)
    square = Image.new(picture.mode, (size, size))
    corner = ((size - width) // 2, (size - height) // 2)
    square.paste(picture.resize((width, height), bicubic), corner)
    return square


def _digest(shape: tuple[int, ...], pixels: bytes) -> bytes:
    digest = hashlib.sha256(repr(shape).encode())
    digest.update(pixels)
    return digest.digest()
