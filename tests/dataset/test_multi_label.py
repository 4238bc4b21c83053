"""Multi-label data: every form of source, unknown cells, splits and corrections."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from calitune.core.errors import CalituneError
from calitune.core.task import task_named
from calitune.dataset.entries import Entry
from calitune.dataset.facts import UnlearnableLabels
from calitune.dataset.folds import assign_folds
from calitune.dataset.params import DataParams
from calitune.dataset.prepare import read_labelled
from calitune.dataset.splits import assign_splits
from tests.dataset.subjects import keyed

TAGS = ["car", "sea", "tree"]
FLAGS = np.array([[n % 2, n % 3 == 0, n % 5 == 0] for n in range(30)], np.int8)
NAMES = [f"{n}.png" for n in range(30)]
LISTS = [[tag for tag, flag in zip(TAGS, row, strict=True) if flag] for row in FLAGS]
MULTI = DataParams(task="multi", split_by="name")


@pytest.fixture
def run_columns(run, put, source):
    for name in NAMES:
        put(name)

    def run_columns(flags=FLAGS, **data):
        pd.DataFrame(flags, columns=TAGS).assign(path=NAMES).to_csv(source / "t.csv", index=False)
        return run(**{"table": "t.csv", "label_columns": TAGS[::-1]} | data)

    return run_columns


def targets(result):
    """In the source's order."""
    stores = result.stores.values()
    numbers = [int(id.removesuffix(".png")) for store in stores for id in store.ids]
    return np.concatenate([store.targets for store in stores])[np.argsort(numbers)]


@pytest.mark.parametrize("separator", ["|", " ", ", "])
def test_cells_and_columns_give_the_same_files(run, run_columns, source, separator, capsys):
    expected = run_columns()
    assert (expected.info.task_name, expected.info.classes) == ("multi", TAGS)
    assert np.array_equal(targets(expected), FLAGS) and targets(expected).dtype == np.int8
    assert [expected.manifest[name][0] for name in NAMES] == ["|".join(tags) for tags in LISTS]
    assert sum(expected.census["images"].values()) == 30
    assert np.sum([*expected.census["counts"].values()], axis=0).tolist() == [15, 10, 6]
    assert "8 images have none" in capsys.readouterr().out

    cells = [separator.join(tags[::-1]) for tags in LISTS]
    pd.DataFrame({"path": NAMES, "label": cells}).to_csv(source / "t.csv", index=False)
    assert run(table="t.csv", label_separator=separator).files == expected.files


def test_a_dataframe_may_hold_each_images_labels_as_a_list(run, run_columns, source):
    cells = [np.array(tags) if n % 2 else tags for n, tags in enumerate(LISTS)]
    frame = pd.DataFrame({"path": [source / name for name in NAMES], "label": cells})
    assert np.array_equal(targets(run(frame, task="multi")), FLAGS)


def test_a_label_matrix_is_multi_label_unless_it_is_one_hot(run):
    images = np.random.default_rng(0).integers(0, 256, (30, 8, 8), dtype=np.uint8)
    labels = FLAGS.astype(float)
    labels[0, 0], labels[1, 1] = np.nan, -1
    np.savez("set.npz", images=images, labels=labels, classes=["z", "y", "x"])
    result = run(source="set.npz")
    assert result.info.classes == ["z", "y", "x"]
    assert np.array_equal(targets(result), np.nan_to_num(labels, nan=-1))

    np.savez("set.npz", images=images, labels=np.eye(3)[np.arange(30) % 3])
    assert np.array_equal(targets(run(source="set.npz")), np.arange(30) % 3)
    assert targets(run(source="set.npz", task="multi")).shape == (30, 3)


@pytest.mark.parametrize(("meaning", "value"), [("left_out", -1), ("absent", 0), ("present", 1)])
def test_unknown_labels_says_what_a_blank_or_minus_1_means(run_columns, meaning, value, capsys):
    cells, expected = FLAGS.astype(float), FLAGS.copy()
    cells[::4, 0], cells[1::4, 1] = np.nan, -1
    expected[::4, 0] = expected[1::4, 1] = value
    assert np.array_equal(targets(run_columns(cells, unknown_labels=meaning)), expected)
    assert f"unknown_labels: {meaning}" in capsys.readouterr().out


def test_blanks_for_absent_are_not_taken_for_unknown_in_silence(run_columns):
    ticks = np.where(FLAGS, 1, np.nan)
    with pytest.raises(CalituneError, match=r"data\.unknown_labels to absent"):
        run_columns(ticks)
    ticks[:, :2] = FLAGS[:, :2]
    (finding,) = run_columns(ticks).findings
    assert finding == UnlearnableLabels(never="absent", labels=["tree"])


