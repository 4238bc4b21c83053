"""Random pictures, written by each format's own library, come back in their own units."""

import io
import struct
import subprocess
import sys
import zlib

import gdcm
import imagecodecs
import numpy as np
import pillow_heif
import pydicom
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageOps

from calitune.core.dataset import Preprocessing
from calitune.core.errors import CalituneError
from calitune.dataset.pixels.formats import opened
from calitune.dataset.pixels.images import load_image
from tests.dataset.writers import dicom, noise, tiff

seeded = settings(derandomize=True, deadline=None, max_examples=60)
SCREEN = Preprocessing(size=16, fit="squash")


def read(content):
    with opened(content) as header:
        raster = header.read()
    assert sorted(header.shape[:2]) == sorted(raster.values.shape[:2])
    return raster


def pictures(types, bands):
    shapes = st.tuples(st.integers(14, 20), st.integers(14, 20), st.sampled_from(bands))
    return arrays(st.sampled_from(types), shapes)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # on its own guess for "unsaid"
@seeded
@given(
    pictures(["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"], [1, 2, 3, 4, 13]),
    st.sampled_from(["contig", "separate", "pages", "unsaid"]),
    st.sampled_from("<>"),
    st.sampled_from([None, "zlib", "lzw", "packbits", "zstd"]),
    st.sampled_from([{}, {"tile": (16, 16)}, {"rowsperstrip": 3}, {"bigtiff": True}]),
)
def test_a_tiff_of_any_type_layout_and_compression_is_read_exactly(
    values, layout, byteorder, compression, options
):
    stored = values.transpose(2, 0, 1) if layout in ("separate", "pages") else values
    options = options | {"byteorder": byteorder, "compression": compression}
    if layout != "unsaid":
        options["photometric"] = "minisblack"
    if layout in ("contig", "separate") and values.shape[2] > 1:
        options["planarconfig"] = layout
    assert np.array_equal(read(tiff(stored, **options)).values, values, equal_nan=True)


@seeded
@given(pictures(["u1", "u2"], [1, 2, 3, 4]), st.sampled_from(["png", "jp2", "j2k"]))
def test_png_and_jpeg_2000_are_read_exactly_at_8_and_16_bits(values, kind):
    if kind == "png":
        content = imagecodecs.png_encode(values)
    else:
        content = imagecodecs.jpeg2k_encode(values, level=0, codecformat=kind, planar=False)
    assert np.array_equal(read(bytes(content)).values, values)


@pytest.mark.parametrize(("magic", "bands"), [(b"P5", 1), (b"P6", 3)])
def test_netpbm_keeps_its_units_except_under_the_window_bits(magic, bands):
    values = noise(0, 0, 4096, (16, 16, bands))
    content = magic + b"\n# a camera\n16 16\n4095\n" + values.astype(">u2").tobytes()
    assert np.array_equal(read(content).values, values)
    bits = SCREEN.replace(window="bits")
    assert np.abs(load_image(content, bits).pixels - values / 4095 * 255).max() < 1


@seeded
@given(
    pictures(["u1", "u2", "i2"], [1]),
    st.sampled_from([None, pydicom.uid.RLELossless]),
    st.sampled_from([(1, 0), (1, -1024), (0.5, 10)]),
)
def test_dicom_is_rescaled(values, syntax, rescaling):
    slope, intercept = rescaling
    content = dicom(values[..., 0], syntax=syntax, RescaleSlope=slope, RescaleIntercept=intercept)
    assert np.array_equal(read(content).values, values.astype(float) * slope + intercept)


@pytest.mark.parametrize(
    "syntax",
    ["JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless", "ImplicitVRLittleEndian"],
)
def test_dicom_in_other_lossless_syntaxes_is_read_exactly(tmp_path, syntax):
    values, path = noise(0, 0, 4096, (64, 48)), tmp_path / "a.dcm"
    path.write_bytes(dicom(values, bits=12))
    reader, change, writer = (
        gdcm.ImageReader(),
        gdcm.ImageChangeTransferSyntax(),
        gdcm.ImageWriter(),
    )
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    assert pydicom.dcmread(path).file_meta.TransferSyntaxUID != pydicom.uid.ExplicitVRLittleEndian
    assert np.array_equal(read(path).values[..., 0], values)


