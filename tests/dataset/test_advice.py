"""Advice works when it is followed: each layout's printed options give the manifest meant."""

import json
import re
import shlex

import pandas as pd
import pytest

from calitune.core.errors import CalituneError
from calitune.dataset.params import DataParams
from calitune.dataset.sources.suggest import suggest_options
from calitune.pipeline.params import apply_overrides
from calitune.reporting.findings import message_of

pytestmark = pytest.mark.slow

ROWS = range(24)
LABELS = ["red oak", "elm"] * 12
SPLITS = ["train"] * 12 + ["val"] * 6 + ["test"] * 6
FLAT = [f"images/tree {n}.png" for n in ROWS]
IN_SPLITS = [f"{split}/{n % 12}.png" for n, split in enumerate(SPLITS)]
PATIENTS = [f"p{n // 4}{n % 2}" for n in ROWS]
LAYOUTS = {}


def layout(files, splits=None, groups=None, labels=LABELS):
    """The function gives the text of each table. `splits` and `groups` are those to keep."""

    def register(tables):
        LAYOUTS[tables.__name__] = (tables, files, labels, splits, groups)

    return register


def csv(rows=slice(None), **columns):
    return pd.DataFrame(columns)[rows].to_csv(index=False)


def lines(form, files):
    rows = zip(files, LABELS, SPLITS, strict=True)
    return "".join(form.format(file=file, label=label, split=split) for file, label, split in rows)


def by_split(name, write):
    parts = {"train": slice(12), "val": slice(12, 18), "test": slice(18, 24)}
    return {name.format(split): write(rows) for split, rows in parts.items()}


def bare(files):
    return [file.rpartition("/")[2] for file in files]


@layout([f"train_images/{n}.png" for n in ROWS])
def kaggle():
    return {
        **{f"test_images/{n}.png": None for n in range(20, 28)},
        "sample_submission.csv": csv(image_id=[f"{n}.png" for n in range(20, 28)], label=0),
        "test.csv": csv(image_id=[f"{n}.png" for n in range(24, 28)], species="elm"),
        "train.csv": csv(image_id=[f"{n}.png" for n in ROWS], species=LABELS),
    }


@layout(IN_SPLITS, SPLITS)
def hugging_face():
    return by_split("{}/metadata.csv", lambda r: csv(r, file_name=bare(IN_SPLITS), label=LABELS))


@layout(IN_SPLITS, SPLITS)
def hugging_face_json_lines():
    frame = pd.DataFrame({"file_name": bare(IN_SPLITS), "kind": LABELS})
    return by_split("{}/metadata.jsonl", lambda r: frame[r].to_json(orient="records", lines=True))


@layout([f"train/{n}.png" for n in ROWS])
def hugging_face_with_no_labels_to_test_on():
    return {
        **{f"test/{n}.png": None for n in range(3)},
        "test/metadata.csv": csv(file_name=[f"{n}.png" for n in range(3)]),
        "train/metadata.csv": csv(file_name=[f"{n}.png" for n in ROWS], label=LABELS),
    }


@layout(FLAT)
def json_lines():
    return {"metadata.jsonl": lines('{{"file_name": "{file}", "label": "{label}"}}\n', FLAT)}


@layout(IN_SPLITS, SPLITS)
def a_table_for_each_split():
    return by_split("{}_labels.csv", lambda rows: csv(rows, image=bare(IN_SPLITS), dx=LABELS))


@layout(FLAT, SPLITS)
def a_list_for_each_split():
    rows = lines("{file} {label}\n", FLAT).splitlines(keepends=True)
    return by_split("{}.txt", lambda part: "".join(rows[part]))


@layout(FLAT, ["train or test"] * 18 + ["val"] * 6)
def fastai():
    return {"labels.csv": csv(fname=FLAT, labels=LABELS, is_valid=[n >= 18 for n in ROWS])}


@layout(FLAT, SPLITS)
def fastai_beside_a_test_table():
    marks = [split == "val" for split in SPLITS]
    return {
        "train.csv": csv(slice(18), path=FLAT, label=LABELS, is_valid=marks),
        "test.csv": csv(slice(18, 24), path=FLAT, label=LABELS),
    }


@layout(FLAT, SPLITS)
def splits_under_any_title():
    usage = [{"train": "Training", "val": "Validation", "test": "PrivateTest"}[s] for s in SPLITS]
    return {"labels.csv": csv(path=FLAT, label=LABELS, purpose=usage)}


