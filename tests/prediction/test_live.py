"""One image at a time, and a generator's frames as they come. The clock is the test's own."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from calitune import CalituneError, Predictor
from calitune.prediction import live
from calitune.prediction.on_torch import TorchEngine


@pytest.fixture(scope="module")
def predictor(made):
    return Predictor(made)


@pytest.fixture(scope="module")
def clock():
    clock = SimpleNamespace(now=0.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(live, "perf_counter", lambda: clock.now)
        yield clock


@pytest.fixture
def batches(monkeypatch):
    """The size of each batch that the model is given."""
    sizes, score = [], TorchEngine.score

    def counting(engine, pictures):
        sizes.append(len(pictures))
        return score(engine, pictures)

    monkeypatch.setattr(TorchEngine, "score", counting)
    return sizes


def test_predict_one_gives_what_predict_gives(predictor, noise, tmp_path):
    Image.fromarray(noise[0]).save(path := tmp_path / "a.png")
    for image in (noise[0], noise[:1], path, path.read_bytes(), Image.fromarray(noise[0]), b"?"):
        assert [predictor.predict_one(image)] == list(predictor.predict(image))
    assert predictor.predict_one(b"?").error == "not a known image format"
    assert predictor.predict_one(path, heatmaps=True).heatmap.dtype == np.uint8


def test_predict_one_refuses_any_other_number_of_images(predictor, noise, site, tmp_path):
    for images, words in [(noise, "several"), (site, "several"), (tmp_path, "none")]:
        with pytest.raises(CalituneError, match=f"was given {words}"):
            predictor.predict_one(images)


@pytest.mark.parametrize("threads", [1, 4])
def test_a_camera_is_answered_frame_by_frame_on_its_own_thread(
    predictor, noise, clock, threads, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    answers = []

    def camera():
        for number in range(50):
            assert len(answers) == number and threading.current_thread() is threading.main_thread()
            clock.now += 0 if number % 5 else 0.1  # its buffer holds four frames
            yield noise[number % 20]

    for prediction in predictor.predict(camera()):
        answers.append(prediction.path)
    assert answers == [f"#{number}" for number in range(50)]


def test_a_folder_and_a_quick_generator_are_batched(predictor, site, clock, batches):
    paths = [each.path for each in predictor.predict(site)]
    assert batches == [256, 144]
    batches.clear()
    assert [each.path for each in predictor.predict(iter(paths))] == paths
    assert batches == [1] * (live.STREAK - 1) + [256, 145 - live.STREAK]


@given(st.lists(st.integers(0, 2 * live.STREAK), max_size=5))
def test_runs_keep_every_item_and_end_at_each_wait(clock, bursts):
    waits = [wait for quick in bursts for wait in [0] * quick + [1]]

    def source():
        for number, wait in enumerate(waits):
            clock.now += wait
            yield number

    runs = []
    for run in live.runs_of(source()):
        runs.append(list(run))
        clock.now += 1  # the model's time is not the source's
    assert [number for run in runs for number in run] == list(range(len(waits)))
    assert not any(waits[number] for run in runs for number in run[:-1])
    assert sum(len(run) > 1 for run in runs) == sum(quick >= live.STREAK for quick in bursts)
