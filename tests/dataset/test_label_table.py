import numpy as np
import pandas as pd
import pytest

from calitune.core.errors import CalituneError

FILES = [f"part {n % 2}/img{n}.png" for n in range(12)]
LABELS = ["cat", "dog", "dog"] * 4


@pytest.fixture
def run_table(run, put, source):
    for name in FILES:
        put(name)

    def run_table(*columns, header="path,label", extra="", **data):
        rows = [",".join(row) + "\n" for row in zip(*columns, strict=True)]
        (source / "labels.csv").write_text(f"{header}\n{''.join(rows)}{extra}", encoding="utf-8")
        return run(**{"table": "labels.csv", **data})

    return run_table


@pytest.mark.parametrize(
    "spelling",
    [
        "img{n}",
        "img{n}.png",
        "IMG{n}.PNG",
        "part {part}\\img{n}.png",
        "./part {part}/img{n}",
        "my images/part {part}/img{n}.png",
        "C:\\Users\\me\\part {part}\\img{n}.png",
    ],
)
def test_every_spelling_of_a_path_gives_the_same_files(run_table, spelling):
    clean = run_table(FILES, LABELS).files
    spelt = [spelling.format(n=n, part=n % 2) for n in range(12)]
    assert run_table(spelt[::-1], LABELS[::-1]).files == clean


def test_paths_may_start_at_the_tables_own_folder(run, fill, source):
    fill("a", "b", count=6)
    rows = "".join(f"{n}.png,{n % 2}\n" for n in range(6))
    (source / "b" / "labels.csv").write_text("path,label\n" + rows)
    assert list(run(table="b/labels.csv").manifest) == [f"b/{n}.png" for n in range(6)]


def test_rows_that_match_no_file_or_two_are_all_named(run_table, put):
    put("part 0/img1.jpg")
    with pytest.raises(CalituneError) as error:
        run_table(FILES, LABELS, extra="gone,cat\nimg1,cat\nimg0,dog\n")
    assert "line 14: 'gone' matches no file" in str(error.value)
    assert "line 15: 'img1' matches part 0/img1.jpg, part 1/img1.png" in str(error.value)
    assert "line 16: part 0/img0.png is listed differently on line 2" in str(error.value)


def test_rows_that_are_left_out_are_counted(run_table):
    result = run_table(FILES, LABELS, extra="gone,cat\nimg0,cat\nlater,\n", skip_unreadable=True)
    assert len(result.manifest) == 12
    assert [row["id"] for row in result.census["skipped"]] == ["gone", FILES[0], "later"]


def test_labels_stay_distinct_text(run_table):
    labels = ["NA", "None", "01", "1", "گربه", "=1+1"]
    splits = ["Training"] * 6 + ["valid"] * 3 + ["TEST"] * 3
    result = run_table(FILES, labels * 2, splits, header="path,label,split")
    assert result.info.classes == sorted(labels)
    assert result.manifest[FILES[2]] == ("01", "train")
    assert result.manifest[FILES[11]] == ("'=1+1", "test")


def test_named_columns_are_read_and_groups_stay_in_one_split(run_table):
    lesions = [f"lesion {n // 2}" for n in range(12)]
    columns = {"path_column": "image_id", "label_column": "dx", "group_column": "lesion_id"}
    result = run_table(FILES, "aaaaaabbbbbb", lesions, header="image_id,dx,lesion_id", **columns)
    assert result.census["grouped"]
    for store in result.stores.values():
        numbers = dict(zip(store.ids, store.groups, strict=True))
        assert set(np.bincount(store.groups)) == {2}
        assert all(numbers.get(FILES[n]) == numbers.get(FILES[n + 1]) for n in range(0, 12, 2))


def test_a_group_that_spans_the_users_splits_is_named(run_table):
    splits = ["train"] * 6 + ["val"] * 3 + ["test"] * 3
    patients = ["Ada", *[""] * 10, "Ada"]
    header = "path,label,split,patient"
    result = run_table(FILES, LABELS, splits, patients, header=header, group_column="patient")
    (finding,) = result.findings
    assert (finding.code, finding.by, finding.groups) == ("group_overlap", "group", ["Ada"])
    assert len(set(result.stores["train"].groups)) == 6  # no group is not one big group


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"label_column": "dx"}, "no column 'dx'. Its columns are 'path', 'label', 'fold'"),
        ({"split_column": "set"}, "no column 'set'"),
        ({"split_column": "fold"}, "line 2: the split is '3'"),
        ({"table": "label.csv"}, "The tables there are: labels.csv"),
        ({"table": None, "group_column": "fold"}, "set data.table too"),
    ],
)
def test_wrong_settings_are_named(run_table, data, message):
    with pytest.raises(CalituneError, match=message):
        run_table(FILES, LABELS, "3" * 12, header="path,label,fold", **data)


def test_subgroup_columns_reach_every_store(run_table):
    sites = ["north", "NA", ""] * 4
    result = run_table(FILES, LABELS, sites, header="path,label,Site", subgroup_columns=["site"])
    for store in result.stores.values():
        assert store.rows["subgroup:site"].tolist() == [sites[FILES.index(id)] for id in store.ids]


def test_a_dataframe_of_any_types_gives_what_its_table_gives(run, run_table, source):
    expected = run_table([*FILES, "later.png"], [*"122" * 4, ""]).files
    paths = [source / FILES[0], *(f"my images/{name}" for name in FILES[1:]), "later.png"]
    frame = pd.DataFrame({"path": paths, "label": [1, 2, 2] * 4 + [None]})
    before = frame.copy()
    assert run(frame).files == expected
    assert frame.equals(before)
    with pytest.raises(CalituneError, match=r"line 12: 'later\.png' matches no file"):
        run(frame.fillna(1))