@layout(IN_SPLITS, SPLITS)
def splits_in_the_paths():
    return {"labels.csv": csv(path=IN_SPLITS, label=LABELS)}


@layout(FLAT, groups=PATIENTS)
def patients():
    return {"labels.csv": csv(path=FLAT, label=LABELS, Patient=PATIENTS, patient_age=[*"123"] * 8)}


@layout(FOLDERS := [f"{label}/{n}.png" for n, label in enumerate(LABELS)], SPLITS)
def class_folders_beside_a_table_of_splits():
    return {"meta.csv": csv(file=FOLDERS, label=LABELS, subset=SPLITS)}


@layout(FLAT)
def spaces_and_no_header():
    return {"labels.txt": lines("{file}  {label}\n", FLAT)}


@layout(FLAT)
def spaces_and_a_header():
    return {"labels.txt": "file class\n" + lines("{file}  {label}\n", FLAT)}


@layout(FLAT)
def no_header():
    return {"labels.csv": lines("{label};{file}\n", FLAT)}


@layout(FLAT, SPLITS)
def google_automl():
    return {"labels.csv": lines("{split},gs://bucket/2020/{file},{label}\n", bare(FLAT))}


@layout([f"IMG {n:03} (1).jpg" for n in ROWS])
def label_studio_renames_uploads():
    stored = [f"/data/upload/1/{n:08x}-IMG_{n:03}_1.jpg" for n in ROWS]
    return {"export.csv": csv(id=ROWS, image=stored, choice=LABELS)}


@layout([f"cat{n}.jpg" for n in ROWS])
def label_studio_uploads_by_a_relative_path():
    tasks = [{"image": f"upload/1/{n:08x}-cat{n}.jpg", "choice": LABELS[n]} for n in ROWS]
    return {"export.json": json.dumps(tasks)}


@layout(FLAT)
def vgg_image_annotator():
    answers = [json.dumps({"tree": label}) for label in LABELS]
    return {
        "via.csv": csv(filename=bare(FLAT), file_attributes=answers, region_count=0, region_id=0)
    }


@layout(FLAT, labels=["1", "0"] * 12)
def vectors_after_the_path():
    return {"list.txt": "".join(f"{FLAT[n]} {n % 2} {1 - n % 2} 0\n" for n in ROWS)}


@pytest.fixture
def lay_out(source, put):
    def lay_out(name):
        tables, files, *_ = LAYOUTS[name]
        for file, text in (dict.fromkeys(files) | tables()).items():
            put(file) if text is None else (source / file).write_text(text)

    return lay_out


def options_in(text):
    """Each line of options, read as a shell and then `-S` would read it."""
    lines = [line for line in text.splitlines() if line.startswith("  -S")]
    return [apply_overrides({}, shlex.split(line)[1::2])["data"] for line in lines]


def init_advice(source):
    """The text that `calitune init` prints about the source."""
    found = suggest_options(source, DataParams())
    return "\n".join(each if isinstance(each, str) else message_of(each) for each in found)


def advice_in(result):
    """The first changes that each finding about something unused asks for."""
    changes = []
    for finding in result.findings:
        if finding.code in ("unused_splits", "unused_groups", "unread_labels"):
            sentence = re.search(r"To keep [^,]+, set (.+?)(\. If|\.$)", message_of(finding))[1]
            changes += [change.replace(" to ", "=") for change in sentence.split(" and ")]
    return apply_overrides({}, changes).get("data", {})


def followed(run, data):
    """Run, and do as the refusals and findings say."""
    for _ in range(3):
        try:
            result = run(**data)
        except CalituneError as error:
            [changes] = options_in(str(error))
        else:
            if not (changes := advice_in(result)):
                return result
        data = data | changes
    pytest.fail(f"the advice does not end: {data}")


