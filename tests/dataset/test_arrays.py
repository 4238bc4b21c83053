import tracemalloc

import numpy as np
import pytest

from calitune.core.errors import CalituneError
from calitune.dataset.params import DataParams
from calitune.dataset.prepare import prepare
from calitune.dataset.sources.arrays import images_in

PIXELS = np.random.default_rng(0).integers(0, 256, (36, 16, 16, 3), dtype=np.uint8)
GREY = PIXELS[..., :1].repeat(3, axis=3)
LABELS = np.arange(36) % 12


@pytest.fixture
def run_arrays(run):
    def run_arrays(**arrays):
        np.savez_compressed("set.npz", **arrays)
        return run(source="set.npz")

    return run_arrays


def test_an_empty_label_is_no_class(run_arrays):
    result = run_arrays(images=PIXELS, labels=["cat", "dog", ""] * 12)
    assert result.info.classes == ["cat", "dog"]
    assert result.census["choices"][1].startswith("Took 12 as unlabelled")


def test_medmnist_keeps_its_splits_and_its_class_numbers(run_arrays):
    parts = {"test": slice(30, 36), "val": slice(24, 30), "train": slice(24)}
    result = run_arrays(
        **{f"{split}_images": PIXELS[rows] for split, rows in parts.items()},
        **{f"{split}_labels": LABELS[rows, None] for split, rows in parts.items()},
    )
    for split, rows in parts.items():
        store = result.stores[split]
        assert np.array_equal(store.images, PIXELS[rows])
        assert np.array_equal(store.targets, LABELS[rows])
        assert np.array_equal(store.ids.astype(int), np.arange(36)[rows])


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        (PIXELS[..., 0], GREY),
        (PIXELS[..., :1], GREY),
        (PIXELS.transpose(0, 3, 1, 2), PIXELS),
        (np.asfortranarray(PIXELS), PIXELS),
        (PIXELS / 255, PIXELS),
        (PIXELS.astype(np.int64), PIXELS),
        (PIXELS.astype(np.uint16) * 257, PIXELS),
    ],
)
def test_every_layout_and_type_gives_the_same_pictures(run_arrays, images, expected):
    for store in run_arrays(images=images, labels=LABELS).stores.values():
        assert np.array_equal(store.images, expected[store.ids.astype(int)])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": PIXELS}, "It holds pictures"),
        ({"train_images": PIXELS}, "no train_labels"),
        ({"x_train": PIXELS, "y_train": LABELS[1:]}, "36 rows and y_train 35"),
        ({"images": PIXELS, "labels": np.eye(36) * 2}, "of labels holds 2.0"),
        ({"images": PIXELS, "labels": LABELS / 2}, "row 1 of labels is 0.5"),
        ({"images": PIXELS, "labels": LABELS.astype(object)}, "not an array of numbers or text"),
        ({"images": np.zeros((36, 8, 8, 8)), "labels": LABELS}, "Volumes are not supported"),
        ({"images": np.zeros((10_001, 1, 1)), "labels": np.arange(10_001)}, "limit of 10,000"),
    ],
)
def test_arrays_that_cannot_train_are_refused(run_arrays, arrays, message):
    with pytest.raises(CalituneError, match=message):
        run_arrays(**arrays)


def test_a_cut_off_download_is_refused(run, tmp_path):
    np.savez("set.npz", images=PIXELS, labels=LABELS)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "set.npz").read_bytes()[:5000])
    with pytest.raises(CalituneError, match=r"not a whole \.npz file"):
        run(source="cut.npz")


def test_the_images_are_never_in_memory_together(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    images = np.random.default_rng(0).integers(0, 256, (200, 320, 320, 3), dtype=np.uint8)
    np.savez(tmp_path / "set.npz", images=images, labels=np.arange(200) % 2)
    tracemalloc.start()
    prepare(DataParams(source=str(tmp_path / "set.npz"), image_size=320), tmp_path / "out")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < images.nbytes / 4


def test_numbered_classes_take_names_from_the_file_or_the_parameter(run, run_arrays):
    result = run_arrays(images=PIXELS, labels=LABELS % 3, classes=["owl", "cat", "dog"])
    assert result.info.classes == ["owl", "cat", "dog"]
    train = result.stores["train"]
    assert np.array_equal(train.targets, train.ids.astype(int) % 3)
    assert run(source="set.npz", class_names=["z", "y", "x"]).info.classes == ["z", "y", "x"]
    with pytest.raises(CalituneError, match="0 to 1, and the source also has '2'"):
        run(source="set.npz", class_names=["z", "y"])


def test_images_without_labels_have_the_ids_that_training_gives(tmp_path):
    np.savez(tmp_path / "set.npz", test_images=PIXELS[30:], train_images=PIXELS[:30])
    ids, images = zip(*images_in(tmp_path / "set.npz"), strict=True)
    assert ids == tuple(map(str, range(36)))
    assert np.array_equal(images, PIXELS)


def test_two_arrays_for_one_split_are_not_merged_or_dropped(run_arrays):
    arrays = {f"{name}_images": PIXELS for name in ["train", "test", "external_test"]}
    arrays |= {name.replace("images", "labels"): LABELS for name in arrays}
    with pytest.raises(CalituneError, match="test_images, external_test_images"):
        run_arrays(**arrays)


def test_bands_are_picked_from_arrays_too(run):
    np.savez("set.npz", images=np.concatenate([GREY, PIXELS], axis=3), labels=LABELS)
    for store in run(source="set.npz", bands=[4, 5, 6]).stores.values():
        assert np.array_equal(store.images, PIXELS[store.ids.astype(int)])
