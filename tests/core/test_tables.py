import csv

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calitune.core.errors import CalituneError
from calitune.core.tables import (
    as_table,
    column,
    read_table,
    spreadsheet_text,
    title_of,
    write_table,
)

CLEAN = "path,label\na.png,niño\nb.png,NA\nc.png,01\n"


@pytest.fixture
def read(tmp_path):
    def read(content, required=("path", "label")):
        path = tmp_path / "labels.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, required)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n,\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("label", " Label "),
        CLEAN.replace("b.png", "path,label\nb.png"),
        "Labels, second round\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
    ],
)
def test_every_way_of_saving_gives_the_same_rows(read, content):
    table = read(content)
    assert table.to_numpy().tolist() == [["a.png", "niño"], ["b.png", "NA"], ["c.png", "01"]]
    assert column(table, "LABEL") == ["niño", "NA", "01"]


@pytest.mark.parametrize("repeats", [1, 30])
@pytest.mark.parametrize(
    ("label", "encoding"),
    [
        *((label, "cp1252") for label in ["crème brûlée", "ação", "blåbær", "città", "£5"]),
        *((label, "utf-8") for label in ["猫", "گربه", "é"]),
    ],
)
def test_short_files_are_decoded_right(read, label, encoding, repeats):
    content = "path,label\n" + f"a.png,{label}\n" * repeats
    assert column(read(content.encode(encoding)), "label") == [label] * repeats


@pytest.mark.parametrize("others", [0, 300])
@pytest.mark.parametrize(
    ("label", "encoding"),
    [("حصان", "cp1256"), ("кошка", "cp1251"), ("狗", "gbk"), ("γάτα", "cp1253"), ("말", "euc_kr")],
)
def test_another_scripts_code_page_is_refused_with_how_to_save_it(read, label, encoding, others):
    content = "path,label\n" + "b.png,cat\n" * others + f"a.png,{label}\n"
    with pytest.raises(CalituneError, match="save as CSV UTF-8"):
        read(content.encode(encoding))


def test_a_cell_does_not_declare_the_encoding(read):
    table = read("path,label,note\na.png,niño,charset=windows-1252\n")
    assert column(table, "label") == ["niño"] and not table.attrs["is_guessed"]


def test_titles_that_python_takes_for_one_name_stay_two_columns():
    table = as_table(pd.DataFrame({"label": ["a"], "ｌａｂｅｌ": ["b"]}), ["label"], "frame")
    assert table.to_numpy().tolist() == [["a", "b"]]


def test_lines_count_titles_gaps_and_cells_that_span_lines(read):
    table = read('Title\npath,label\n\na.png,"two\nlines"\nb.png\n')
    assert table.index.tolist() == [4, 6]
    assert table.to_numpy().tolist() == [["a.png", "two\nlines"], ["b.png", ""]]
    assert title_of(table, "split") is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\nimage_id;dx\na;1,5\n", "no column 'path' or 'label'. .* are 'image_id', 'dx'"),
        ("path,label\na.png,cat,dog\n", "line 2: 3 cells"),
        ('path,label\na.png,"cat\nb.png,dog\n', "line 2: check the quotes"),
        ("path,label,Label\na.png,cat,dog\n", "2 columns named 'label'"),
        ("", "holds no table"),
        (b"PK\x03\x04\x14\x00\x00\x00", "not a text table"),
    ],
)
def test_a_faulty_table_is_refused_with_its_cause(read, content, message):
    with pytest.raises(CalituneError, match=message):
        column(read(content), "label")


CELLS = st.text(st.characters(exclude_categories=["Cs", "Cc"], include_characters='\n",;\t'))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(CELLS.map(str.strip), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_what_csv_writes_is_read_back(tmp_path_factory, labels, separator):
    path = tmp_path_factory.mktemp("table") / "labels.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = [["path", "label"], *(["a.png", label] for label in labels)]
        csv.writer(file, delimiter=separator).writerows(rows)
    assert column(read_table(path, ["path", "label"]), "label") == labels


def test_only_formulas_get_an_apostrophe():
    for cell in ["=1+1", "+A1", "-1+1", "@SUM(A1)", "\t=1"]:
        assert spreadsheet_text(cell) == f"'{cell}"
    for cell in ["cat", "", "-1", "-0.5e-3", "+", "-", "a=b", "<script>"]:
        assert spreadsheet_text(cell) == cell


def test_written_text_stays_text_and_one_row(tmp_path):
    names = ["a\r=1+1.png", "=x", "b\r\nc", "caf\udce9"]
    rows = pd.DataFrame(
        {
            "path": pd.Series(names, dtype=object),
            "@p": [0.5, 1 / 3, None, -1],
            "refer": [True, False] * 2,
        }
    )
    write_table(tmp_path / "t.csv", [rows[:0], rows[:1], rows[1:]])
    assert (tmp_path / "t.csv").read_bytes() == (
        b"path,'@p,refer\n"
        b'"a\r=1+1.png",0.500000,true\n'
        b"'=x,0.333333,false\n"
        b'"b\r\nc",,true\n'
        b"caf\xe9,-1.000000,false\n"
    )