@pytest.mark.parametrize("start", ["init", "nothing", "one table"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_following_the_advice_gives_the_manifest_meant(lay_out, run, source, name, start):
    tables, files, labels, splits, groups = LAYOUTS[name]
    lay_out(name)
    if start == "init":
        [data] = options_in(init_advice(source)) or [{}]
        result = run(**data)
        assert not advice_in(result)
    else:
        result = followed(run, {"table": [*tables()][-1]} if start == "one table" else {})
    assert {id: label for id, (label, _) in result.manifest.items()} == dict(
        zip(files, labels, strict=True)
    )
    found = [result.manifest[file][1] for file in files]
    assert all(split in meant for split, meant in zip(found, splits or found, strict=True))
    assert not groups or len(set(zip(groups, found, strict=True))) == len(set(groups))


def test_where_the_choice_is_open_each_option_is_listed_and_works(run, put, source):
    for file in FLAT:
        put(file)
    (source / "a.csv").write_text(csv(file=FLAT, colour=[*"rgb"] * 8, kind=LABELS))
    (source / "b.csv").write_text(csv(path=FLAT, label=[*"xy"] * 12))
    text = init_advice(source)
    assert "several ways" in text and "seem to fit" not in text
    classes = [run(**data).info.classes for data in options_in(text)]
    assert classes == [[*"bgr"], ["elm", "red oak"], [*"xy"]]


def test_a_table_is_not_taken_for_a_licence_by_its_name(put, source):
    for file in FLAT:
        put(file)
    (source / "license_plates.csv").write_text(csv(path=FLAT, label=LABELS))
    assert options_in(init_advice(source)) == [{"table": "license_plates.csv"}]


def test_images_in_no_row_are_counted(lay_out, run, capsys):
    lay_out("hugging_face")
    run(table="test/metadata.csv", path_column="file_name")
    assert "18 of the source's images are in no row of test/metadata.csv" in capsys.readouterr().out


@pytest.mark.parametrize("table", ["train.csv", "labels.csv"])
def test_another_splits_file_does_not_stand_in_for_a_missing_one(run, fill, source, table):
    fill("train_images", "test_images", count=24)
    (source / "train_images" / "20.png").unlink()
    columns = {"split": "train"} if table == "labels.csv" else {}
    (source / table).write_text(csv(path=[f"{n}.png" for n in ROWS], label=LABELS, **columns))
    with pytest.raises(CalituneError, match=r"line 22: '20\.png' matches no file"):
        run(table=table)
    manifest = run(table=table, skip_unreadable=True).manifest
    assert set(manifest) == {f"train_images/{n}.png" for n in ROWS if n != 20}


def test_a_joined_table_without_the_labels_columns_is_refused(run, put, source):
    for file in FLAT:
        put(file)
    (source / "train.csv").write_text(csv(slice(18), path=FLAT, a=[0, 1] * 12, b=[0, 1, 1] * 8))
    (source / "test.csv").write_text(csv(slice(18, 24), path=FLAT))
    with pytest.raises(CalituneError, match=r"test\.csv has no column 'a' or 'b'"):
        run(table=["train.csv", "test.csv"], label_columns=["a", "b"])


def test_a_joined_table_is_named_in_a_refusal(lay_out, run, source):
    lay_out("hugging_face")
    (source / "val" / "1.png").rename(source / "val" / "gone.png")
    with pytest.raises(CalituneError, match=r"line 3 of val/metadata\.csv: '1\.png' matches no"):
        run()


@pytest.mark.parametrize(
    ("columns", "code"),
    [
        ({"partition": [0, 0, 1, 2] * 6}, "unused_splits"),
        ({"where": [*SPLITS[:-1], "spare"]}, "unused_splits"),
        ({"is_val": [0, 0, 1, 0] * 6, "is_test": [0, 0, 0, 1] * 6}, "unused_splits"),
        ({"age_group": [*"123"] * 8, "lesion_type": [*"abc"] * 8, "class_id": [*"01"] * 12}, None),
        ({"vehicle": ["train", "bus", "car"] * 8, "patient_id": ROWS}, None),
    ],
)
def test_other_columns_are_named_and_move_no_image(run, put, source, columns, code):
    for file in FLAT:
        put(file)
    (source / "t.csv").write_text(csv(path=FLAT, label=LABELS))
    plain = run(table="t.csv").manifest
    (source / "t.csv").write_text(csv(path=FLAT, label=LABELS, **columns))
    result = run(table="t.csv")
    assert {finding.code for finding in result.findings} == {code} - {None}
    assert result.manifest == plain
    if code == "unused_splits":
        assert {(f.column, f.is_readable) for f in result.findings} == {(c, False) for c in columns}
        assert "add a column named split" in message_of(result.findings[0])
        assert run(table="t.csv", split_column=None).findings == []


def test_two_files_that_were_uploaded_under_one_name_are_named(lay_out, run, put):
    lay_out("label_studio_renames_uploads")
    put("IMG_003_1.jpg")
    with pytest.raises(CalituneError, match=r"matches IMG 003 \(1\)\.jpg, IMG_003_1\.jpg"):
        run(table="export.csv", path_column="image", label_column="choice")
