"""Bands, windows, and files that are unlike the training files."""

import io

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom.pixels import apply_modality_lut

from calitune.core import paths
from calitune.core.dataset import Preprocessing
from calitune.core.errors import CalituneError
from calitune.dataset.pixels.images import load_image
from calitune.dataset.walk import find_images, other_files
from tests.dataset.writers import dicom, noise, tiff

pytestmark = pytest.mark.slow

# As `migrations.bundles` gives a bundle that kept nothing of its window but white.
OLD_BUNDLE = Preprocessing(size=16, fit="squash", white=4095, window="bits", revision=1)


@pytest.fixture
def train_on(run, source):
    """Prepare twelve files, which `make` gives from their numbers."""

    def train_on(make, suffix=".tif", **data):
        for number in range(12):
            path = source / "ab"[number % 2] / f"{number}{suffix}"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(make(number))
        result = run(held_out="exact", **data)
        result.preprocessing = result.info.preprocessing
        result.codes = [finding.code for finding in result.findings]
        return result

    return train_on


def correlation(pixels, values):
    return np.corrcoef(pixels.ravel(), values.ravel())[0, 1]


@pytest.mark.parametrize(
    ("low", "high", "dtype", "fill", "tagged"),
    [
        (0, 4096, "u2", 65535, False),
        (0, 0.001, "f4", np.nan, False),
        (29_500, 29_756, "u2", 0, False),
        (-1000, 1500, "i2", -32768, False),
        (0, 1000, "f4", -3.4028235e38, True),
        (100, 200, "i2", 30, True),
    ],
)
def test_contrast_survives_any_range_and_fill_value(
    train_on, source, low, high, dtype, fill, tagged
):
    def tile(number):
        values = noise(number, low, high, dtype=dtype)
        values[0] = fill
        return values

    tags = [(42113, "s", 0, str(fill))] if tagged else []
    result = train_on(lambda number: tiff(tile(number), extratags=tags))
    assert result.codes == []
    for store in result.stores.values():
        for id, pixels in zip(store.ids, store.images, strict=True):
            expected = (tile(int(id[2:-4]))[1:].astype(float) - low) / (high - low) * 255
            assert np.abs(pixels[1:, :, 0] - expected).max() < 6
            assert np.array_equal(pixels, load_image(source / id, result.preprocessing).pixels)


@pytest.mark.parametrize(
    ("ground", "spots", "dtype"),
    [
        ((1000, 1001), (3000, 9000), "u2"),
        ((1000, 1001), (1200, 1500), "u2"),
        ((950, 1050), (3000, 9000), "u2"),
        ((20_000, 20_400), (17_000, 5000), "u2"),
        ((0.01, 0.02), (0.1, 0.5), "f4"),
    ],
)
def test_auto_keeps_small_spots_that_differ_only_in_brightness(
    train_on, source, ground, spots, dtype
):
    def scan(number):
        values = noise(number, *ground, (128, 128), dtype)
        values[4 * number : 4 * number + 4, 40:44] = spots[number % 2]
        return values

    result = train_on(lambda number: tiff(scan(number)), image_size=128)
    assert result.codes == []
    pictures = [load_image(scan(number), result.preprocessing) for number in (20, 21)]
    faint, strong = (int(p.pixels[4 * n + 1, 41, 0]) for n, p in enumerate(pictures, 20))
    background = pictures[0].pixels[:64, :, 0]
    assert abs(strong - background.mean()) > abs(faint - background.mean()) + 30 > 60
    assert np.ptp(background) > 80 or ground == (1000, 1001)
    assert not any(picture.unlike or picture.fault for picture in pictures)
    store = result.stores["train"]
    again = load_image(source / store.ids[0], result.preprocessing)
    assert np.array_equal(store.images[0], again.pixels)


