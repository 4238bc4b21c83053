"""Tables as challenges, labelling tools and spreadsheets write them."""

import json
import shlex

import pandas as pd
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from calitune.core.errors import CalituneError
from calitune.dataset.params import DataParams
from calitune.dataset.sources.suggest import suggest_options
from calitune.pipeline.params import apply_overrides
from calitune.project.init import create_project

pytestmark = pytest.mark.slow

NAMES = [f"pet {n}" for n in range(12)]
LABELS = ["MEL", "NA"] * 6
PLAIN = pd.DataFrame({"path": NAMES, "label": LABELS})
ONE_HOT = pd.DataFrame({"image": NAMES, "MEL": [1.0, 0.0] * 6, "NA": [0.0, 1.0] * 6, "UNK": 0.0})


@pytest.fixture
def clean(run, put, source):
    """The files that the plain table gives."""
    for name in NAMES:
        put(f"pets/{name}.jpg")
    PLAIN.to_csv(source / "t.csv", index=False)
    files = run(table="t.csv").files
    (source / "t.csv").unlink()
    return files


def suggested(source, **data):
    """The suggested options, read as a shell and then `-S` would read them."""
    _, options = suggest_options(source, DataParams(**data))
    return data | apply_overrides({}, shlex.split(options)[1::2])["data"]


@pytest.mark.parametrize(
    "save",
    [
        lambda path: ONE_HOT.to_csv(path, index=False),
        lambda path: ONE_HOT.to_csv(path, float_format="%e"),
        lambda path: ONE_HOT.to_csv(path, sep=";", decimal=",", encoding="utf-8-sig"),
        lambda path: ONE_HOT.astype({"MEL": bool, "NA": bool}).to_csv(path, sep="\t", index=False),
        lambda path: ONE_HOT.to_excel(
            path.with_suffix(".xlsx"), startrow=2, startcol=1, index=False
        ),
    ],
)
def test_columns_of_0_and_1_are_read_however_the_table_was_saved(run, clean, source, save):
    save(source / "t.csv")
    data = suggested(source)
    assert data["label_columns"] == ["MEL", "NA", "UNK"]
    assert run(**data).files == clean
    with pytest.raises(CalituneError, match=r"(?s)no column.*data\.label_columns=\[MEL,NA,UNK\]"):
        run(table=data["table"])


def test_a_workbook_is_read_from_the_sheet_that_has_the_columns(run, clean, source):
    def save(**sheets):
        with pd.ExcelWriter(source / "t.xlsx") as book:
            for name, sheet in sheets.items():
                sheet.to_excel(book, sheet_name=name, index=False, startrow=1)

    save(notes=pd.DataFrame({"who": ["me"], "when": [2020]}), labels=PLAIN)
    assert run(table="t.xlsx").files == clean
    save(labels=PLAIN.replace("pet 3", "gone"))
    with pytest.raises(CalituneError, match="line 6: 'gone'"):
        run(table="t.xlsx")
    save(first=PLAIN, second=PLAIN)
    with pytest.raises(CalituneError, match="sheets 'first', 'second'"):
        run(table="t.xlsx")
    (source / "t.xlsx").write_text("path,label")
    with pytest.raises(CalituneError, match="as a workbook"):
        run(table="t.xlsx")


@pytest.mark.parametrize(
    "address",
    [
        "/data/local-files/?d=pets/pet%20{}.jpg",
        "http://localhost:8080/data/local-files/?d=home/pets/pet%20{}.jpg",
        "/data/upload/3/0a1b2c3d-pet%20{}.jpg",
        "s3://bucket/pets/pet {}.jpg",
    ],
)
@pytest.mark.parametrize("form", ["csv", "json-min", "json"])
def test_label_studio_exports_are_read_under_the_suggested_options(
    run, clean, source, address, form
):
    rows = [
        {"id": n, "annotator": n % 2, "choice": LABELS[n], "image": address.format(n)}
        for n in range(12)
    ]
    if form == "json":
        results = [{"from_name": "choice", "value": {"choices": [label]}} for label in LABELS]
        rows = [
            {"data": {"image": row["image"]}, "annotations": [{"result": [result]}]}
            for row, result in zip(rows, results, strict=True)
        ]
    if form == "csv":
        pd.DataFrame(rows).to_csv(source / "export.csv", index=False)
    else:
        (source / "export.json").write_text(json.dumps(rows))
    assert run(**suggested(source)).files == clean


def test_roboflow_needs_no_parameter_and_keeps_its_splits(run, fill, source):
    fill("train", "valid", "test", count=3)
    for folder in ["train", "valid", "test"]:
        rows = "filename, Unlabeled, cat, dog\n0.png, 0, 1, 0\n1.png, 0, 0, 1\n2.png, 1, 0, 0\n"
        (source / folder / "_classes.csv").write_text(rows)
    result = run()
    assert result.census["counts"] == {"train": [1, 1], "val": [1, 1], "test": [1, 1]}
    assert result.manifest["valid/1.png"] == ("dog", "val")
    assert len(result.census["skipped"]) == 3
    assert suggest_options(source, DataParams()) == []