def test_a_label_of_one_image_trains_and_a_label_of_none_is_named(run_columns):
    for seed in range(8):
        result = run_columns(
            FLAGS * [1, 1, 0] + np.outer(np.arange(30) == 7, [0, 0, 1]), split_seed=seed
        )
        assert result.manifest["7.png"] == ("car|tree", "train")
        assert result.info.folds == 3
    result = run_columns(FLAGS * [1, 1, 0])
    assert result.info.classes == ["car", "sea"]
    assert result.findings[0] == UnlearnableLabels(never="present", labels=["tree"])


def test_a_correction_replaces_all_known_labels_and_moves_no_image(run_columns):
    cells, table = FLAGS.copy(), Path("corrections.csv")
    cells[1] = 1, -1, -1
    before = run_columns(cells)
    table.write_text(
        "id,new_label\n0.png,No label\n1.png,Tree | car\n2.png,sea\n15.png,tree|sea|car"
    )
    after = run_columns(cells, corrections=table)
    cells[:3] = [0, 0, 0], [1, -1, 1], [0, 1, 0]
    assert np.array_equal(targets(after), cells)
    assert [row["new"] for row in after.census["relabelled"]] == ["no label", "car|tree", "sea"]
    assert all(after.manifest[name][1] == before.manifest[name][1] for name in NAMES)
    for cell in ["", "car|boat"]:
        table.write_text(f"id,new_label\n0.png,{cell}\n")
        with pytest.raises(CalituneError, match=r"(?s)is no class.*'no label'"):
            run_columns(corrections=table)


def test_another_source_is_read_under_the_models_labels(run_columns, source, tmp_path):
    preprocessing = run_columns().info.preprocessing
    params = DataParams(source=str(source), table="t.csv", label_columns=TAGS)
    split, census = read_labelled(
        params, preprocessing, task_named("multi", ["Tree", "boat", "sea", "car"]), tmp_path
    )
    rows = [int(id.removesuffix(".png")) for id in split.ids]
    assert np.array_equal(split.targets, np.insert(FLAGS[rows, ::-1], 1, -1, axis=1))
    assert census.images["test"] == 30
    with pytest.raises(CalituneError, match="multi-label"):
        read_labelled(params, preprocessing, task_named("single", TAGS), tmp_path)


def scenes(count, seed, per_group=None):
    """Labels from common to rare, two of which nearly always come together."""
    shares = np.array([0.6, 0.3, 0.1, 0.1, 0.03, 0.01])
    draws = np.random.default_rng(seed).random((count, 6))
    draws[:, 3] = draws[:, 2] * np.where(draws[:, 3] < 0.5, 0.95, 1.05)
    groups = [per_group and f"g{n // per_group}" for n in range(count)]
    labels = [tuple(map(str, np.flatnonzero(row < shares))) for row in draws]
    return keyed([Entry(str(n), Path(), labels[n], None, groups[n]) for n in range(count)])


@pytest.mark.parametrize("per_group", [None, 3])
@pytest.mark.parametrize("seed", range(4))
def test_rare_labels_reach_every_split_and_fold_and_groups_stay_whole(seed, per_group):
    split = assign_splits(scenes(1500, seed, per_group), MULTI).entries
    entries = assign_folds(split, MULTI.model_copy(update={"folds": 5}), own_val=False).entries
    for label in "012345":
        having = [entry for entry in entries if label in entry.labels]
        assert 0.12 < np.mean([entry.split == "test" for entry in having]) < 0.28
        assert {entry.split for entry in having} == {"train", "val", "test"}
        assert {entry.fold for entry in having} == {None, *range(5)}
    sizes = np.bincount([entry.fold for entry in entries if entry.split != "test"])
    assert sizes.max() < 1.15 * sizes.min()
    places = defaultdict(set)
    for entry in entries:
        places[entry.group or entry.id].add((entry.split, entry.fold))
    assert all(len(found) == 1 for found in places.values())


@pytest.mark.parametrize("seed", range(10))
def test_added_images_move_nothing_between_train_and_test(seed):
    entries = scenes(1550, seed)
    before, after = (assign_splits(entries[:count], MULTI).entries for count in (1500, 1550))
    moves = [{old.split, new.split} for old, new in zip(before, after, strict=False)]
    assert {"train", "test"} not in moves
