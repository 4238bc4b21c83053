"""The size that is stored, the size that the network sees, and the pixels of either."""

import io

import numpy as np
import pytest
from PIL import Image, ImageFilter

from calitune.core.dataset import Preprocessing
from calitune.core.errors import CalituneError
from calitune.dataset.entries import Entry
from calitune.dataset.params import DataParams
from calitune.dataset.pixels.images import load_image
from calitune.dataset.sizes import sizes_of
from tests.dataset.writers import noise


@pytest.mark.parametrize(
    ("shapes", "data", "seen", "stored"),
    [
        ([(1260, 500), (1240, 500), (1280, 500)], {}, (320, 128), (320, 128)),
        ([(1260, 500)], {"keep_shape": False}, (224, 224), (224, 224)),
        ([(100, 150)] * 9 + [(150, 100)], {}, (100, 150), (100, 150)),
        ([(100, 150), (150, 100)], {}, (100, 100), (100, 100)),
        ([(64, 2048)], {}, (32, 1024), (32, 1024)),
        ([(28, 28)], {}, (64, 64), (28, 28)),
        ([(20, 40), (24, 48)], {"image_size": [64, 128]}, (64, 128), (24, 48)),
        ([(20, 200)], {"image_size": 64}, (64, 64), (20, 64)),
        ([(20, 40)], {"image_size": 64, "fit": "pad"}, (64, 64), (40, 40)),
        ([(20, 40)], {"image_size": 64, "fit": "crop"}, (64, 64), (40, 40)),
    ],
    ids=str,
)
def test_one_shape_is_kept_and_nothing_is_stored_enlarged(shapes, data, seen, stored):
    entries = [Entry(str(n), np.zeros(shape, np.uint8), ()) for n, shape in enumerate(shapes)]
    sizes = sizes_of(entries, DataParams(**data))
    assert (sizes.input, sizes.stored) == (seen, stored)


def test_held_out_images_have_no_say_in_the_shape(run, put):
    for number, folder in enumerate(["train/a", "train/b", "val/a", "val/b"]):
        put(f"{folder}/0.png", noise(number, 0, 256, (48, 96), "u1"))
    for number in range(10):
        put(f"test/{'ab'[number % 2]}/{number}.png", noise(9 + number, 0, 256, (200, 60), "u1"))
    result = run(image_size="auto")
    assert result.info.input_size == (48, 96)
    assert {store.images.shape[1:] for store in result.stores.values()} == {(48, 96, 3)}


def jpeg(height, width):
    picture = Image.fromarray(noise(0, 0, 256, (height // 8, width // 8, 3), "u1"))
    picture = picture.resize((width, height)).filter(ImageFilter.SHARPEN)
    picture.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("own", "size", "largest_error"),
    [((384, 512), 64, 0), ((1260, 500), (320, 128), 0), ((1536, 2048), 128, 2)],
)
def test_a_jpeg_gives_the_same_picture_as_a_file_and_as_a_pillow_image(
    tmp_path, own, size, largest_error
):
    (path := tmp_path / "a.jpg").write_bytes(jpeg(*own))
    preprocessing = Preprocessing(size=size, fit="squash")
    with Image.open(path) as opened:
        from_file, from_image = (load_image(each, preprocessing).pixels for each in (path, opened))
    assert np.abs(from_file.astype(int) - from_image).max() <= largest_error


def test_a_jpeg_that_is_decoded_smaller_keeps_its_own_shape():
    assert load_image(jpeg(1536, 2048), Preprocessing(size=64, fit="squash")).own == (1536, 2048)


def test_an_old_bundle_still_decodes_a_jpeg_at_a_reduced_size():
    content, old = jpeg(384, 512), Preprocessing(size=64, fit="squash", revision=2)
    picture = Image.open(io.BytesIO(content))
    picture.draft(None, (64, 64))
    pixels = load_image(content, old).pixels
    assert np.array_equal(pixels, picture.resize((64, 64), Image.Resampling.BICUBIC))
    assert not np.array_equal(pixels, load_image(content, old.replace(revision=3)).pixels)


@pytest.mark.parametrize(
    ("shape", "axis", "trained_on"),
    [
        ((32, 32, 200), 2, []),
        ((200, 32, 32), 0, []),
        ((13, 40, 60), 0, []),
        ((40, 60, 13), 2, []),
        ((20, 30, 30), 2, [30]),
        ((20, 24, 30), 0, [20]),
        ((20, 24, 30), None, []),
        ((32, 32, 32), None, [32]),
    ],
    ids=str,
)
def test_an_arrays_bands_are_found_at_either_end_or_it_is_refused(shape, axis, trained_on):
    values = noise(0, 0, 256, shape, "u1")
    expected = np.moveaxis(values, axis or 0, 2)[..., [4, 0, 2]]
    preprocessing = Preprocessing(
        size=expected.shape[:2], fit="squash", bands=[5, 1, 3], band_counts=trained_on
    )
    if axis is None:
        with pytest.raises(CalituneError, match="bands first or last"):
            load_image(values, preprocessing)
    else:
        assert np.array_equal(load_image(values, preprocessing).pixels, expected)