def edited(content, syntax=None, without=(), **tags):
    data = pydicom.dcmread(io.BytesIO(content))
    data.update(tags)
    for name in without:
        del data[name]
    if syntax:
        data.file_meta.TransferSyntaxUID = syntax
        data["PixelData"].VR = "OB"
    data.save_as(file := io.BytesIO())
    return file.getvalue()


def test_dicom_in_12_bit_jpeg_keeps_its_depth():
    values = np.add.outer(np.arange(64), np.arange(48)).astype(np.uint16) * 37
    frame = bytes(imagecodecs.jpeg8_encode(values, level=100, bitspersample=12))
    pixels = pydicom.encaps.encapsulate([frame], fragments_per_frame=2, has_bot=False)
    content = edited(dicom(values, bits=12), pydicom.uid.JPEGExtended12Bit, PixelData=pixels)
    assert np.abs(read(content).values[..., 0] - values.astype(int)).max() <= 2


@pytest.mark.parametrize(
    ("values", "photometric"),
    [
        (noise(0, 0, 4096, (64, 48, 1)), "MONOCHROME2"),
        (noise(0, -2000, 2000, (64, 48, 1), "i2"), "MONOCHROME2"),
        (noise(0, 0, 256, (64, 48, 3), "u1"), "YBR_RCT"),
    ],
)
def test_dicom_in_htj2k_is_read_exactly(values, photometric):
    frame = bytes(imagecodecs.htj2k_encode(values.squeeze(), reversible=True))
    content = edited(
        dicom(values.squeeze(), "RGB" if values.shape[2] == 3 else photometric),
        pydicom.uid.HTJ2KLossless,
        PixelData=pydicom.encaps.encapsulate([frame]),
        PhotometricInterpretation=photometric,
    )
    assert np.array_equal(read(content).values, values)


@pytest.mark.parametrize(("prefix", "dtype"), [("Float", "<f4"), ("DoubleFloat", "<f8")])
def test_dicom_of_floats_keeps_its_values_and_its_padding(prefix, dtype):
    values = noise(0, -1, 1, dtype=dtype)
    content = edited(
        dicom(noise(0, 0, 9)),
        without=["PixelData", "BitsStored", "HighBit", "PixelRepresentation"],
        BitsAllocated=8 * values.itemsize,
        **{f"{prefix}PixelData": values.tobytes(), f"{prefix}PixelPaddingValue": values.item(0)},
    )
    raster = read(content)
    assert np.array_equal(raster.values[..., 0], values)
    assert np.flatnonzero(raster.nodata).tolist() == [0]


@pytest.mark.parametrize(("slope", "intercept"), [(None, -1024), (2, None), (None, None)])
def test_an_empty_slope_or_intercept_changes_nothing(slope, intercept):
    values = noise(0, 0, 4096)
    raster = read(dicom(values, RescaleSlope=slope, RescaleIntercept=intercept))
    assert np.array_equal(raster.values[..., 0], values * float(slope or 1) + (intercept or 0))


@pytest.mark.parametrize(("channels", "slices"), [(1, 1), (3, 1), (1, 3)])
def test_an_ome_tiff_that_names_its_siblings_gives_its_own_picture(tmp_path, channels, slices):
    positions = noise(0, 0, 4096, (3, channels * slices, 16, 16))
    images = "".join(
        f'<Image ID="Image:{n}"><Pixels ID="Pixels:{n}" DimensionOrder="XYCZT" Type="uint16" '
        f'SizeX="16" SizeY="16" SizeC="{channels}" SizeZ="{slices}" SizeT="1">'
        f'<TiffData IFD="0" PlaneCount="{channels * slices}">'
        f'<UUID FileName="{n}.ome.tif">urn:uuid:{n}</UUID></TiffData></Pixels></Image>'
        for n in range(3)
    )
    for n, planes in enumerate(positions):
        xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:{n}">{images}</OME>'
        content = tiff(planes, description=xml, metadata=None, photometric="minisblack")
        (tmp_path / f"{n}.ome.tif").write_bytes(content)
    for n, planes in enumerate(positions):
        if slices == 1:
            assert np.array_equal(read(tmp_path / f"{n}.ome.tif").values, planes.transpose(1, 2, 0))
        else:
            with pytest.raises(CalituneError, match=r"a volume or several frames \(3 pages"):
                read(tmp_path / f"{n}.ome.tif")