def test_a_hot_pixel_in_every_image_does_not_widen_the_window(train_on):
    def scan(number):
        values = noise(number, 900, 1100, (64, 64))
        values[number, 5] = 30_000 + number
        return values

    preprocessing = train_on(lambda number: tiff(scan(number)), image_size=64).preprocessing
    expected = (scan(0)[1:] - 900) / 200 * 255
    assert np.abs(load_image(scan(0), preprocessing).pixels[1:, :, 0] - expected).max() < 6


def test_many_bands_need_a_choice_and_get_a_window_each(train_on, capsys):
    def scene(number):
        return noise(number, 0, 200, (16, 16, 13)) * np.arange(1, 14, dtype=np.uint16)

    def make(number):
        return tiff(scene(number), photometric="minisblack", planarconfig="contig")

    with pytest.raises(CalituneError, match=r"and 7 more: has 13 bands.*data\.bands"):
        train_on(make, skip_unreadable=True)
    with pytest.raises(CalituneError, match="asks for band 14"):
        train_on(make, bands=[14])
    preprocessing = train_on(make, bands=[4, 3, 2]).preprocessing
    assert "window: [" in capsys.readouterr().out
    picture = load_image(make(0), preprocessing)
    assert picture.unlike is None
    assert np.abs(picture.pixels - scene(0)[..., [3, 2, 1]] / [4, 3, 2] * 255 / 199).max() < 5
    assert "12 bands" in load_image(scene(0)[..., :12], preprocessing).unlike


@pytest.mark.parametrize(("dtype", "top"), [("u1", 250), ("u2", 4000)])
def test_near_infrared_tagged_as_alpha_is_no_transparency(train_on, dtype, top):
    def make(number):
        values = noise(number, 0, top, (16, 16, 4), dtype)
        return tiff(values, photometric="rgb", extrasamples=["unassalpha"])

    with pytest.raises(CalituneError, match=r"4 bands.*unlike transparency.*\[1, 2, 3\]"):
        train_on(make)
    pixels = load_image(make(0), train_on(make, bands=[1, 2, 3]).preprocessing).pixels
    assert correlation(pixels, noise(0, 0, top, (16, 16, 4), dtype)[..., :3]) > 0.999


def test_real_transparency_is_white_at_any_depth():
    values = np.full((16, 16, 4), [4095, 0, 2048, 65535], np.uint16)
    values[:8, :, 3] = 0
    preprocessing = Preprocessing(size=16, fit="squash", window="bits", white=4095)
    for content in (tiff(values, photometric="rgb"), bytes(imagecodecs.png_encode(values))):
        pixels = load_image(content, preprocessing).pixels
        assert (pixels[:8] == 255).all() and (pixels[8:] == [255, 0, 128]).all()


@pytest.mark.parametrize(
    ("plain", "inverted"),
    [
        (tiff, lambda values: tiff(65535 - values, photometric="miniswhite")),
        (lambda v: dicom(v, bits=12), lambda v: dicom(4095 - v, "MONOCHROME1", bits=12)),
    ],
)
def test_files_in_which_zero_is_white_match_the_others(train_on, plain, inverted):
    preprocessing = train_on(
        lambda n: (inverted if n % 3 else plain)(noise(n, 100, 1500))
    ).preprocessing
    values = noise(99, 100, 1500)
    pixels = load_image(inverted(values), preprocessing).pixels
    assert np.array_equal(pixels, load_image(plain(values), preprocessing).pixels)
    assert np.abs(pixels[..., 0] - (values - 100) / 1400 * 255).max() < 4


def test_a_given_window_is_in_hounsfield_units(train_on):
    def make(number, photometric="MONOCHROME2"):
        stored = noise(number, 0, 1500)
        return dicom(stored, photometric, Modality="CT", RescaleSlope=1, RescaleIntercept=-1024)

    result = train_on(make, ".dcm", window=[-160, 240])
    expected = ((noise(0, 0, 1500) - 1024.0 + 160) / 400 * 255).clip(0, 255)
    assert np.abs(load_image(make(0), result.preprocessing).pixels[..., 0] - expected).max() <= 0.51
    inverted = load_image(make(0, "MONOCHROME1"), result.preprocessing).pixels[..., 0]
    assert np.abs(255 - inverted - expected).max() <= 0.51
    assert result.codes == []


