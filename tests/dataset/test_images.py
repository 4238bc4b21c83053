import struct
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image

from calitune.core.dataset import Preprocessing
from calitune.core.errors import CalituneError
from calitune.dataset.pixels.images import decode_file, load_image, load_images, threaded_map
from calitune.dataset.walk import find_images

SQUASH = Preprocessing(size=16, fit="squash")
RED, BLACK, WHITE = [255, 0, 0], [0, 0, 0], [255, 255, 255]


def pixels_of(source, preprocessing):
    return load_image(source, preprocessing).pixels


def png(width, height, depth, colour_type, rows):
    """A PNG of a kind that Pillow does not write."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def tiff(pixels, deflate):
    """A 16-bit colour TIFF, which Pillow does not write either."""
    height, width, _ = pixels.shape
    strip = pixels.astype("<u2").tobytes()
    strip = zlib.compress(strip) if deflate else strip
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 122}
    tags |= {277: 3, 278: height, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + strip


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "shown"),
    [
        ("RGB", (255, 0, 0), "JPEG", RED),
        ("RGB", (255, 0, 0), "BMP", RED),
        ("RGB", (255, 0, 0), "WEBP", RED),
        ("RGB", (255, 0, 0), "TIFF", RED),
        ("P", (255, 0, 0), "GIF", RED),
        ("L", 90, "PNG", [90, 90, 90]),
        ("1", 1, "PNG", WHITE),
        ("RGBA", (0, 0, 0, 0), "PNG", WHITE),
        ("RGBA", (255, 0, 0, 128), "PNG", [255, 127, 127]),
        ("LA", (0, 0), "PNG", WHITE),
        ("CMYK", (0, 255, 255, 0), "JPEG", RED),
        ("I;16", 32896, "PNG", [128, 128, 128]),
        ("I;16B", 32896, "TIFF", [128, 128, 128]),
    ],
)
def test_a_file_shows_what_a_viewer_shows_whatever_its_name(tmp_path, mode, colour, kind, shown):
    Image.new(mode, (40, 30), colour).save(tmp_path / "a.jpg", kind)
    pixels = pixels_of(tmp_path / "a.jpg", SQUASH)
    assert (pixels.shape, pixels.dtype) == ((16, 16, 3), np.uint8)
    assert np.abs(pixels.astype(int) - shown).max() <= 2


def test_a_transparent_palette_colour_is_white(tmp_path):
    Image.new("P", (8, 8), 0).save(tmp_path / "a.png", transparency=0)
    assert (pixels_of(tmp_path / "a.png", SQUASH) == 255).all()


@pytest.mark.parametrize("kind", ["png", "tiff", "deflated tiff"])
def test_colour_with_12_of_16_bits_used_keeps_its_levels(tmp_path, kind):
    pixels = np.full((4, 4, 3), [4095, 2168, 112], ">u2")
    rows = b"".join(b"\0" + row.tobytes() for row in pixels)
    content = png(4, 4, 16, 2, rows) if kind == "png" else tiff(pixels, "deflated" in kind)
    (tmp_path / "a").write_bytes(content)
    twelve_bits = SQUASH.replace(window="bits", white=4095)
    assert (pixels_of(tmp_path / "a", twelve_bits) == [255, 135, 7]).all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_orientation_is_applied_once(tmp_path, suffix):
    stored = np.zeros((200, 300, 3), np.uint8)
    stored[:, :150] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # the stored left edge is the top
    Image.fromarray(stored).save(tmp_path / f"a.{suffix}", exif=exif)
    pixels = pixels_of(tmp_path / f"a.{suffix}", SQUASH)
    assert pixels[:6].min() > 240
    assert pixels[10:].max() < 15


def test_a_broken_exif_block_does_not_hide_the_picture(tmp_path):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "a.png", exif=b"Exif\0\0nonsense")
    assert (pixels_of(tmp_path / "a.png", SQUASH) == RED).all()


@pytest.mark.parametrize(
    ("fit", "corner", "left"), [("squash", RED, RED), ("pad", BLACK, RED), ("crop", WHITE, WHITE)]
)
def test_only_crop_cuts_off_the_ends_and_only_pad_adds_bars(tmp_path, fit, corner, left):
    wide = np.full((32, 128, 3), 255, np.uint8)
    wide[:, :32] = RED
    Image.fromarray(wide).save(tmp_path / "a.png")
    pixels = pixels_of(tmp_path / "a.png", Preprocessing(size=16, fit=fit))
    assert (pixels[0, 0].tolist(), pixels[8, 0].tolist()) == (corner, left)


@pytest.mark.parametrize("fit", ["squash", "pad", "crop"])
def test_a_strip_one_pixel_high_fits(tmp_path, fit):
    Image.new("RGB", (500, 1), "red").save(tmp_path / "a.png")
    assert pixels_of(tmp_path / "a.png", Preprocessing(size=16, fit=fit))[7, 8].tolist() == RED


def test_each_unreadable_file_gives_its_reason(put, source):
    whole = put("whole.jpg", side=64).read_bytes()
    (source / "cut.jpg").write_bytes(whole[:-500])
    (source / "empty.png").touch()
    (source / "page.png").write_text("<html>")
    (source / "huge.png").write_bytes(png(20_000, 20_000, 8, 0, b""))
    (source / "lfs.png").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    reasons = {
        "lfs.png": "git lfs pull",
        "cut.jpg": "truncated",
        "empty.png": "empty file",
        "page.png": "not a known image format",
        "huge.png": "limit of 250,000,000 pixels",
        "absent.png": "no such file",
    }
    for name, reason in reasons.items():
        with pytest.raises(CalituneError, match=reason):
            pixels_of(source / name, SQUASH)


def test_negative_values_are_refused_only_under_the_window_bits(put):
    path = put("signed.tif", np.full((4, 4), -5, np.int32))
    assert pixels_of(path, SQUASH).shape == (16, 16, 3)
    with pytest.raises(CalituneError, match="negative"):
        pixels_of(path, SQUASH.replace(window="bits"))


@pytest.mark.parametrize("threads", ["1", "3"])
def test_many_images_come_in_order_with_errors_in_their_place(put, source, monkeypatch, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    files = [put(f"{grey}.png", np.full((4, 4), grey, np.uint8)) for grey in range(40)]
    files[7] = source / "absent.png"
    unread = iter(files)
    results = load_images(unread, SQUASH)
    first = [next(results) for _ in range(10)]
    assert isinstance(first.pop(7), CalituneError)
    assert [picture.pixels[0, 0, 0] for picture in first] == [0, 1, 2, 3, 4, 5, 6, 8, 9]
    assert len(list(unread)) > 15  # it has not run far ahead


def test_find_images_is_sorted_and_leaves_out_junk(put, source):
    for name in ["b/2.JPG", "a/deep/1.tif", "c.webp", "._c.jpg", "__MACOSX/c.jpg", ".git/d.png"]:
        put(name)
    (source / "notes.txt").touch()
    (source / "a" / "loop").symlink_to(source)
    (source / "itself").symlink_to("itself")
    found = [path.relative_to(source).as_posix() for path in find_images(source)]
    assert found == ["a/deep/1.tif", "b/2.JPG", "c.webp"]


def test_bytes_arrays_and_pillow_images_give_the_files_pixels(put):
    path = put("a.png", side=40)
    with Image.open(path) as picture:
        sources = [path, path.read_bytes(), np.asarray(picture), picture]
        first, *others = load_images(sources, SQUASH)
    assert all(np.array_equal(other.pixels, first.pixels) for other in others)


def test_the_hosts_pixel_limit_is_neither_changed_nor_applied(put, monkeypatch):
    assert Image.MAX_IMAGE_PIXELS == 1024 * 1024 * 1024 // 4 // 3
    assert not any(rule[2] is Image.DecompressionBombWarning for rule in warnings.filters)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    for suffix in ["png", "jpg", "bmp"]:
        assert pixels_of(put(f"a.{suffix}"), SQUASH).shape == (16, 16, 3)


def test_memory_running_out_is_not_called_damage(put, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    path = put("a.png")
    monkeypatch.setattr(Image.Image, "resize", exhausted)
    with pytest.raises(MemoryError):
        pixels_of(path, SQUASH)


def test_an_image_too_large_for_memory_is_unreadable_and_the_others_go_on(put, monkeypatch):
    def frugal(picture, *arguments):
        if picture.width > 100:
            raise MemoryError
        return convert(picture, *arguments)

    convert = Image.Image.convert
    files = [put("large.png", np.zeros((3000, 4000), np.uint8)), put("small.png")]
    monkeypatch.setattr(Image.Image, "convert", frugal)
    large, small = load_images(files, SQUASH)
    assert "memory, at 3,000 × 4,000" in str(large) and small.pixels.shape == (16, 16, 3)
    with pytest.raises(CalituneError, match="too large for the free memory"):
        decode_file(files[0], SQUASH)


@pytest.mark.parametrize("place", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize("start", [b"iCCPp\0\0", b"zTXtk\0\0", b"iTXtk\0\1\0\0\0"])
def test_a_png_with_a_large_profile_or_text_is_read(put, start, place):
    content, chunk = put("a.png").read_bytes(), start + zlib.compress(b"x" * 2_000_000)
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    tagged = content[:place] + chunk + content[place:]
    assert np.array_equal(pixels_of(tagged, SQUASH), pixels_of(content, SQUASH))


@pytest.mark.parametrize("threads", [1, 2, 8])
@pytest.mark.parametrize("failing", ["the items", "the work"])
def test_threaded_map_yields_every_result_before_an_error(monkeypatch, threads, failing):
    def checked(number):
        if number == 20:
            raise OSError("the camera is gone")
        return number

    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    work, items = (checked, range(99)) if failing == "the work" else (int, map(checked, range(99)))
    results = threaded_map(work, items)
    assert [next(results) for _ in range(20)] == list(range(20))
    with pytest.raises(OSError, match="camera"):
        next(results)