def test_8_bit_dicom_shows_what_a_viewer_shows():
    colour = noise(0, 0, 256, (16, 16, 3), np.uint8)
    assert np.array_equal(load_image(dicom(colour, "RGB"), SCREEN).pixels, colour)
    inverted = load_image(dicom(colour[..., 0].copy(), "MONOCHROME1"), SCREEN)
    assert np.array_equal(inverted.pixels[..., 1], 255 - colour[..., 0])


@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGB", "RGBA", "CMYK", "YCbCr"])
def test_tiffs_for_screens_show_what_pillow_shows(mode):
    picture = Image.fromarray(noise(0, 0, 256, (16, 16, 3), np.uint8)).convert(mode)
    file = io.BytesIO()
    picture.save(file, "TIFF", compression="tiff_lzw")
    shown = np.asarray(Image.open(file).convert("RGB"))
    assert np.array_equal(load_image(file.getvalue(), SCREEN).pixels, shown)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiffs_orientation_is_pillows(orientation):
    values = noise(0, 0, 256, (5, 7), np.uint8)
    picture = Image.fromarray(values)
    picture.getexif()[274] = orientation
    content = tiff(values, extratags=[(274, "H", 1, orientation)])
    assert np.array_equal(read(content).values[..., 0], ImageOps.exif_transpose(picture))


def test_appended_pages_are_bands_and_overviews_are_not():
    values, file = noise(0, 0, 4096, (3, 16, 16)), io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for band in values:
            writer.write(band)
        writer.write(values[0, ::2, ::2], subfiletype=1)
    raster = read(file.getvalue())
    assert np.array_equal(raster.values, values.transpose(1, 2, 0))
    assert raster.note == "pages are taken for bands"


@pytest.mark.parametrize("bits", [8, 10])
def test_heic_is_upright_and_leaves_pillow_alone(bits):
    stored = np.zeros((64, 96, 3), np.uint8 if bits == 8 else np.uint16)
    stored[:, :48, 0] = np.iinfo(stored.dtype).max
    exif, file = Image.Exif(), io.BytesIO()
    exif[274] = 6  # the stored left edge is the top
    mode = "RGB" if bits == 8 else "RGB;16"
    pillow_heif.from_bytes(mode, (96, 64), stored.tobytes()).save(file, exif=exif.tobytes())
    pixels = load_image(file.getvalue(), SCREEN).pixels
    assert pixels[:6, :, 0].min() > 230 and pixels[10:].max() < 25
    assert ".heic" not in Image.registered_extensions()


def huge_tiff():
    file = io.BytesIO(tiff(noise(0, 0, 9), metadata=None, compression="zlib"))
    with tifffile.TiffFile(file) as opened_file:
        for tag in ["ImageWidth", "ImageLength", "RowsPerStrip"]:
            opened_file.pages[0].tags[tag].overwrite(20_000)
    return file.getvalue()


def huge_jpeg_2000():
    content = bytes(imagecodecs.jpeg2k_encode(noise(0, 0, 9), codecformat="j2k"))
    return content[:8] + struct.pack(">II", 20_000, 20_000) + content[16:]


def huge(kind, layout):
    """A file of Pillow's, whose header is edited to give 16,000 × 16,000 pixels."""
    file = io.BytesIO()
    Image.new("RGB", (77, 77)).save(file, kind)
    small, large = struct.pack(layout, 77, 77), struct.pack(layout, 16_000, 16_000)
    content = file.getvalue().replace(small, large, 1)
    if kind == "PNG":
        return content[:29] + struct.pack(">I", zlib.crc32(content[12:29])) + content[33:]
    return content


