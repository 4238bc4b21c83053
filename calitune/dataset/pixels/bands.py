"""From a file's bands to the one or three that the model sees, and from those to a square."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageOps

from calitune.core.errors import CalituneError
from calitune.dataset.pixels.raster import Raster


@dataclass(frozen=True)
class Picked:
    raster: Raster  # of one or three bands
    alpha: np.ndarray | None  # (H, W)
    band_count: int  # in the file, without transparency


def pick_bands(raster: Raster, bands: Sequence[int] | None) -> Picked:
    values, count = raster.values, raster.values.shape[2]
    if bands:
        if max(bands) > count:
            has = "one band" if count == 1 else f"{count} bands"
            raise CalituneError(f"has {has}, and data.bands asks for band {max(bands)}")
        chosen = values[..., [band - 1 for band in bands]]
        return Picked(replace(raster, values=chosen), None, count - (raster.alpha == "yes"))
    if raster.alpha == "perhaps" and _is_transparency(values[..., -1]):
        raster = replace(raster, alpha="yes", note=f"band {count} is taken for transparency")
    if raster.alpha == "yes":
        return Picked(replace(raster, values=values[..., :-1]), values[..., -1], count - 1)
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
    """Much of what shows is fully opaque, which a measurement such as near-infrared never is."""
    opaque = np.count_nonzero(band == opaque_value(band))
    is_even_veil = band.dtype == np.uint8 and band.min() == band.max()
    return bool(is_even_veil or opaque >= np.count_nonzero(band) / 4)


def as_shown(picked: Picked) -> Image.Image:
    """An 8-bit picture in RGB, as a viewer shows it on a white page."""
    values = picked.raster.values
    if picked.raster.mirror is not None:
        values = 255 - values
    picture = Image.fromarray(values if values.shape[2] == 3 else values[..., 0])
    if picked.alpha is not None:
        picture.putalpha(Image.fromarray(picked.alpha))
        page = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(page, picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def square(picture: Image.Image, size: int, fit: str) -> np.ndarray:
    bicubic = Image.Resampling.BICUBIC
    if fit == "crop":
        return np.array(ImageOps.fit(picture, (size, size), bicubic))
    if fit == "squash":
        return np.array(picture.resize((size, size), bicubic))
    # ImageOps.pad fails on a strip so thin that it rounds to no pixels.
    width, height = (max(1, round(side * size / max(picture.size))) for side in picture.size)
    padded = Image.new(picture.mode, (size, size))
    corner = ((size - width) // 2, (size - height) // 2)
    padded.paste(picture.resize((width, height), bicubic), corner)
    return np.array(padded)
