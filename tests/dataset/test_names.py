"""Names of classes that look alike, that mean no answer, or that a terminal would obey."""

from pathlib import Path

import pytest

from calitune.dataset import facts
from calitune.dataset.entries import Entry
from calitune.dataset.names import check_names


def found_in(*names, confirmed=()):
    return list(check_names([Entry(name, Path(), (name,)) for name in names], confirmed))


@pytest.mark.parametrize(
    "pair",
    [
        ("\u0633\u064a\u0628", "\u0633\u06cc\u0628"),
        ("\u0643\u062a\u0627\u0628", "\u06a9\u062a\u0640\u0627\u0628"),
        ("cat", "\u0441at"),
        ("OK", "\u039f\u039a"),
        ("cat", "c\u200bat"),
        ("cat", "\uff43\uff41\uff54"),
        ("cat", r"\x1b[32mcat\x00"),
        ("cat", "cats"),
        ("cat", "cat."),
        ("cafe", "café"),
        ("no crack", "No_crack"),
        ("t-shirt", "t\u2011shirt"),
        ("1", "1.0"),
        ("grade 3", "grade \u0663"),
    ],
)
def test_names_that_a_person_takes_for_one_are_named(pair):
    assert found_in(*pair, "dog") == [facts.SimilarClasses(classes=[sorted(pair)])]
    assert found_in(*pair, confirmed=pair) == []


def test_names_that_differ_are_not():
    names = ["A", "A+", "A-", "1", "12", "1-2", "1.2", "<1", ">1", "_", ".", "glass", "glasses"]
    assert found_in(*names, "か", "が", "कल", "कुल", "C", "C++", "bus", "bu", "NA", "none") == []


def test_a_class_that_means_no_answer_is_named():
    assert found_in("Skip", "cat") == [facts.PlaceholderLabel(label="Skip", ids=["Skip"])]
    assert found_in("Skip", "cat", confirmed=["Skip", "cat"]) == []


def test_class_names_confirm_the_classes_and_give_their_order(run, fill):
    fill("t shirt", "t-shirt")
    assert [finding.code for finding in run().findings] == ["similar_classes"]
    result = run(class_names=["t-shirt", "t shirt"])
    assert (result.info.classes, result.findings) == (["t-shirt", "t shirt"], [])


def test_escape_codes_are_shown_as_text(run, fill, source, capsys):
    fill("\x1b[2Jcat", "dog\x9b0m")
    (source / "dog\x9b0m" / "\x1b]0;title\x07.mov").touch()
    assert run().info.classes == [r"\x1b[2Jcat", r"dog\x9b0m"]
    assert all(map(str.isprintable, capsys.readouterr().out.split("\n")))
