"""Everyday formats, through Pillow. It cuts colour to 8 bits, so deeper files go another way."""

import io
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import BinaryIO, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps

from calitune.core.errors import CalituneError, missing_extra, stand_in
from calitune.dataset.pixels.raster import Header, Raster, upright

_PLUGINS = {
    rb"\xff\xd8\xff": "Jpeg",
    rb"\x89PNG": "Png",
    rb"BM": "Bmp",
    rb"GIF8": "Gif",
    rb"P[1-6f]\s": "Ppm",
    rb"II[*+]\0|MM\0[*+]": "Tiff",
    rb"RIFF....WEBP": "WebP",
    rb"\xff\x4f\xff\x51|....jP  ": "Jpeg2K",
    rb"....ftyp": "Avif",
}
_HEIC = rb"....ftyp(?!.{0,28}avi[fs])(hei[cxms]|hev[cxms]|m[is]f1)"
_DEEP_COLOUR_PNG = rb".{24}\x10[^\0]"  # 16 bits, and any colour type but plain grey
_PACKED_CHUNKS = (b"iCCP", b"zTXt", b"iTXt")  # of a PNG: its colour profile, and text
_JPEG_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # its kind and length
_GAP = rb"(?:\s|#[^\r\n]*[\r\n])+"
_NETPBM = re.compile(rb"P([356])%b(\d+)%b(\d+)%b(\d+)\s" % (_GAP, _GAP, _GAP))

Result = TypeVar("Result")


def open_file(file: BinaryIO, size: int | None = None, own_units: bool = True) -> Header:
    """Read the header. Without `own_units`, Pillow stretches JPEG 2000 and PPM to 8 or 16 bits."""
    start = file.read(4096)
    file.seek(0)
    if re.match(_HEIC, start, re.DOTALL):
        return _heic(file)
    name = next((name for sign, name in _PLUGINS.items() if re.match(sign, start, re.DOTALL)), None)
    if name is None:
        raise CalituneError(
            stand_in(start) or ("not a known image format" if start else "empty file")
        )
    if own_units and name == "Jpeg2K" and (header := _deep_jpeg_2000(file)):
        return header
    if own_units and name == "Ppm" and (header := _deep_netpbm(file, start)):
        return header

    # Through the format's own class, since `Image.open` applies the host program's pixel limit.
    reader = getattr(import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")
    picture = _past_large_chunks(file, lambda: reader(file), reader)

    def decoded(picture: Image.Image) -> Raster:
        if name == "Png" and re.match(_DEEP_COLOUR_PNG, start, re.DOTALL):
            return _deep_png(file, picture)
        is_animation = getattr(picture, "is_animated", False)
        if size:
            picture.draft(None, (size, size))  # a JPEG decodes faster at down to 1/8 of its size
        picture.load()
        with suppress(Exception):  # viewers show a picture whose EXIF block is broken; so do we
            ImageOps.exif_transpose(picture, in_place=True)
        return as_raster(picture, "only the first frame is used" if is_animation else None)

    def read() -> Raster:
        return _past_large_chunks(file, lambda: decoded(picture), lambda f: decoded(reader(f)))

    coded = partial(_without_tags, file) if name == "Jpeg" else None
    return Header(_upright_shape(picture), read, coded=coded)


def _past_large_chunks(
    file: BinaryIO, attempt: Callable[[], Result], again: Callable[[BinaryIO], Result]
) -> Result:
    """`attempt()` or, where Pillow refuses a PNG's profile or text as too large, `again` without.

    Neither changes a pixel. Pillow's limit is a global setting, which belongs to the host program.
    """
    try:
        return attempt()
    except ValueError as error:
        if "MAX_TEXT" not in str(error):
            raise
    file.seek(0)
    kept = [file.read(8)]
    while head := file.read(8):  # a chunk's length and kind, before its data and its checksum
        chunk = head + file.read(int.from_bytes(head[:4]) + 4)
        if head[4:] not in _PACKED_CHUNKS:
            kept.append(chunk)
    return again(io.BytesIO(b"".join(kept)))


def _upright_shape(picture: Image.Image) -> tuple[int, int]:
    """The height and the width. Only EXIF data in the header is seen, since no pixel is read."""
    exif = Image.Exif()
    with suppress(Exception):  # a broken EXIF block, as above
        exif.load(picture.info.get("exif", b""))
        if exif.get(ExifTags.Base.Orientation, 1) > 4:
            return picture.width, picture.height
    return picture.height, picture.width


def _without_tags(file: BinaryIO) -> bytes:
    """A JPEG's tables and scans: no application segment, no comment, and nothing after its end."""
    file.seek(0)
    content, place, kept = file.read(), 2, []
    while (segment := _JPEG_SEGMENT.search(content, place)) and segment[1] != b"\xda":
        place = segment.end(1) + max(2, int.from_bytes(segment[2]))
        if segment[1] < b"\xe0":
            kept.append(content[segment.start() : place])
    return b"".join([*kept, content[place:].partition(b"\xff\xd9")[0]])


def open_image(picture: Image.Image) -> Header:
    """The header of a caller's Pillow image, which is not modified."""
    return Header(_upright_shape(picture), lambda: as_raster(ImageOps.exif_transpose(picture)))


def as_raster(picture: Image.Image, note: str | None = None) -> Raster:
    if picture.mode.startswith(("I", "F")):
        return Raster(np.atleast_3d(np.asarray(picture)), note=note)
    mode = "L" if picture.mode in ("1", "L", "LA") else "RGB"
    transparent = picture.has_transparency_data
    if transparent or picture.mode != mode:
        picture = picture.convert(f"{mode}A" if transparent else mode)
    return Raster(np.atleast_3d(np.asarray(picture)), "yes" if transparent else "no", note=note)


def _heic(file: BinaryIO) -> Header:
    """Open HEIC without registering it with Pillow, whose settings belong to the host program."""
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


def _deep_png(file: BinaryIO, picture: Image.Image) -> Raster:
    import imagecodecs

    orientation = 1
    with suppress(Exception):  # a broken EXIF block, as above
        orientation = picture.getexif().get(ExifTags.Base.Orientation, 1)
    file.seek(0)
    values = upright(imagecodecs.png_decode(file.read()), orientation)
    return Raster(values, "yes" if values.shape[2] in (2, 4) else "no")


def _deep_jpeg_2000(file: BinaryIO) -> Header | None:
    content = file.read()
    file.seek(0)
    sizes = content.index(b"\xff\x4f\xff\x51") + 8  # the SIZ segment, which opens the codestream
    right, bottom, left, top, bands, depth = struct.unpack_from(">4I16xHB", content, sizes)
    if depth < 8 and bands <= 4:  # `depth` is the bits less one, plus 128 if they are signed
        return None

    def read() -> Raster:
        import imagecodecs

        values = np.atleast_3d(imagecodecs.jpeg2k_decode(content, planar=False))
        return Raster(values, "perhaps" if bands in (2, 4) else "no")

    return Header((bottom - top, right - left, bands), read)


def _deep_netpbm(file: BinaryIO, start: bytes) -> Header | None:
    found = _NETPBM.match(start)
    if found is None or int(found[4]) < 256:
        return None
    if found[1] == b"3":
        raise CalituneError("a PPM in plain text cannot be read at more than 8 bits")
    shape = (int(found[3]), int(found[2]), 3 if found[1] == b"6" else 1)

    def read() -> Raster:
        file.seek(found.end())
        return Raster(np.frombuffer(file.read(), ">u2", int(np.prod(shape))).reshape(shape))

    return Header(shape, read)
