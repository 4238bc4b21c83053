import shutil

import numpy as np
import pytest
from PIL import Image

from calitune.core import paths
from calitune.core.dataset import Preprocessing
from calitune.core.errors import CalituneError
from calitune.core.task import SingleLabel
from calitune.dataset.facts import Duplicates
from calitune.dataset.params import DataParams
from calitune.dataset.pixels.images import load_image
from calitune.dataset.prepare import read_labelled

OWN_SPLITS = [f"{split}/{label}" for split in ["train", "val", "test"] for label in ["a", "b"]]


def deep(level):
    return np.full((8, 8), level, np.uint16)


@pytest.mark.parametrize("fit", ["squash", "pad", "crop"])
def test_stores_hold_what_prediction_would_load(run, fill, put, source, fit):
    fill("a", "b")
    wide = np.random.default_rng(0).integers(0, 4096, (90, 200), dtype=np.uint16)
    put("a/photo.jpg", wide.astype(np.uint8))
    put("b/scan.png", wide)
    result = run(fit=fit)
    assert sum(map(len, result.stores.values())) == len(result.manifest) == 12
    for split, store in result.stores.items():
        assert store.groups is None
        for id, label, pixels in zip(store.ids, store.targets, store.images, strict=True):
            assert result.manifest[id] == (result.info.classes[label], split)
            assert np.array_equal(pixels, load_image(source / id, result.info.preprocessing).pixels)


def test_runs_are_identical_wherever_the_source_is_and_leave_it_alone(
    run, fill, source, monkeypatch
):
    fill("a", "b", count=10)
    before = {path: path.stat().st_mtime_ns for path in source.rglob("*")}
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    first = run().files
    assert {path: path.stat().st_mtime_ns for path in source.rglob("*")} == before
    assert not any(".partial" in name for name in first)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert run(source=str(source.rename("moved"))).files == first


@pytest.mark.parametrize("has_val", [True, False])
def test_held_out_images_and_labels_reach_no_other_file(run, fill, put, source, has_val):
    fill(*(folder for folder in OWN_SPLITS if has_val or "val" not in folder), side=70)
    before = run(image_size="auto").files
    (source / "test/a/0.png").rename(source / "test/b/was a.png")
    fill("test/a", count=30, side=100)
    put("test/a/bright.png", deep(900))
    for number in range(5):
        shutil.copy(source / f"train/a/{number}.png", source / f"test/b/{number}.png")
    after = run(image_size="auto").files
    changed = {name for name in before if before[name] != after[name]}
    assert changed == {"manifest.csv", "census.json", "test/images.npy", "test/rows.npz"}


@pytest.mark.parametrize(
    ("side", "most", "size"), [(8, 224, 64), (100, 224, 100), (230, 224, 224), (230, 128, 128)]
)
def test_auto_size_is_the_typical_short_side_within_bounds(
    run, fill, put, side, most, size, capsys
):
    fill("a", "b", side=side)
    put("a/odd.png", side=150)
    prepared = run(image_size="auto", max_auto_size=most)
    assert prepared.info.input_size == (size, size)
    stored = min(size, max(side, 150 * (prepared.manifest["a/odd.png"][1] == "train")))
    assert prepared.stores["val"].images.shape[1:] == (stored, stored, 3)  # never enlarged
    assert f"image_size: {size} (auto)" in capsys.readouterr().out


def test_auto_size_ignores_images_that_turn_out_unreadable(run, fill, put):
    fill(*OWN_SPLITS, count=1, side=70)
    for number in range(3):
        path = put(f"train/a/cut{number}.png", side=100)
        path.write_bytes(path.read_bytes()[:500])
    result = run(image_size="auto", skip_unreadable=True)
    assert result.stores["train"].images.shape == (2, 70, 70, 3)


def test_under_bits_one_white_level_serves_every_deep_image(run, put):
    for folder, level in zip(OWN_SPLITS, [4000, 1000, 2000, 500, 4095, 9000], strict=True):
        put(f"{folder}/scan.png", deep(level))
    result = run(window="bits")
    assert result.info.preprocessing.white == 4095
    greys = [store.images[:, 0, 0, 0].tolist() for store in result.stores.values()]
    assert greys == [[249, 62], [125, 31], [255, 255]]


