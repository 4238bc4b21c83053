"""Folders and files that a source holds and calitune does not use are named, with what to set."""

import json
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest

from calitune.core.errors import CalituneError
from calitune.dataset import facts
from calitune.dataset.params import DataParams
from calitune.dataset.sources.listing import list_source
from calitune.dataset.sources.suggest import suggest_options
from calitune.pipeline.params import apply_overrides

DAYS = [f"images/{day}/shot {day[0]}{n}.png" for day in ("monday", "tuesday") for n in range(6)]
NAMES = [file.rpartition("/")[2] for file in DAYS]
STATES = ["whole", "broken"] * 6


@pytest.fixture
def listed(source):
    def listed(**data):
        return list_source(DataParams(source=str(source), **data), source.parent)

    return listed


def findings(listing):
    return [*listing.findings, *listing.unused]


def options_in(lines):
    [line] = [line for line in lines if line.startswith("  -S")]
    return apply_overrides({}, shlex.split(line)[1::2])["data"]


def as_csv(**columns):
    return pd.DataFrame(columns).to_csv(index=False)


UNREADABLE = {
    "annotations.xml": "".join(f'<image name="{file}"><tag label="x"/></image>' for file in DAYS),
    "coco.json": json.dumps({"images": [{"file_name": name} for name in NAMES]}),
    "fiftyone.json": json.dumps({"labels": {name[:-4]: 0 for name in NAMES}}),
    "export.weird": "\n".join(f"{name}\tx" for name in NAMES).encode("utf-16"),
    "voc/shot m0.xml": "<annotation/>",
    "images/monday/shot m1.txt": "0 0.5 0.5 0.1 0.1",
    "sheet.ods": "PK",
    "imagelabels.bin": "\0",
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_file_that_may_hold_the_labels_is_named_whatever_its_format(
    put, source, listed, run, name
):
    for file in DAYS:
        put(file)
    (source / name).parent.mkdir(exist_ok=True)
    content = UNREADABLE[name]
    (source / name).write_bytes(content.encode() if isinstance(content, str) else content)
    assert facts.UnreadLabels(files=[name]) in findings(listed())
    assert facts.UnreadLabels(files=[name]) in suggest_options(source, DataParams())
    assert findings(listed(exclude=[name])) == []

    for file in (source / "images/tuesday").iterdir():
        file.rename(source / "images/monday" / file.name)
    with pytest.raises(
        CalituneError, match=f"(?s)one class only.*may be in {name}.*path and label"
    ):
        run()


def test_notes_and_tables_that_agree_with_the_folders_are_not_named(put, source, listed):
    for file in DAYS:
        put(file)
    for name in ["README.md", "LICENSE.txt", "SHA256SUMS", "files.txt", "get.sh"]:
        (source / name).write_text("\n".join(DAYS))
    (source / "labels.txt").write_text("monday\ntuesday\n")
    (source / "t.csv").write_text(as_csv(path=DAYS, label=[0] * 6 + [1] * 6))
    assert findings(listed()) == []
    (source / "t.csv").write_text(as_csv(path=DAYS, label=[0] * 7 + [1] * 5))
    assert findings(listed()) == [facts.UnreadLabels(files=["t.csv"], options=[{"table": "t.csv"}])]
    assert findings(listed(layout="any/class")) == []


def test_a_second_batch_is_named_by_its_table_and_its_folder(put, source, listed):
    for file in DAYS:
        put(file)
    (source / "a.csv").write_text(as_csv(path=DAYS[:6], label=STATES[:6]))
    (source / "b.csv").write_text(as_csv(path=DAYS[6:], label=STATES[6:]))
    folder, table = findings(listed(table="a.csv"))
    assert folder == facts.UnusedFolders(cause="no row", folders=["images/tuesday"], files=6)
    both = listed(**table.options[0])
    assert (table.files, len(both.entries), findings(both)) == (["b.csv"], 12, [])
    put("masks/monday/0.png")
    assert [found.cause for found in findings(listed(**table.options[0]))] == ["masks"]


def test_groups_in_another_table_are_named_only_if_none_were_found(put, source, listed):
    for file in DAYS:
        put(file)
    patients = [f"p{n // 2}" for n in range(12)]
    (source / "t.csv").write_text(as_csv(path=DAYS, label=STATES))
    (source / "old.csv").write_text(as_csv(path=DAYS, label=STATES, patient=patients))
    assert [(f.code, f.tables) for f in findings(listed(table="t.csv"))] == [
        ("unused_groups", ["old.csv"])
    ]
    assert findings(listed(table="t.csv", group_by=r"(\w\d)\.")) == []
    shutil.copy(source / "old.csv", source / "t.csv")
    assert findings(listed(table="t.csv")) == []


def test_a_class_whose_name_says_no_label_is_named_with_the_layout_that_keeps_it(fill, run, source):
    fill("set/good", "set/crooked_label", "set/no_label")
    [found] = run().findings
    assert found == facts.FolderIsNoClass(folders=["set/no_label"], images=5, layout="any/class")
    assert run(layout=found.layout).info.classes == ["crooked_label", "good", "no_label"]
    assert run(unlabelled=str(source / "set/no_label")).findings == []
    with pytest.raises(CalituneError, match=r"no_label is a class, set data\.layout to any/class"):
        run(exclude=["crooked_label"])


@pytest.mark.parametrize(
    ("folder", "cause"),
    [
        ("train/cat/masks", "masks"),
        ("extra/cat", "outside the splits"),
        ("test", "no class"),
        ("train/fox", "unknown format"),
    ],
)
def test_every_folder_that_is_left_out_is_named(fill, source, listed, folder, cause):
    fill("train/cat", "train/dog", folder, count=2)
    if cause == "unknown format":
        for file in list((source / folder).iterdir()):
            file.rename(file.with_suffix(".cr2"))
    assert findings(listed()) == [facts.UnusedFolders(cause=cause, folders=[folder], files=2)]
    assert findings(listed(exclude=[folder])) == []


@pytest.mark.parametrize(
    "folders",
    [
        ["a/abbey", "a/alley", "b/bakery"],
        ["train/a/a320", "train/a/a380", "train/b/b747"],
        ["fruit/apple", "fruit/pear", "greens/leek"],
    ],
)
def test_classes_one_level_down_are_named(fill, listed, folders):
    fill(*folders, count=3)
    [found] = findings(listed())
    inner = [folder.rpartition("/")[2] for folder in folders]
    assert (found.sign, found.folders) == ("classes inside", sorted(inner))
    below = listed(layout=f"{found.layout.replace('class', 'any')}/class")
    assert [entry.label for entry in below.entries[::3]] == inner


@pytest.mark.parametrize("above", ["", "bottle/"])
def test_defects_that_are_only_in_test_get_the_options_that_pool_them(fill, run, source, above):
    folders = ["train/good", "test/good", "test/crack", "test/crack/masks", "ground_truth/crack"]
    fill(*(above + folder for folder in folders))
    with pytest.raises(CalituneError, match="no training image has the class 'crack'") as error:
        run()
    data = options_in(str(error.value).splitlines())
    assert data == options_in(map(str, suggest_options(source, DataParams())))
    assert {id.rpartition("/")[0] for id in run(**data).manifest} == {
        above + f for f in folders[:3]
    }


def test_a_tables_splits_can_be_pooled_too(put, run, source):
    for file in DAYS:
        put(file)
    splits = ["train", "test"] * 6
    (source / "t.csv").write_text(as_csv(path=DAYS, label=STATES, split=splits))
    with pytest.raises(CalituneError) as error:
        run(table="t.csv")
    assert len(run(table="t.csv", **options_in(str(error.value).splitlines())).manifest) == 12


def test_a_label_called_person_stays_a_label(put, source, listed):
    for file in DAYS:
        put(file)
    flags = {"person": [1, -1, 0, -1] * 3, "train": [1, -1, -1] * 4, "dog": [-1, 1] * 6}
    (source / "t.csv").write_text(as_csv(path=DAYS, **flags))
    listing = listed(**options_in(suggest_options(source, DataParams())))
    assert (listing.columns, listing.hints, findings(listing)) == (list(flags), [], [])
    assert not any(entry.unknown for entry in listing.entries)


def test_one_image_in_two_class_folders_has_both_labels_if_multi_label(fill, run, source):
    fill("sea", "boat", count=8)
    shutil.copy(source / "sea/0.png", source / "boat/harbour.png")
    assert "duplicates" in [finding.code for finding in run().findings]
    result = run(task="multi")
    assert (result.manifest["boat/harbour.png"][0], len(result.manifest)) == ("boat|sea", 16)
    assert "duplicates" not in [finding.code for finding in result.findings]
    fixed = run(task="multi", corrections=pd.DataFrame({"id": ["sea/0.png"], "new_label": ["sea"]}))
    assert fixed.manifest["boat/harbour.png"][0] == "sea"


def test_classes_that_are_numbered_from_1_take_names(put, source, listed):
    rows = [(name, n, k) for k, name in enumerate(["paper", "glass"], 1) for n in range(3)]
    for name, n, _ in rows:
        put(f"{name}/{name}{n}.png")
    (source / "list.txt").write_text("".join(f"{name}{n}.png {k}\n" for name, n, k in rows))
    assert "data.class_names to [paper,glass]" in listed(table="list.txt").choices[-1]
    entries = listed(table="list.txt", class_names=["paper", "glass"]).entries
    assert all(entry.id.startswith(f"{entry.label}/") for entry in entries)


def test_npy_files_are_pointed_to_npz(source, listed):
    np.save(source / "images.npy", np.zeros((2, 8, 8)))
    with pytest.raises(CalituneError, match=r"numpy\.savez"):
        listed()
    with pytest.raises(CalituneError, match=r"numpy\.savez"):
        list_source(DataParams(source=str(source / "images.npy")), source)
