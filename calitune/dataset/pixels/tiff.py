"""TIFF and GeoTIFF of any depth, whose bands are interleaved, in planes or in pages."""

import os
import re
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from calitune.core.errors import CalituneError
from calitune.dataset.pixels import common
from calitune.dataset.pixels.raster import Header, Raster, upright

SIGNATURE = rb"II[*+]\0|MM\0[*+]"

_ZERO_IS_WHITE, _ZERO_IS_BLACK, _RGB, _PALETTE = 0, 1, 2, 3  # the tag PhotometricInterpretation
_PREMULTIPLIED_ALPHA, _ALPHA = 1, 2  # the tag ExtraSamples
_OLD_JPEG = 6  # the tag Compression
_GDAL_NODATA = 42113
_TAGS_LENGTH = 1024  # bytes; one page's tags seldom take more


def open_file(file: BinaryIO) -> Header:
    every_series = _own_series(file)
    whole = [s for s in every_series if not (s.keyframe.is_reduced or s.keyframe.is_mask)]
    first = (whole or every_series)[0]
    # Pages that were appended one by one are a series each.
    alike = [s for s in whole if (s.shape, s.dtype) == (first.shape, first.dtype)] or [first]
    page = first.keyframe
    # tifffile passes over pages that are missing, and newer versions pad a part of one with black.
    if max(_end_of_tags(first.parent), *map(_end_of, alike)) > file.seek(0, os.SEEK_END):
        raise CalituneError("damaged: the file was cut short, and ends before its pixels do")
    axes, shape = _axes(first, len(alike))
    paged = set(axes) - set("YXS")
    if len(axes) > 3 or paged & set("ZT"):
        size = " × ".join(map(str, shape))
        raise CalituneError(f"a volume or several frames ({size}); save one picture per file")
    order = sorted(range(len(axes)), key=lambda place: {"Y": 0, "X": 1}.get(axes[place], 2))

    if _is_for_screens(page) and paged:
        pages = sum(len(series) for series in alike)
        raise CalituneError(
            f"a TIFF of {pages} pages in {page.photometric.name} colours, which cannot be bands; "
            "save one picture per file"
        )
    if _is_for_screens(page):
        return _through_pillow(file, page)
    if page.photometric > _RGB or page.bitspersample < 8 or first.dtype.kind not in "uif":
        raise CalituneError(
            f"a TIFF of {page.bitspersample} bits in {page.photometric.name} colours cannot be "
            "read at its full depth; save it as grey or RGB"
        )

    def read() -> Raster:
        stacked = np.stack([series.asarray(maxworkers=1) for series in alike])
        values = np.atleast_3d(stacked.reshape(shape).transpose(order))
        tagged = {_PREMULTIPLIED_ALPHA, _ALPHA}.intersection(page.extrasamples[-1:])
        values = upright(values, page.tags.valueof("Orientation", 1))
        top = 2**page.bitspersample - 1 if values.dtype.kind == "u" else 1
        note = "pages are taken for bands" if paged else None
        return Raster(
            values,
            alpha="perhaps" if tagged and values.shape[2] in (2, 4) else "no",
            nodata=_nodata(values, page),
            mirror=top if page.photometric == _ZERO_IS_WHITE else None,
            note="pages of another size are left out" if len(whole) > len(alike) else note,
        )

    if page.tags.valueof("Orientation", 1) > 4:
        return Header(tuple(shape[place] for place in (order[1], order[0], *order[2:])), read)
    return Header(tuple(shape[place] for place in order), read)


def _own_series(file: BinaryIO) -> list[Any]:
    """The file's own series, without the sibling files of an OME-TIFF, which tifffile joins."""
    import tifffile

    open_alone = partial(tifffile.TiffFile, is_mmstack=False, is_ndtiff=False)
    opened = open_alone(file)
    xml = opened.ome_metadata or ""
    files = set(re.findall(r"FileName=[^>]*>([^<]*)<", xml))  # by their UUIDs
    if files <= set(re.findall(r" UUID=.([^\"']*)", xml)):  # the file's own
        return opened.series
    channels = max(map(int, re.findall(r"SizeC=.(\d+)", xml)), default=1)
    if len(opened.pages) > channels:
        raise CalituneError(
            f"a volume or several frames ({len(opened.pages)} pages); save one picture per file"
        )
    file.seek(0)
    return open_alone(file, is_ome=False).series


def _end_of_tags(opened: Any) -> int:
    """Where the last page's tags end or, if they point to a further page, where its tags would."""
    if (end := opened.pages.next_page_offset) is None:
        return 0
    opened.filehandle.seek(end)
    pointer = opened.filehandle.read(opened.tiff.offsetsize)
    further = int.from_bytes(pointer, "little" if opened.byteorder == "<" else "big")
    return further + _TAGS_LENGTH if further else end


def _end_of(series: Any) -> int:
    """The offset in the file at which the series' pixels end."""
    if series.dataoffset is not None:  # one block, whose length some writers overstate
        return series.dataoffset + series.nbytes
    parts = (zip(p.dataoffsets, p.databytecounts, strict=False) for p in series if p is not None)
    return max((offset + length for part in parts for offset, length in part), default=0)


def _through_pillow(file: BinaryIO, page: Any) -> Header:
    file.seek(0)
    header = common.open_file(file)

    def read() -> Raster:
        raster = header.read()
        values = raster.values
        if page.photometric == _PALETTE and _GDAL_NODATA in page.tags:  # nodata is an index
            indices = upright(np.atleast_3d(page.asarray()), page.tags.valueof("Orientation", 1))
            values = np.broadcast_to(indices[..., :1], values.shape)
        return replace(raster, nodata=_nodata(values, page))

    return replace(header, read=read)


def _nodata(values: np.ndarray, page: Any) -> np.ndarray | None:
    text = page.tags.valueof(_GDAL_NODATA)
    return values == float(text.replace(",", ".")) if text else None


def _axes(series: Any, count: int) -> tuple[str, tuple[int, ...]]:
    """The letters and lengths of the axes of `count` such series. Y is down, and X across."""
    named = [("Q", count), *zip(series.axes, series.shape, strict=True)]
    letters, shape = zip(*((axis, n) for axis, n in named if n > 1 or axis in "YX"), strict=True)
    axes = "".join(letters)
    # Unless told otherwise, tifffile writes an (H, W, bands) array as H pages of W × bands.
    if axes == "QYX" and series.kind == "shaped" and shape[2] < min(shape[:2]) and count == 1:
        axes = "YXS"
    return axes, shape


def _is_for_screens(page: Any) -> bool:
    """Whether it is a palette, CMYK, YCbCr, fax or the like, which Pillow converts to RGB."""
    return page.bitspersample <= 8 and (
        page.photometric not in (_ZERO_IS_WHITE, _ZERO_IS_BLACK, _RGB)
        or page.bitspersample < 8
        or page.compression == _OLD_JPEG
        or (page.extrasamples == (_PREMULTIPLIED_ALPHA,) and page.photometric == _RGB)
    )
