"""Folders that can be read in two ways, masks, and DICOM's patients."""

import numpy as np
import pytest

from calitune.core.errors import CalituneError
from calitune.dataset.params import DataParams
from calitune.dataset.sources.suggest import suggest_options
from calitune.reporting.findings import message_of
from tests.dataset.writers import dicom, noise


def findings(result):
    return {finding.code: finding for finding in result.findings}


@pytest.mark.parametrize(
    ("kept", "other", "reason"),
    [
        (["cat/images", "dog/images"], "cat/masks", "masks"),
        (["train/cat/images", "train/dog/images"], "test/images", "not in a class folder"),
        (["train/cat", "train/dog"], "not_train/cat", "outside"),
    ],
)
def test_folders_that_hold_no_class_are_left_out_and_counted(run, fill, kept, other, reason):
    fill(*kept, other)
    result = run()
    assert result.info.classes == ["cat", "dog"]
    assert len(result.manifest) == 10
    assert [row["id"] for row in result.census["skipped"]] == [f"{other}/{n}.png" for n in range(5)]
    assert reason in result.census["skipped"][0]["reason"]


@pytest.mark.parametrize("other", ["no_label", "Unlabeled_images"])
def test_a_folder_of_unlabelled_images_is_no_class(run, fill, other):
    fill("cat", "dog", other)
    result = run()
    assert (result.info.classes, len(result.manifest)) == (["cat", "dog"], 10)
    assert result.census["choices"][1].startswith("Took 5 as unlabelled (in a folder of unlabelled")


def test_a_stated_layout_takes_names_as_they_are(run, fill):
    fill("label", "no_label")
    assert run(layout="class").info.classes == ["label", "no_label"]


def test_splits_below_the_classes_get_the_layout_that_keeps_them(run, fill, source):
    fill("set/cat/train", "set/cat/test", "set/dog/train", "set/dog/test")
    found = findings(run())["ambiguous_layout"]
    assert (found.sign, found.folders) == ("splits inside", ["test", "train"])
    assert "data.layout to any/class/split" in message_of(found)
    assert suggest_options(source, DataParams()) == [found]
    result = run(layout="any/class/split")
    assert all(("/test/" in id) == (split == "test") for id, (_, split) in result.manifest.items())
    assert findings(result) == findings(run(layout="any/class")) == {}


def test_classes_that_hold_the_same_folders_are_an_ambiguous_layout(run, fill):
    fill("north/cat", "north/dog", "south/cat", "south/dog")
    found = findings(run())["ambiguous_layout"]
    assert (found.sign, found.folders) == ("same folders inside", ["cat", "dog"])
    assert run(layout="any/class").info.classes == ["cat", "dog"]


def test_a_class_inside_another_is_named_and_can_be_excluded(run, fill, capsys):
    fill("cat", "dog", "cat/dog")
    found = findings(run())["ambiguous_layout"]
    assert (found.sign, found.folders) == ("class inside another", ["cat/dog"])
    result = run(exclude=["Cat/dog", "fox"])
    assert (len(result.manifest), findings(result)) == (10, {})
    assert "'fox' in data.exclude matches nothing" in capsys.readouterr().out


def test_a_folder_per_patient_is_not_an_ambiguous_layout(run, fill):
    fill("cat/ann", "cat/bo", "dog/cy", "dog/ann")
    assert findings(run()) == {}


def test_classes_named_after_splits_are_an_ambiguous_layout(run, fill):
    fill("cat_train", "cat_test", "dog_train", "dog_test")
    found = findings(run())["ambiguous_layout"]
    assert found.sign == "named as splits"
    assert found.folders == ["cat_test", "cat_train", "dog_test", "dog_train"]


@pytest.mark.parametrize("ink", [1, 255])
def test_masks_beside_their_images_are_named(run, fill, put, ink):
    fill("cat", "dog")
    for number in range(1, 5):
        put(f"cat/{number}_seg.png", np.tri(8, k=number, dtype=np.uint8) * ink)
    found = findings(run())["mask_like"]
    assert (found.images, found.examples) == (4, ["cat/1_seg.png"])
    result = run(exclude=["*_seg.png"])
    assert (len(result.manifest), len(result.census["skipped"]), findings(result)) == (10, 4, {})


def test_dicom_patients_are_groups_and_their_ids_are_written_nowhere(run, source, capsys):
    for number in range(40):
        path = source / "ab"[number % 2] / f"{number}.dcm"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(dicom(noise(number, 0, 999), PatientID=f"MRN{number % 10}"))
    ungrouped = run(group_by="none")
    overlap = findings(ungrouped)["group_overlap"]
    assert overlap.by == "patient" and "data.group_column: PatientID" in message_of(overlap)
    grouped = run(group_column="PatientID")
    splits = {(int(id[2:-4]) % 10, split) for id, (_, split) in grouped.manifest.items()}
    assert len(splits) == 10
    assert findings(grouped).keys() <= {"held_out_moved"}
    found = run()
    assert found.manifest == grouped.manifest
    assert "MRN" not in capsys.readouterr().out + message_of(overlap)
    for content in (c for each in (ungrouped, grouped, found) for c in each.files.values()):
        assert b"MRN0" not in content and "MRN0".encode("utf-32-le") not in content


def test_patients_need_dicom_files(run, fill):
    fill("a", "b")
    with pytest.raises(CalituneError, match="neither a table nor a DICOM file"):
        run(group_column="PatientID")


@pytest.mark.parametrize("table", [None, "t.csv"])
def test_roboflows_augmented_copies_stay_together(run, put, source, table):
    endings = [".jpg", "_jpg.rf.0a1b.jpg", "_jpg.rf.ff32.jpg", "_jpg.rf.0a1b_jpg.rf.77.jpg"]
    ids = [f"{'ab'[n % 2]}/leaf-{n}{ending}" for n in range(20) for ending in endings]
    for id in ids:
        put(id)
    (source / "t.csv").write_text("path,label\n" + "".join(f"{id},{id[0]}\n" for id in ids))
    result = run(table=table)
    places = set()
    for split, store in result.stores.items():
        folds = store.rows.get("fold", [None] * len(store.ids))
        rows = zip(store.ids, folds, strict=True)
        places |= {(ids.index(id) // 4, split, fold) for id, fold in rows}
    assert (len(places), result.info.folds) == (20, 3)
    assert "They form 20 groups of up to 4" in " ".join(result.census["choices"])


@pytest.mark.parametrize(
    ("classes", "is_named"),
    [("0 1 -1", True), ("cat dog -1.0", True), ("-1 1", False), ("-2 -1 0 1 2", False)],
)
def test_a_label_that_may_mean_no_label_is_named(run, fill, classes, is_named):
    fill(*classes.split())
    result = run()
    assert ("placeholder_label" in findings(result)) == is_named
    assert result.info.classes == sorted(classes.split())
