import os

import pytest

from calitune.core.errors import CalituneError
from calitune.dataset.pixels.images import shape_of
from calitune.prediction.inputs import gather


def test_junk_is_neither_class_nor_image_and_the_rest_is_reported(run, fill, put, source):
    fill("cat", "dog", ".ipynb_checkpoints", "__MACOSX/cat", "cat/.ipynb_checkpoints")
    put("cat/._0.png")
    put("preview.png")
    for name in [".DS_Store", "cat/Thumbs.db", "README", "dog/README.md", "dog/clip.mov"]:
        (source / name).touch()
    result = run()
    assert result.info.classes == ["cat", "dog"]
    assert len(result.manifest) == 10
    assert result.census["skipped"] == [
        {"id": "dog/clip.mov", "reason": "not a known image extension"},
    ]


@pytest.mark.parametrize(
    "folders",
    [
        ("train", "val", "test"),
        ("Training", "Validation", "Testing"),
        ("TrainingData", "valset", "TestData"),
        ("archive/data/train", "archive/data/valid", "archive/data/test"),
        ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
    ],
)
def test_the_users_splits_are_kept(run, fill, folders):
    expected = {}
    for folder, split in zip(folders, ["train", "val", "test"], strict=True):
        for label in ["cat", "dog"]:
            fill(f"{folder}/{label}", count=1)
            expected[f"{folder}/{label}/0.png"] = (label, split)
    assert run().manifest == expected


def test_a_class_missing_from_one_split_shifts_no_index(run, fill):
    fill("train/ant", "train/bee", "train/cow", "test/ant", "test/cow")
    result = run()
    assert result.stores["test"].targets.tolist() == [0] * 5 + [2] * 5
    assert result.census["counts"] == {"train": [4, 4, 4], "val": [1, 1, 1], "test": [5, 0, 5]}


def test_an_unlabelled_test_folder_is_skipped_and_replaced(run, fill, capsys):
    fill("train/cat", "train/dog", "test")
    census = run(held_out="exact").census
    assert census["counts"] == {"train": [3, 3], "val": [1, 1], "test": [1, 1]}
    assert [row["id"] for row in census["skipped"]] == [f"test/{n}.png" for n in range(5)]
    assert "Took val and test out of train" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        (["bus", "train"], ["bus", "train"]),
        (["not valid", "valid"], ["not valid", "valid"]),
        (["archive/cat", "archive/dog"], ["cat", "dog"]),
        (["cat/ward 1", "cat/ward 2", "dog"], ["cat", "dog"]),
        (["1", "10", "2"], ["1", "2", "10"]),
        (["cat", "cat ", "caf\u00e9", "cafe\u0301"], ["café", "cat"]),
    ],
)
def test_class_folders_are_found_tidied_and_ordered(run, fill, folders, classes):
    fill(*folders)
    assert run().info.classes == classes


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ([], "my images holds no images"),
        (["."], "no class folders .* set data.table"),
        (["train", "test"], "no class folders"),
        (["cat"], "one class only, 'cat'"),
        (["train/Cat", "train/dog", "test/cat"], "differ only in case: 'Cat' and 'cat'"),
        (["train/cat", "train/dog", "test/cow"], "no training image has the class 'cow'"),
        (["train_images/cat", "train_masks/cat"], "more than one folder for a split"),
    ],
)
def test_layouts_that_cannot_train_are_refused(run, fill, folders, message):
    fill(*folders)
    with pytest.raises(CalituneError, match=message):
        run()


def test_a_linked_folder_is_read_with_a_warning(run, fill, source):
    fill("cat", "../elsewhere")
    (source / "dog").symlink_to(source.parent / "elsewhere")
    result = run()
    assert result.info.classes == ["cat", "dog"]
    (finding,) = result.findings
    assert (finding.code, finding.folders) == ("linked_folders", ["dog"])


def test_val_can_be_the_held_out_set(run, fill):
    fill("train/cat", "train/dog", "val/cat", "val/dog")
    result = run(held_out="val")
    assert result.census["counts"] == {"train": [4, 4], "val": [1, 1], "test": [5, 5]}
    assert all(id.startswith("val/") for id in result.stores["test"].ids)
    assert result.info.folds == 3
    fill("test/cat")
    with pytest.raises(CalituneError, match="train and val and no test"):
        run(held_out="val")


def test_a_folder_that_cannot_be_read_is_named(run, fill, source, monkeypatch):
    fill("cat", "dog", "closed")
    scandir = os.scandir

    def refusing(path):  # permissions do not stop root, who runs the tests in containers
        if str(path).endswith("closed"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    with pytest.raises(CalituneError, match="cannot be read: closed/"):
        run()
    assert [row["id"] for row in run(skip_unreadable=True).census["skipped"]] == ["closed/"]
    assert run(exclude=["closed"]).info.classes == ["cat", "dog"]

    to_predict = dict(gather(source))
    assert len(to_predict) == 11
    with pytest.raises(CalituneError, match="Permission denied"):
        shape_of(to_predict[str(source / "closed")])