def test_suggestions_find_the_split_and_leave_the_group_to_the_search(clean, source):
    lesions = [f"L{n // 2}" for n in range(12)]
    columns = {"lesion_id": lesions, "Image Index": NAMES, "sex": list("mmf" * 4), "dx": LABELS}
    pd.DataFrame(columns | {"set": ["train", "train", "test"] * 4}).to_csv(source / "t.csv")
    assert suggested(source, table="t.csv") == {
        **{"table": "t.csv", "path_column": "Image Index", "label_column": "dx"},
        "split_column": "set",
    }


@pytest.mark.parametrize("cell", ["MEL|Mass", "MEL; NA", "MEL NA", "MEL+NA"])
def test_several_labels_in_a_cell_are_refused_as_multi_label(run, clean, source, cell):
    PLAIN.assign(label=[cell] * 3 + LABELS[3:]).to_csv(source / "t.csv", index=False)
    with pytest.raises(CalituneError, match=r"multi-label.* line 2 "):
        run(table="t.csv")
    result = run(**suggested(source, table="t.csv"))
    assert result.manifest["pets/pet 0.jpg"][0] in ("MEL|Mass", "MEL|NA")


def test_label_studios_lists_of_choices_are_multi_label(run, clean, source):
    cells = ['{"choices":["MEL","NA"]}'] * 3 + LABELS[3:]
    PLAIN.assign(label=cells).to_csv(source / "t.csv", index=False)
    assert run(table="t.csv").manifest["pets/pet 0.jpg"][0] == "MEL|NA"


def test_a_comma_or_bar_may_belong_to_a_name(run, clean, source):
    PLAIN.assign(label=["nevus", "nevus, blue", "blue nevus"] * 4).to_csv(
        source / "t.csv", index=False
    )
    assert len(run(table="t.csv").info.classes) == 3
    PLAIN.assign(label=["pea|sick", "pea|well"] * 6).to_csv(source / "t.csv", index=False)
    assert run(table="t.csv", task="single").info.classes == ["pea|sick", "pea|well"]


@pytest.mark.parametrize(("cell", "message"), [(1, "multi-label.*MEL and UNK"), (2, "holds '2")])
def test_single_label_columns_must_be_one_hot(run, clean, source, cell, message):
    ONE_HOT.assign(UNK=[cell] + [0] * 11).to_csv(source / "t.csv", index=False)
    with pytest.raises(CalituneError, match=message):
        run(table="t.csv", path_column="image", label_columns=["MEL", "NA", "UNK"], task="single")


def test_split_names_are_not_merged_or_misread_in_silence(run, clean, source, capsys):
    PLAIN.assign(split=["train"] * 8 + ["test", "external_test"] * 2).to_csv(source / "t.csv")
    run(table="t.csv")
    assert "external_test, test are joined as test" in capsys.readouterr().out
    PLAIN.assign(split=["train"] * 11 + ["not_train"]).to_csv(source / "t.csv")
    with pytest.raises(CalituneError, match="line 13: the split is 'not_train'"):
        run(table="t.csv")


def test_an_unnamed_table_is_suggested_and_a_missing_header_is_inferred(run, clean, source):
    PLAIN.to_csv(source / "t.csv", index=False)
    with pytest.raises(CalituneError, match=r"(?s)one class only.*-S data\.table=t\.csv"):
        run()
    PLAIN.to_csv(source / "t.csv", index=False, header=False)
    assert run(table="t.csv").files == clean
    PLAIN.assign(site="north").to_csv(source / "t.csv", index=False, header=False)
    with pytest.raises(CalituneError, match=r"no header.* all 3: path for column 1"):
        run(table="t.csv")


def test_init_prints_options_that_dvc_reads_too(clean, source, tmp_path):
    ONE_HOT.rename(columns={"image": "IMAGE\\LABEL"}).to_csv(source / "t.csv", index=False)
    (tmp_path / "project").mkdir()
    notes = create_project(tmp_path / "project", source, None, [])
    [options] = [note for note in notes if note.startswith("  -S")]
    values = [
        parsed.value()
        for parsed in OverridesParser.create().parse_overrides(shlex.split(options)[1::2])
    ]
    assert values == list(suggested(source).values())
    assert values == ["t.csv", "IMAGE\\LABEL", ["MEL", "NA", "UNK"]]


def test_a_placeholder_in_the_group_column_is_named(run, clean, source):
    PLAIN.assign(patient=[*"abcd", *["NA"] * 8]).to_csv(source / "t.csv")
    finding, *_ = run(table="t.csv", group_column="patient").findings
    assert finding.code == "large_group"
    assert (finding.placeholder, finding.images, finding.total) == ("NA", 8, 12)


def test_exclude_settles_an_id_that_matches_a_mask_too(run, clean, source, put):
    put("masks/pet 0.png")
    PLAIN.to_csv(source / "t.csv", index=False)
    assert run(table="t.csv", exclude=["masks"]).files == clean