def test_detectors_of_different_depths_get_a_window_each(train_on, source):
    def make(number):
        bits = 10 if number < 6 else 15
        return dicom(noise(number, 0, 2**bits), bits=bits)

    result = train_on(make, suffix="")  # scanners give no extension
    assert set(result.preprocessing.levels) == {"10-bit DICOM", "15-bit DICOM"}
    assert all(100 < pixels.mean() < 155 for pixels in result.stores["test"].images)
    (source / "clip.mov").touch()
    assert len(list(find_images(source))) == 12
    assert list(other_files(source)) == [source / "clip.mov"]


def test_a_model_of_8_bit_files_converts_or_names_deeper_ones(train_on):
    preprocessing = train_on(
        lambda number: tiff(noise(number, 0, 256, dtype="u1")), window="auto"
    ).preprocessing
    grey = noise(99, 0, 256, dtype="u1")
    for values in (grey / 255, grey.astype(np.int64), grey.astype(np.uint16) * 257):
        picture = load_image(values, preprocessing)
        assert np.array_equal(picture.pixels[..., 0], grey)
        assert picture.converted and not picture.unlike
    for values in (grey.astype(np.uint16) * 16, grey / 255_000, grey - 100.0):
        picture = load_image(values, preprocessing)
        assert "the training files have 8 bits" in picture.unlike
        assert correlation(picture.pixels[..., 0], grey) > 0.99
    assert load_image(np.dstack([grey] * 3), preprocessing).unlike is None
    assert "in colour" in load_image(noise(0, 0, 256, (16, 16, 3), "u1"), preprocessing).unlike


