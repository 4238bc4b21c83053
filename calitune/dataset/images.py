"""The one way from a file to a square uint8 picture, for training and prediction alike."""

import hashlib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from calitune.core.errors import CalituneError
from calitune.dataset.store import Preprocessing
from calitune.dataset.threads import threaded_map
from calitune.dataset.walk import walk

MAX_PIXELS = 250_000_000  # the largest phone cameras take 200 million
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".tif", ".tiff", ".webp", ".jp2", ".avif"),
)
_REVERSED = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": "RGB;16B"}

# Pillow warns at its setting and refuses at twice that, from the header alone.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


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


def load_image(path: Path, preprocessing: Preprocessing) -> np.ndarray:
    """(size, size, 3) uint8. An error gives the reason alone: the caller names the file."""
    decoded = decode(path, preprocessing.size, preprocessing.fit)
    return to_uint8(decoded.pixels, preprocessing.white)


def load_images(
    paths: Iterable[Path], preprocessing: Preprocessing
) -> Iterator[np.ndarray | CalituneError]:
    """Each picture in order, or in its place the reason why it cannot be read."""

    def attempt(path: Path) -> np.ndarray | CalituneError:
        try:
            return load_image(path, preprocessing)
        except CalituneError as error:
            return error

    return threaded_map(attempt, paths)


def decode(image: Path | np.ndarray, size: int, fit: str) -> Decoded:
    """Decode a file, or take an (H, W) or (H, W, C) array, and make it square."""
    if isinstance(image, np.ndarray):
        if image.dtype == np.uint8:
            return _decode_8_bits(Image.fromarray(image), size, fit)
        return _decode_deep(image, size, fit)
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
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        if not path.is_file():
            raise CalituneError("no such file")
        with Image.open(path, formats=FORMATS) as picture:
            yield picture
    except CalituneError:
        raise
    except Image.DecompressionBombError:
        raise CalituneError(f"past the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        empty = path.stat().st_size == 0
        raise CalituneError("empty file" if empty else "not a known image format") from None
    except Exception as error:  # on a damaged file, Pillow's decoders raise all kinds
        raise CalituneError(getattr(error, "strerror", None) or f"damaged: {error}") from None


def _load_upright(picture: Image.Image) -> None:
    picture.load()
    with suppress(Exception):  # viewers show a picture whose EXIF block is broken, and so do we
        ImageOps.exif_transpose(picture, in_place=True)


def _low_bytes(path: Path, picture: ImageFile.ImageFile) -> np.ndarray | None:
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
