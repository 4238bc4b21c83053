"""What labelling tools write for an answer, and for none."""

import json

import pandas as pd
import pytest

from calitune.core.errors import CalituneError
from calitune.dataset import facts
from calitune.dataset.params import DataParams
from calitune.dataset.sources.listing import list_source
from calitune.dataset.sources.suggest import suggest_options

FILES = [f"{n}.png" for n in range(6)]


@pytest.fixture
def listed(source, put):
    """Write a table, and give the labels of each file: None where it is unlabelled."""
    for file in FILES:
        put(file)

    def listed(name, content, **data):
        (source / name).write_bytes(content.encode() if isinstance(content, str) else content)
        listed.last = list_source(DataParams(source=str(source), table=name, **data), source)
        labels = {entry.id: entry.label for entry in listed.last.entries}
        labels |= dict.fromkeys(entry.id for entry in listed.last.unlabelled)
        return [labels[file] for file in FILES if file in labels]

    return listed


def as_csv(cells, **columns):
    return pd.DataFrame({"path": FILES[: len(cells)], "label": cells, **columns}).to_csv(
        index=False
    )


def ticked(*choices, **more):
    return {"result": [{"from_name": "label", "value": {"choices": choices}}], **more}


@pytest.mark.parametrize("first", [["a"], ["a", "b"]], ids=["single", "multi"])
def test_label_studios_skipped_empty_and_open_tasks_are_unlabelled(listed, first):
    annotations = [
        [ticked(*first)],
        [ticked("a", was_cancelled=True), {"result": []}, ticked("b")],
        [ticked("a", was_cancelled=True)],
        [{"result": []}],
        [ticked()],
        [],
    ]
    expected = ["|".join(first), "b", None, None, None, None]
    tasks = [
        {"data": {"path": f}, "annotations": a} for f, a in zip(FILES, annotations, strict=True)
    ]
    assert listed("t.json", json.dumps(tasks)) == expected

    cells = [{"choices": first} if first[1:] else first[0], "b", *[None] * 4]
    rows = [{"path": f, "label": c, "annotation_id": 1} for f, c in zip(FILES, cells, strict=True)]
    assert listed("min.json", json.dumps(rows)) == expected
    cells = [json.dumps(cell) if isinstance(cell, dict) else cell for cell in cells]
    assert listed("t.csv", as_csv(cells, annotation_id=1), task="multi") == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (
            ['{"state": "worn, wet"}', '{"state": "new"}', "Skip", "{}"],
            ["worn, wet", "new", None, None],
        ),
        (
            ["{'state': 1}", "{'state': 0}", '{"state": ""}', '{"state": null}'],
            ["1", "0", None, None],
        ),
        (
            ['{"tags": {"a": true, "b": true}}', '{"tags": {"b": true, "a": false}}', ""],
            ["a|b", "b", None],
        ),
        (['{"worn": true}', '{"worn": false}', "{}"], ["True", "False", None]),
        (['["a", "b"]', "[]", ""], ["a|b", "", None]),
        (['["a", "b"]', '["b"]', ""], ["a|b", "b", ""]),
    ],
)
def test_a_cell_gives_the_answer_in_it_or_none(listed, cells, expected):
    assert listed("t.csv", as_csv(cells)) == expected


@pytest.mark.parametrize(
    "cell",
    ['{"state": "new", "colour": "red"}', '{"colour": "red"}', '{"state": [{"title": "new"}]}'],
)
def test_a_cell_with_more_than_one_answer_is_refused(listed, cell):
    with pytest.raises(CalituneError, match=r"line 3: 'label' holds more than .*label_column"):
        listed("t.csv", as_csv(['{"state": "worn"}', cell]))


def test_sagemakers_manifest_is_read_under_the_suggested_options(listed, source):
    rows = [
        {
            "source-ref": f"s3://b/{f}",
            "job": n % 2,
            "job-metadata": {"class-name": "ab"[n % 2], "p": 1},
        }
        for n, f in enumerate(FILES)
    ]
    data = {"path_column": "source-ref", "label_column": "job-metadata.class-name"}
    assert listed("output.manifest", "\n".join(map(json.dumps, rows)), **data) == [*"ababab"]
    _, options = suggest_options(source, DataParams())
    assert all(f"data.{key}={value}" in options for key, value in data.items())


@pytest.mark.parametrize(("name", "text"), [("a.json", '{"images": []}'), ("a.xml", '<a b="c"/>')])
def test_an_export_that_is_no_table_is_refused_with_the_table_to_make(listed, name, text):
    with pytest.raises(CalituneError, match=f"{name}.*the columns path and label"):
        listed(name, text)


def test_a_table_that_is_not_unicode_is_said_to_be_so_with_its_classes(listed):
    text = as_csv(["niño", "man"])
    assert listed("t.csv", text.encode("cp1252")) == ["niño", "man"]
    assert listed.last.findings == [facts.GuessedEncoding(tables=["t.csv"], labels=["niño"])]
    assert listed("t.csv", text) == ["niño", "man"] and listed.last.findings == []
