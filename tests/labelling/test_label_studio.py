"""Tasks for Label Studio, and its exports in the shapes that version 1.23 gives them."""

import io
import json
import shutil
from base64 import b64decode
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from calitune.cli.labelling import label, next_images
from calitune.core import paths
from calitune.core.errors import CalituneError
from tests.dataset.subjects import digest_of_file
from tests.labelling.conftest import COLOURS, PARAMS, read, saved, truth

pytestmark = pytest.mark.usefixtures("project")
TASKS, EXPORT = Path("tasks.json"), Path("export.json")


def annotation(*choices, typed=None, skipped=False):
    result = [{"from_name": "label", "type": "choices", "value": {"choices": choices}}]
    text = [{"from_name": "calitune_new_class", "type": "textarea", "value": {"text": [typed]}}]
    return {"was_cancelled": skipped, "result": result * bool(choices) + text * bool(typed)}


def export(*annotations):
    """The nth list of annotations is that of the nth image."""
    tasks = [
        {"id": 7 + n, "data": {"calitune_id": f"unlabelled/{n}.png"}, "annotations": each}
        for n, each in enumerate(annotations)
    ]
    EXPORT.write_text(json.dumps(tasks))
    return EXPORT


def test_a_round_trip_keeps_which_picks_were_random():
    label(export(*[[annotation("red")], [annotation("green")], [annotation(typed="=blue")]] * 3))
    next_images(10, TASKS)
    config = ElementTree.parse("tasks.xml")
    offered = [choice.get("value") for choice in config.iter("Choice")]
    assert offered == ["=blue", "green", "red", "cannot tell"]

    tasks, drawn = json.loads(TASKS.read_text()), set()
    for task in tasks:
        id = task["data"]["calitune_id"]
        picture = Image.open(io.BytesIO(b64decode(task["data"]["image"].split(",")[1])))
        assert np.allclose(np.mean(picture, (0, 1)), COLOURS[truth(id)], atol=5)
        assert task["data"]["picture"] == digest_of_file(Path("data", id))[:17]
        if "predictions" in task:
            assert task["predictions"][0]["result"][0]["value"] == {"choices": [truth(id)]}
        else:
            drawn.add(id)
        task["annotations"] = [annotation(truth(id))]
    with pytest.raises(CalituneError, match="no answer to record"):
        label(TASKS)  # a prediction is no answer

    TASKS.write_text(json.dumps(tasks))
    with pytest.raises(CalituneError, match="was changed"):
        next_images(10, TASKS)
    shutil.rmtree(paths.LABELLING)  # as in another clone
    label(TASKS)
    table = read(paths.CORRECTIONS)
    assert len(table) == 19 and set(table["id"][table["picked"] == "random"]) == drawn
    assert len(drawn) == 4


def test_skipped_and_disputed_tasks_are_named_and_not_recorded(capsys):
    agreed, disputed = [annotation("a")] * 2, [annotation("a"), annotation("b")]
    label(export(agreed, disputed, [annotation("a", skipped=True)], [annotation("a", typed="c")]))
    assert saved() == {"unlabelled/0.png": "a", "unlabelled/3.png": "c"}
    said = capsys.readouterr().out
    assert "disagree, and are not recorded: unlabelled/1.png" in said
    assert "no answer: unlabelled/2.png" in said


def test_a_cancelled_or_empty_task_is_no_answer_even_among_several_labels(capsys):
    paths.PARAMS.write_text(PARAMS % "multi")
    tasks = [
        {"label": "a"},
        {"annotations": [annotation("a", skipped=True)]},
        {"annotations": [{"was_cancelled": True, "result": None}]},
        {"annotations": [annotation()], "drafts": [annotation("a")]},
        {"annotations": [{"result": [{"from_name": "label", "value": {"choices": []}}]}]},
        {"annotations": [annotation(typed=" ")]},
        {"annotations": None},
        {"label": "a", "was_cancelled": True},
        {"label": None},
        {},
    ]
    for number, task in enumerate(tasks):
        data = {"calitune_id": f"unlabelled/{number}.png", "picked": "random"}
        task |= {"data": data} if "annotations" in task else data
    EXPORT.write_text(json.dumps(tasks))
    label(EXPORT)
    assert saved() == {"unlabelled/0.png": "a"}
    assert "9 images that were picked at random have no answer" in capsys.readouterr().out


def test_a_json_min_export_gives_multi_label_answers():
    paths.PARAMS.write_text(PARAMS % "multi")
    answers = [
        {"label": {"choices": ["b", "a"]}},
        {"label": "a", "calitune_new_class": ["d", "c"]},
        {"label": "no label"},
        {"label": {"choices": ["a", "cannot tell"]}},
    ]
    tasks = [{"id": 7, "calitune_id": f"unlabelled/{n}.png"} | a for n, a in enumerate(answers)]
    EXPORT.write_text(json.dumps(tasks))
    label(EXPORT)
    assert list(saved().values()) == ["a|b", "a|c|d", "no label", "cannot tell"]


@pytest.mark.parametrize("text", ['{"a": 1}', '[{"data": {"image": "a.png"}}]', "[1]", "3"])
def test_json_that_is_no_label_studio_export_is_refused(text):
    EXPORT.write_text(text)
    with pytest.raises(CalituneError, match="not Label Studio's JSON export"):
        label(EXPORT)
