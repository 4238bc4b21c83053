"""HEIC, as phones write it. Its opener is not registered with Pillow, which is the host's."""

from typing import BinaryIO

from calitune.dataset.pixels.common import as_raster
from calitune.dataset.pixels.raster import Header, Raster, missing_extra

SIGNATURE = rb"....ftyp(?!.{0,28}avi[fs])(hei[cxms]|hev[cxms]|m[is]f1)"


def open_file(file: BinaryIO) -> Header:
    try:
        import pillow_heif
    except ImportError:
        raise missing_extra("HEIC", "heic", "pillow-heif") from None
    # A phone's 10 bits are the same scale in finer steps, and such files come among 8-bit ones.
    photograph = pillow_heif.open_heif(file, convert_hdr_to_8bit=True)
    width, height = photograph.size

    def read() -> Raster:
        note = "only the primary picture is used" if len(photograph) > 1 else None
        return as_raster(photograph.to_pillow(), note)  # libheif has turned it upright

    return Header((height, width), read)