def test_a_model_of_12_bit_files_names_other_scales(train_on):
    preprocessing = train_on(lambda number: tiff(noise(number, 0, 4096))).preprocessing
    values = noise(99, 0, 4096)
    for alike in (values, values // 2, values.astype(np.float32)):
        assert load_image(alike, preprocessing).unlike is None
    for other in (values * 16, values // 16, values / 4095, values + 30_000, values.astype("u1")):
        assert "training files" in load_image(other, preprocessing).unlike


def test_an_old_bundle_keeps_its_scaling_and_names_what_comes_out_black():
    values = noise(0, 0, 5000, (40, 30))
    resized = Image.fromarray(values.astype(np.float32)).resize((16, 16), Image.Resampling.BICUBIC)
    picture = load_image(tiff(values), OLD_BUNDLE)
    assert np.array_equal(
        picture.pixels[..., 2], np.rint(np.asarray(resized) * (255 / 4095)).clip(0, 255)
    )
    assert picture.unlike is None
    assert "4095 for white" in load_image(values / 5000, OLD_BUNDLE).unlike


def test_held_out_files_do_not_move_the_window_and_are_named(run, put):
    for number, folder in enumerate(["train/a", "train/b", "val/a", "val/b", "test/a"]):
        put(f"{folder}/0.png", noise(number, 0, 4096))
    before = run().files
    put("test/b/0.png", noise(9, 0, 65536))
    after = run()
    assert all(after.files[name] == before[name] for name in ["dataset.json", "contact_sheet.jpg"])
    [reasons] = [finding.reasons for finding in after.findings if finding.code == "unlike_files"]
    assert reasons["test/b/0.png"].startswith("its values run")


@pytest.mark.parametrize(
    ("window", "fault"), [([0, 900], "mostly clipped"), ([0, 1e6], "nearly constant")]
)
def test_a_window_that_loses_the_pictures_is_a_finding(train_on, window, fault):
    (finding,) = train_on(lambda n: tiff(noise(n, 0, 4096)), window=window).findings
    assert (finding.code, finding.fault, len(finding.ids)) == ("flat_pictures", fault, 12)


def test_the_contact_sheet_has_a_row_for_each_class(run, put):
    for number in range(5):
        put(f"green/{number}.png", np.full((8, 8, 3), [0, 200 + number, 0], np.uint8))
        put(f"قرمز/{number}.png", np.full((8, 8, 3), [200 + number, 0, 0], np.uint8))
    run()
    with Image.open(paths.PREPARED / "contact_sheet.jpg") as sheet:
        rows = [sheet.getpixel((60, sheet.height * quarter // 4)) for quarter in (1, 3)]
    assert np.abs(np.array(rows) - [[0, 202, 0], [202, 0, 0]]).max() < 10


@pytest.mark.parametrize("data", [{"bands": [1, 2]}, {"bands": [0]}, {"window": [5, 5]}])
def test_bad_settings_say_what_they_accept(run, data):
    with pytest.raises(CalituneError, match=r"it accepts .*(one or three|low below high)"):
        run(**data)


def ct(stored, **tags):
    return dicom(stored, bits=12, Modality="CT", RescaleSlope=1, RescaleIntercept=-1024, **tags)


@pytest.mark.parametrize("window", ["auto", [-160, 240]])
def test_a_model_of_ct_refers_stored_values_and_takes_hounsfield_units(train_on, window):
    preprocessing = train_on(
        lambda number: ct(noise(number, 0, 2000)), ".dcm", window=window
    ).preprocessing
    content = ct(noise(99, 0, 2000))
    data = pydicom.dcmread(io.BytesIO(content))
    stored = data.pixel_array
    for form in (stored, stored.astype("i2"), stored / 1, bytes(imagecodecs.png_encode(stored))):
        assert "not known to be in Hounsfield units" in load_image(form, preprocessing).unlike
    assert "it is 12-bit DICOM" in load_image(dicom(stored, bits=12), preprocessing).unlike
    rescaled = load_image(apply_modality_lut(stored, data), preprocessing)
    assert rescaled.unlike is None and "Hounsfield" in rescaled.converted
    assert np.array_equal(rescaled.pixels, load_image(content, preprocessing).pixels)


@pytest.mark.parametrize("window", ["auto", "bits", [0, 4095]])
def test_dicom_of_another_depth_is_referred(train_on, window):
    def make(number, bits=12):
        return dicom(noise(number, 0, 2**bits), bits=bits)

    preprocessing = train_on(make, ".dcm", window=window).preprocessing
    for known in (preprocessing, OLD_BUNDLE):
        referred = [bits for bits in range(9, 17) if load_image(make(99, bits), known).unlike]
        assert referred == [9, 10, 11, 13, 14, 15, 16]
    assert (
        "10-bit DICOM, and the training files are 12-bit"
        in load_image(make(0, 10), preprocessing).unlike
    )
    assert "give the DICOM file" in load_image(noise(0, 0, 4096), preprocessing).unlike


@pytest.mark.parametrize("window", ["auto", "bits", [0, 4095]])
@pytest.mark.parametrize(("bits", "dtype"), [(16, "u2"), (13, "u2"), (16, "i2")])
@pytest.mark.parametrize("inverted", [0, 6])
def test_monochrome1_is_inverted_after_the_window(train_on, window, bits, dtype, inverted):
    def make(number):
        values = noise(number, 0, 4096, dtype=dtype)
        return dicom(values, "MONOCHROME1" if number < inverted else "MONOCHROME2", bits)

    result = train_on(make, ".dcm", window=window)
    values = noise(99, 0, 4096, dtype=dtype)
    picture = load_image(dicom(values, "MONOCHROME1", bits), result.preprocessing)
    assert picture.unlike is None and result.codes == []
    assert np.abs(picture.pixels[..., 0] - (255 - values / 4095 * 255)).max() < 4
    assert all(np.ptp(pixels) > 240 for pixels in result.stores["train"].images)


@pytest.mark.parametrize("low", [0, 61440])  # beside MONOCHROME2 files, and without any
def test_an_old_bundle_of_monochrome1_files_gets_the_pictures_that_it_trained_on(low):
    levels = {"windows": [[low, 65535]] * 3, "darkest": low, "brightest": 65535}
    preprocessing = Preprocessing(
        size=16,
        fit="squash",
        revision=1,
        levels={"16-bit DICOM": levels | {"least_contrast": 4000}},
    )
    values = noise(0, 0, 4096)
    picture = load_image(dicom(values, "MONOCHROME1"), preprocessing)
    expected = (65535 - values - low) / (65535 - low) * 255
    assert picture.unlike is None and np.abs(picture.pixels[..., 0] - expected).max() <= 0.51


@pytest.mark.parametrize("tags", [{"Modality": "XA"}, {"Modality": "RF"}, {"Modality": "CR"}])
def test_an_angiogram_is_shown_without_its_modality_lut(train_on, tags):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [1024, 0, 16])
    intensities = np.geomspace(1, 65535, 1024).astype("<u2")
    table.add_new("LUTData", "OW", intensities.tobytes())

    def make(number):
        return dicom(noise(number, 0, 1024), bits=10, ModalityLUTSequence=[table], **tags)

    preprocessing, stored = (
        train_on(make, ".dcm", window=[0, 1023]).preprocessing,
        noise(0, 0, 1024),
    )
    looked_up = intensities[stored].clip(0, 1023)
    shown = looked_up if tags["Modality"] == "CR" else stored
    for record, values in [(preprocessing, shown), (preprocessing.replace(revision=1), looked_up)]:
        assert np.abs(load_image(make(0), record).pixels[..., 0] - values / 1023 * 255).max() < 0.6


@pytest.mark.parametrize(
    "padding", [("SS", -3000, -2000), ("SS", -2000, -3000), ("US", 62536, 63536)]
)
def test_a_range_of_padding_stays_out_of_the_window(train_on, padding):
    def make(number):
        stored = noise(number, 0, 2000, dtype="i2")
        stored[:4] = noise(number, -3000, -2000, (4, 16), "i2")
        data = pydicom.dcmread(io.BytesIO(dicom(stored, RescaleSlope=1, RescaleIntercept=-1024)))
        data.add_new("PixelPaddingValue", padding[0], padding[1])
        data.add_new("PixelPaddingRangeLimit", padding[0], padding[2])
        data.save_as(file := io.BytesIO())
        return file.getvalue()

    preprocessing = train_on(make, ".dcm").preprocessing
    assert preprocessing.levels["16-bit DICOM"].windows[0] == pytest.approx((-1024, 976), abs=30)
    assert not load_image(make(0), preprocessing).pixels[:4].any()


@pytest.mark.parametrize("photometric", ["rgb", "minisblack", "palette"])
def test_nodata_is_black_at_8_bits_unless_the_model_learnt_otherwise(train_on, photometric):
    def make(number):
        values = noise(number, 1, 255, (16, 16, 3), "u1")
        values[:4], values[4, :, 1] = 255, 255  # row 4 is bright in one band, and no nodata
        options = {"photometric": photometric, "extratags": [(42113, "s", 0, "255")]}
        if photometric == "palette":
            options["colormap"] = noise(0, 256, 65536, (3, 256))
        return tiff(values if photometric == "rgb" else values[..., 0], **options)

    preprocessing = train_on(make).preprocessing
    whole = np.array(Image.open(io.BytesIO(make(0))).convert("RGB"))
    assert np.array_equal(load_image(make(0), preprocessing.replace(revision=1)).pixels, whole)
    whole[:4] = 0
    assert np.array_equal(load_image(make(0), preprocessing).pixels, whole)
