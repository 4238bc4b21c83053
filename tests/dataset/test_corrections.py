from pathlib import Path

import pytest

from calitune.core.errors import CalituneError
from calitune.dataset.misspellings import misspellings


@pytest.fixture
def correct(run, fill):
    fill("cat", "dog", count=10)

    def correct(rows, header="id,new_label"):
        Path("corrections.csv").write_text(f"{header}\n{rows}", encoding="utf-8")
        return run(corrections=Path("corrections.csv"))

    return correct


def test_the_projects_own_empty_table_changes_nothing(run, correct):
    assert run(corrections=Path(__file__).parents[2] / "corrections.csv").files == run().files


def test_corrections_are_applied_and_counted_and_move_no_image(run, correct, capsys):
    expected = run().manifest
    rows = "".join(f"cat/{n}.png,Dog\ndog/{n}.png,Leave out\n" for n in range(5))
    result = correct(rows + "cat/9.png,cat\n")
    for n in range(5):
        expected[f"cat/{n}.png"] = ("dog", expected[f"cat/{n}.png"][1])
        del expected[f"dog/{n}.png"]
    assert result.manifest == expected
    assert result.census["relabelled"][0] == {"id": "cat/0.png", "old": "cat", "new": "dog"}
    printed = capsys.readouterr().out
    assert "Relabelled 5: cat/0.png (cat to dog)" in printed
    assert "Skipped 5 (left out by corrections.csv)" in printed
    assert "repeat the source's label: cat/9.png" in printed
    assert "held-out images" in printed


def test_a_misspelt_class_and_a_broken_file_can_be_corrected(correct, put, source):
    put("=dgo/a.png")
    (source / "cat/broken.png").touch()
    result = correct("'=dgo/a.png,dog\ncat/broken.png,leave out\n")
    assert result.info.classes == ["cat", "dog"]
    assert result.manifest["'=dgo/a.png"][0] == "dog"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("cat/77.png,dog", "line 2: no labelled image has the id 'cat/77.png'"),
        ("cat/1.png,fox", "(?s)line 2: 'fox' is no class.*are cat, dog"),
        ("cat/1.png,", "line 2: '' is no class"),
        ("cat/1.png,dog\ncat/1.png,leave out", "line 3: .* differently on line 2"),
        ("<<<<<<< HEAD\ncat/1.png,dog\n=======\ncat/1.png,cat", "line 5: .* on line 3"),
        ("id,new_label\ncat/1.png,cat,dog", "line 3: .*3 cells"),
        ("cat/1.png,cat,dog,0.93", "(?s)4 cells.*id,new_label"),
    ],
)
def test_a_bad_row_of_corrections_is_refused_with_its_line(correct, rows, message):
    with pytest.raises(CalituneError, match=message):
        correct(rows)


@pytest.mark.parametrize(
    "text",
    [
        "id,new_label\ncat/2.png,dog\nid,new_label\ncat/1.png,dog\ncat/2.png,dog",
        "id,new_label\ncat/1.png,dog\nid,new_label,picked\ncat/2.png,dog,suspect",
        "id,new_label,picked\nid,new_label\ncat/1.png,dog\ncat/2.png,dog,suspect",
        'id,new_label\ncat/1.png,dog\n\ufeffNew_label;note;id\r\ndog;"two\nlines";cat/2.png\r\n',
        'A "note, by Ann\ncat/2.png,dog\nid,new_label\ncat/1.png,dog',
        "id,new_label\n<<<<<<< HEAD\ncat/1.png,dog\n=======\ncat/2.png,dog\n>>>>>>> a, b, c",
        "<<<<<<< HEAD\nid,new_label\ncat/1.png,dog\n||||||| base\nid,new_label\ncat/3.png,dog\n"
        "=======\nid,new_label,picked\ncat/2.png,dog,\n>>>>>>> other",
    ],
)
def test_both_sides_of_a_merge_are_read(correct, text):
    relabelled = correct("", header=text).census["relabelled"]
    assert sorted(each["id"] for each in relabelled) == ["cat/1.png", "cat/2.png"]


@pytest.mark.parametrize(
    ("name", "other", "is_named"),
    [
        ("gren", "green", True),
        ("scrtach", "scratch", True),
        ("sea_lake", "sea lake", True),
        ("normal", "abnormal", False),
        ("atypical", "typical", False),
        ("male", "female", False),
        ("grade a", "grade b", False),
        ("grade 1", "grade 2", False),
        ("hypoplasia", "hyperplasia", False),
    ],
)
def test_a_slip_is_named_and_an_opposite_is_not(name, other, is_named):
    assert any(misspellings({name: 1, other: 5}, [name])) == is_named


def test_a_copy_of_the_audits_suspects_is_not_taken_for_corrections(correct):
    with pytest.raises(CalituneError, match="no column 'new_label'"):
        correct("cat/1.png,cat,dog,0.93", header="id,label,suggested,score")
    result = correct("cat/1.png,cat,dog,0.93,dog", header="id,label,suggested,score,new_label")
    assert result.manifest["cat/1.png"][0] == "dog"


def test_an_id_is_found_however_its_accent_is_stored(correct, put):
    put("cat/cafe\u0301.png")
    assert correct("cat\\caf\xe9.png,dog").manifest["cat/cafe\u0301.png"][0] == "dog"
