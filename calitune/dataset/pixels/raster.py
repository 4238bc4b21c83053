"""What every reader gives, and the steps from its bands to a resized picture of one or three."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from calitune.core.errors import CalituneError
from calitune.core.shape import Shape

# Kinds of file, as bundles record them. Other DICOM files are a kind for each depth.
PLAIN, CT = "images of more than 8 bits", "DICOM CT"


@dataclass(frozen=True)
class Raster:
    """A picture in its file's own units, the right way up."""

    values: np.ndarray  # (H, W, bands); uint8 is what a screen shows, any other type needs a window
    # Whether the last band is transparency. GDAL and others give near-infrared the same tag.
    alpha: Literal["no", "yes", "perhaps"] = "no"
    nodata: np.ndarray | None = None  # like `values`: true where the file says that there is none
    top: float | None = None  # the highest value that the file's stated depth allows
    mirror: float | None = None  # where low is white: `mirror - value` rises with brightness
    kind: str = PLAIN  # files of one kind share their units, and so one window
    note: str | None = None  # what the reader had to assume
    patient: str | None = None  # a digest of the id; None unless the file is DICOM

    def with_bands(self, bands: list[int] | slice) -> "Raster":
        nodata = None if self.nodata is None else self.nodata[..., bands]
        return replace(self, values=self.values[..., bands], nodata=nodata)


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]  # (H, W) or (H, W, bands)
    read: Callable[[], Raster]
    patient: str | None = None
    coded: Callable[[], bytes] | None = None  # a JPEG's compressed picture, without its tags


@dataclass(frozen=True)
class Picked:
    raster: Raster  # of one or three bands
    alpha: np.ndarray | None  # (H, W)
    band_count: int  # in the file, without transparency


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF or TIFF orientation, from 1 to 8."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    return values


def pick_bands(raster: Raster, bands: Sequence[int] | None) -> Picked:
    values, count = raster.values, raster.values.shape[2]
    if bands:
        if max(bands) > count:
            has = "one band" if count == 1 else f"{count} bands"
            raise CalituneError(f"has {has}, and data.bands asks for band {max(bands)}")
        selected = raster.with_bands([band - 1 for band in bands])
        return Picked(selected, None, count - (raster.alpha == "yes"))
    if raster.alpha == "perhaps" and _is_transparency(values[..., -1]):
        raster = replace(raster, alpha="yes", note=f"band {count} is taken for transparency")
    if raster.alpha == "yes":
        return Picked(raster.with_bands(slice(-1)), values[..., -1], count - 1)
    if count not in (1, 3):
        doubt = ", the last of which is unlike transparency" if raster.alpha == "perhaps" else ""
        example = [1] if count == 2 else [1, 2, 3]
        raise CalituneError(
            f"has {count} bands or pages{doubt}; choose one or three with data.bands, "
            f"such as {example}"
        )
    return Picked(raster, None, count)


def opaque_value(alpha: np.ndarray) -> float:
    if alpha.dtype.kind == "u":
        return np.iinfo(alpha.dtype).max
    return 1 if alpha.max() <= 1 else 255


def _is_transparency(band: np.ndarray) -> bool:
    """Whether a band looks like alpha: often at its maximum, as near-infrared never is."""
    opaque = np.count_nonzero(band == opaque_value(band))
    is_even_veil = band.dtype == np.uint8 and band.min() == band.max()
    return bool(is_even_veil or opaque >= np.count_nonzero(band) / 4)


def as_shown(picked: Picked) -> Image.Image:
    """An 8-bit picture in RGB, as a viewer shows it on a white page."""
    values = picked.raster.values
    if picked.raster.mirror is not None:
        values = 255 - values
    if picked.raster.nodata is not None:
        # In every band, since a bright colour may well reach a nodata of 255 in one.
        values = np.where(picked.raster.nodata.all(axis=2, keepdims=True), np.uint8(0), values)
    picture = Image.fromarray(values if values.shape[2] == 3 else values[..., 0])
    if picked.alpha is not None:
        picture.putalpha(Image.fromarray(picked.alpha))
        page = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(page, picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def resized(picture: Image.Image, shape: Shape, fit: str) -> np.ndarray:
    bicubic, size = Image.Resampling.BICUBIC, (shape.width, shape.height)
    if fit == "crop":
        return np.array(ImageOps.fit(picture, size, bicubic))
    if fit == "squash":
        return np.array(picture.resize(size, bicubic))
    # ImageOps.pad fails on a strip so thin that it rounds to no pixels.
    wanted, own = min(zip(size, picture.size, strict=True), key=lambda pair: pair[0] / pair[1])
    width, height = (max(1, round(side * wanted / own)) for side in picture.size)
    padded = Image.new(picture.mode, size)
    corner = ((shape.width - width) // 2, (shape.height - height) // 2)
    padded.paste(picture.resize((width, height), bicubic), corner)
    return np.array(padded)
