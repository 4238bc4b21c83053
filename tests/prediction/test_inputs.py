"""What a caller hands to `predict` is ours from that moment, at any number of threads."""

import io
import re
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageSequence

from calitune import CalituneError, Predictor
from calitune.prediction.inputs import count_images, gather

FRAMES = np.random.default_rng(0).integers(256, size=(40, 32, 32, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def predictor(made):
    return Predictor(made)


def encoded(frame):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "PNG")
    return file.getvalue()


def logs(predictions):
    return np.log([list(p.probabilities.values()) for p in predictions])


def pages_of_one_file(folder):
    first, *others = map(Image.fromarray, FRAMES)
    first.save(folder / "all.tif", save_all=True, append_images=others)
    with Image.open(folder / "all.tif") as pages:
        yield from ImageSequence.Iterator(pages)


def images_that_are_closed(folder):
    for frame in FRAMES:
        picture = Image.open(io.BytesIO(encoded(frame)))
        yield picture
        picture.close()


def one_array(folder):
    batch = np.empty_like(FRAMES[:4])
    for frames in np.split(FRAMES, 10):
        batch[:] = frames
        yield batch


def one_image_over_a_buffer(folder):
    buffer = np.full((32, 32, 4), 255, np.uint8)
    picture = Image.frombuffer("RGBA", (32, 32), buffer, "raw", "RGBA", 0, 1)
    for frame in FRAMES:
        buffer[..., :3] = frame
        yield picture


def one_buffer(folder):
    buffer = io.BytesIO()
    for frame in FRAMES:
        buffer.seek(0)
        buffer.write(encoded(frame))
        yield buffer


def one_file(folder):
    for number, frame in enumerate(FRAMES):
        (path := folder / "frame.png").write_bytes(encoded(frame))
        yield [path, folder, {"bytes": None, "path": str(path)}][number % 3]
        path.unlink()


@pytest.mark.parametrize("threads", [1, 2, 8])
@pytest.mark.parametrize(
    "camera",
    [
        pages_of_one_file,
        images_that_are_closed,
        one_array,
        one_image_over_a_buffer,
        one_buffer,
        one_file,
    ],
)
def test_each_frame_gets_its_own_prediction(predictor, camera, threads, tmp_path, monkeypatch):
    expected = logs(predictor.predict(FRAMES))
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    np.testing.assert_allclose(logs(predictor.predict(camera(tmp_path))), expected, atol=1e-2)


@pytest.mark.parametrize("holder", [None, list, pd.Series])
def test_what_changes_after_the_call_does_not_reach_the_prediction(predictor, holder, tmp_path):
    content, path = encoded(FRAMES[0]), tmp_path / "a.png"
    path.write_bytes(content)
    array, buffer, picture = FRAMES[0].copy(), bytearray(content), Image.open(path)
    with path.open("rb") as file, io.BytesIO(content) as memory:
        images = [array, buffer, picture, file, memory, {"bytes": buffer, "path": "other.png"}]
        calls = [holder(images)] if holder else [*images, path]
        pending = [predictor.predict(given) for given in calls]
    array[:], buffer[:] = 0, b""
    picture.close()
    path.unlink()
    got = logs(prediction for each in pending for prediction in each)
    assert len(got) == (6 if holder else 7)
    np.testing.assert_allclose(got - logs(predictor.predict(FRAMES[0])), 0, atol=1e-3)


def test_what_cannot_be_taken_is_one_unreadable_row(predictor, calitune, made, tmp_path):
    closed_file, closed_image = io.BytesIO(), Image.new("L", (8, 8))
    closed_file.close()
    closed_image.close()
    cut = Image.open(io.BytesIO(encoded(FRAMES[0])[:500]))
    bad = ["x" * 300, "x" * 300 + ".npz", "a\0b", closed_file, closed_image, cut, {"path": None}]
    for holder in (list, iter):
        *unreadable, last = predictor.predict(holder([*bad, FRAMES[0]]))
        assert len(unreadable) == len(bad) and all(p.error for p in unreadable) and last.label
    (tmp_path / "a.png").write_bytes(encoded(FRAMES[0]))
    result = calitune("predict", made, bad[0], tmp_path / "a.png", "--out", tmp_path / "a.csv")
    assert "1 predicted, 1 unreadable" in result.stdout and "too long" in result.stderr
    with (tmp_path / "a.png").open() as text, pytest.raises(CalituneError, match="'rb'"):
        predictor.predict(text)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_the_rows_of_an_archive_are_numpys(tmp_path, save, order):
    images = np.asarray(FRAMES[:, :20].astype(">u2"), order=order)
    save(tmp_path / "a.npz", test_images=images[:0], val_images=images, train_images=images)
    rows = [image.source for image in gather(tmp_path / "a.npz")]
    assert np.array_equal(rows, [*images, *images])
    assert count_images([tmp_path / "a.npz", "gone.png"]) == 81


def test_an_archive_that_cannot_be_read_is_one_unreadable_row(predictor, tmp_path):
    np.save(content := io.BytesIO(), FRAMES)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("images.npy", content.getvalue()[:-9])
    (tmp_path / "b.npz").write_text("no archive")
    *whole, cut, other, last = predictor.predict(
        [tmp_path / "a.npz", tmp_path / "b.npz", FRAMES[0]]
    )
    assert len(whole) == 39 and last.label and count_images([tmp_path / "b.npz"]) == 1
    assert "not a whole .npz file: images ends early" in cut.error and other.error


def test_a_tensor_is_refused_with_a_conversion_that_works(predictor):
    batch = torch.from_numpy(FRAMES[:2]).permute(0, 3, 1, 2) / 255
    for given in (batch, batch[0], list(batch)):
        with pytest.raises(CalituneError, match="no tensor") as error:
            predictor.predict(given)
    conversion = re.search("`(tensor.*?)`", str(error.value))[1]
    assert np.array_equal(eval(conversion, {"tensor": batch}), FRAMES[:2])
    assert np.array_equal(eval(conversion, {"tensor": batch[0]}), FRAMES[0])


def test_large_arrays_on_disk_are_never_held_whole(calitune, made, predictor, tmp_path):
    images = np.zeros((100, 512, 512), np.uint8)
    np.savez_compressed(tmp_path / "a.npz", images=images)
    np.save(tmp_path / "a.npy", images)
    calitune("predict", made, tmp_path / "a.npz", "--out", tmp_path / "a.csv")  # the imports
    tracemalloc.start()
    result = calitune("predict", made, tmp_path / "a.npz", "--out", tmp_path / "a.csv")
    mapped = list(predictor.predict(np.load(tmp_path / "a.npy", mmap_mode="r")))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "100 predicted" in result.stdout and len(mapped) == 100
    assert peak < images.nbytes / 3