def test_unreadable_files_are_all_named_or_else_counted(run, fill, source, capsys):
    fill("a", "b")
    (source / "a/empty.png").touch()
    (source / "b/cut.png").write_bytes((source / "b/0.png").read_bytes()[:100])
    with pytest.raises(CalituneError, match=r"(?s)a/empty.png: empty.*b/cut.png.*skip_unreadable"):
        run()
    assert not any(paths.PREPARED.iterdir())
    skipped = run(skip_unreadable=True).census["skipped"]
    assert [row["id"] for row in skipped] == ["a/empty.png", "b/cut.png"]
    assert "Skipped 1 (empty file): a/empty.png" in capsys.readouterr().out


@pytest.mark.parametrize("data", [{}, {"group_by": "none"}, {"split_by": "content"}])
def test_copies_in_another_format_share_a_split(run, fill, source, data):
    fill("a", "b", count=10)
    for number in range(10):
        with Image.open(source / f"a/{number}.png") as picture:
            picture.save(source / f"a/again {number}.bmp")
    result = run(**data)
    assert all(
        result.manifest[f"a/{n}.png"] == result.manifest[f"a/again {n}.bmp"] for n in range(10)
    )
    assert {finding.code for finding in result.findings} <= {"held_out_moved"}


def test_copies_across_the_users_splits_or_labels_are_named(run, fill, source):
    fill(*OWN_SPLITS, count=2)
    shutil.copy(source / "train/a/0.png", source / "test/a/leak.png")
    shutil.copy(source / "train/a/1.png", source / "train/b/twin.png")
    assert run().findings == [
        Duplicates(differ_in="split", copies=[["test/a/leak.png", "train/a/0.png"]]),
        Duplicates(differ_in="label", copies=[["train/a/1.png", "train/b/twin.png"]]),
    ]


def test_a_hundred_classes_print_on_one_screen(run, fill, capsys):
    fill(*(f"class {number}" for number in range(99)), count=3)
    fill("[red]big", count=20)
    run(split_by="name")
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert len(lines) <= 25
    assert lines[1] == "13 3 4 [red]big"
    assert "112 102 103 in all 100 classes" in lines


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", "does not exist"), ("set.zip", "Unpack"), (".", "holds the pipeline's own")],
)
def test_sources_of_the_wrong_kind_are_refused(run, tmp_path, name, message):
    (tmp_path / "set.zip").touch()
    with pytest.raises(CalituneError, match=message):
        run(source=name)


def test_a_carriage_return_in_a_name_stays_in_its_row(run, fill, put):
    fill("a", "b")
    put("a/x\r=1+1.png")
    assert "a/x\r=1+1.png" in run().manifest


def test_another_source_is_read_whole_under_a_models_classes(fill, source, tmp_path):
    fill("train/Dog", "test/owl", count=2)
    params, preprocessing = DataParams(source=str(source)), Preprocessing(size=16, fit="pad")
    split, census = read_labelled(
        params, preprocessing, SingleLabel(("owl", "cat", "dog")), tmp_path
    )
    assert split.targets.tolist() == [0, 0, 2, 2]
    assert census.counts == {"test": [2, 0, 2]}
    assert np.array_equal(split.images[3], load_image(source / split.ids[3], preprocessing).pixels)
    with pytest.raises(CalituneError, match="the class 'owl', which the model does not know"):
        read_labelled(params, preprocessing, SingleLabel(("cat", "dog")), tmp_path)


def test_the_census_warns_that_a_sources_training_images_are_scored_too(
    run, fill, source, tmp_path
):
    fill("train/a", "train/b", "test/a")
    info = run().info
    _, census = read_labelled(
        DataParams(source=str(source)), info.preprocessing, info.task, tmp_path
    )
    assert "also the source's 10 of train." in census.choices[0]