def huge_webp():
    file = io.BytesIO()
    Image.new("RGB", (77, 77)).save(file, "WEBP")
    return file.getvalue().replace(struct.pack("<HH", 77, 77), struct.pack("<HH", 16_383, 16_383))


def huge_heic():
    file = io.BytesIO()
    pillow_heif.from_pillow(Image.new("RGB", (64, 64))).save(file)
    size = b"ispe" + bytes(4)
    large = size + struct.pack(">II", 20_000, 20_000)
    return file.getvalue().replace(size + struct.pack(">II", 64, 64), large)


@pytest.mark.parametrize(
    "make",
    [
        huge_tiff,
        huge_jpeg_2000,
        huge_heic,
        huge_webp,
        lambda: huge("JPEG", ">HH"),
        lambda: huge("PNG", ">II"),
        lambda: huge("BMP", "<II"),
        lambda: huge("GIF", "<HH"),
        lambda: huge("AVIF", ">II"),
        lambda: dicom(noise(0, 0, 9), Rows=20_000, Columns=20_000),
        lambda: b"P6 20000 20000 4095\n",
        lambda: np.broadcast_to(np.uint8(0), (20_000, 20_000)),
    ],
)
def test_the_pixel_limit_holds_from_the_header(make):
    with pytest.raises(CalituneError, match=r"limit of 250,000,000 pixels|Pillow's own limit"):
        read(make())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (dicom(noise(0, 0, 9, (3, 8, 8))), r"multi-frame DICOM file \(3 frames\)"),
        (tiff(noise(0, 0, 9, (3, 8, 8)), imagej=True, metadata={"axes": "ZYX"}), "a volume"),
        (tiff(noise(0, 0, 9, (2, 8, 8, 3)), photometric="rgb"), "several frames"),
        (tiff(noise(0, 0, 9, (8, 8, 4)), photometric="separated"), "at its full depth"),
        (
            tiff(noise(0, 0, 9, (5, 8, 8), "u1"), colormap=noise(0, 0, 65536, (3, 256))),
            "5 pages in PALETTE colours",
        ),
        (tiff(noise(0, 0, 9, (64, 64)))[:-900], "damaged"),
        (dicom(noise(0, 0, 9, (64, 64)))[:-900], "damaged"),
        (b"P3 1 1 4095 1 2 3", "more than 8 bits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_one_whole_picture_is_refused(content, message):
    with pytest.raises(CalituneError, match=message):
        read(content)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("layout", [{}, {"rowsperstrip": 3}, {"tile": (16, 16)}])
@pytest.mark.parametrize("shape", [(40, 40), (3, 40, 40)])
def test_a_tiff_that_was_cut_short_is_refused_from_its_header(shape, layout, compression):
    """Before any pixel is read, so that it holds where tifffile pads such a file."""
    values = noise(0, 0, 9999, shape)
    content = tiff(values, photometric="minisblack", compression=compression, **layout)
    for proportion in (0.2, 0.4, 0.6, 0.8):
        with pytest.raises(CalituneError), opened(content[: int(proportion * len(content))]):
            pass


def test_a_missing_extra_gives_the_command(monkeypatch):
    files = {"dicom": dicom(noise(0, 0, 9)), "heic": huge_heic()}
    monkeypatch.setitem(sys.modules, "pydicom", None)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    for extra, content in files.items():
        with pytest.raises(CalituneError, match=rf"\[{extra}\]: pip install"):
            read(content)


def test_no_heavy_library_is_imported_before_it_is_needed():
    libraries = "{'tifffile', 'imagecodecs', 'pydicom', 'pillow_heif', 'openpyxl'}"
    libraries += ".union({'torch', 'sklearn', 'matplotlib'})"
    code = (
        "import sys, calitune.dataset.pixels.images\n"
        "assert not {'scipy', 'pandas'} & set(sys.modules)\n"
        f"import calitune.dataset.prepare; assert not {libraries} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
