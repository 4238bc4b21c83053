"""What identifies a picture, whatever its file's name and tags, and whatever a project's settings.

The digest tells one picture from all others. The sketch is a tiny version, for finding relatives.
"""

import numpy as np
from PIL import Image

from calitune.core.digests import content_of
from calitune.dataset.pixels.formats import Source, opened
from calitune.dataset.pixels.raster import Raster

SIDE = 32  # of a sketch's grey picture, in pixels
COLOUR_SIDE = 4  # of its colour picture
PREFIX = "p"  # which no digest of a file's bytes has


def picture_digest(source: Source) -> str:
    """As `digest_of_raster`, but a JPEG is not decoded."""
    with opened(source) as header:
        return _digest(header.coded() if header.coded else header.read().values)


def digest_of_raster(raster: Raster, coded: bytes | None) -> str:
    """A digest of every band's values or, since JPEG decoders round differently, of `coded`."""
    return _digest(coded or raster.values)


def sketch_of(raster: Raster, shown: Image.Image | None) -> bytes:
    """The grey pixels, and then the colour ones. `shown` is the file in RGB, if it has 8 bits."""
    small = _shrunk(shown) if shown else _mean_of_bands(raster)
    return small.convert("L").tobytes() + small.reduce(SIDE // COLOUR_SIDE).tobytes()


def unpack_sketches(sketches: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """(N, SIDE, SIDE) grey levels, and (N, pixels, 3) colours."""
    rows = np.frombuffer(b"".join(sketches), np.uint8).reshape(len(sketches), -1)
    grey, colours = np.split(rows, [SIDE**2], axis=1)
    return grey.reshape(-1, SIDE, SIDE), colours.reshape(len(rows), -1, 3)


def _digest(content: bytes | np.ndarray) -> str:
    return PREFIX + content_of(content)


def _shrunk(picture: Image.Image) -> Image.Image:
    return picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=2)


def _mean_of_bands(raster: Raster) -> Image.Image:
    """In RGB, and stretched from its darkest value to its brightest."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = raster.values.mean(axis=2, dtype=np.float32)
    known = np.abs(values) < 1e30
    if raster.nodata is not None:
        known &= ~raster.nodata.all(axis=2)
    values[~known] = values[known].min() if known.any() else 0
    small = np.asarray(_shrunk(Image.fromarray(values if raster.mirror is None else -values)))
    levels = (small - small.min()) / (np.ptp(small) or 1) * 255
    return Image.fromarray(levels.round().astype(np.uint8)).convert("RGB")
