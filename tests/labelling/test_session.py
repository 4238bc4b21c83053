"""Rounds of labelling in a project's folder, through the commands and the session."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from calitune.cli.labelling import label, next_images
from calitune.core import paths
from calitune.core.errors import CalituneError
from calitune.core.split import content_of
from calitune.core.workspace import Workspace
from calitune.dataset.params import DataParams
from calitune.dataset.prepare import prepare
from calitune.dataset.units import is_drawn
from calitune.labelling import catalogue
from calitune.labelling.session import open_session
from calitune.pipeline.params import load_params
from tests.labelling.conftest import COLOURS, PARAMS, read, truth

pytestmark = pytest.mark.usefixtures("project")
BATCH = Path("next.csv")


def filled_batch(count=20):
    next_images(count, BATCH)
    table = read(BATCH)
    return table.assign(new_label=table["path"].map(truth))


def would_be_held_out(id):
    return is_drawn(content_of(Path("data", id).read_bytes()), DataParams())


def test_two_rounds_in_a_spreadsheet_give_data_to_train_on(capsys, monkeypatch):
    first = filled_batch()
    assert set(first["suggested"]) == {""}
    # Sorted, without the column that says how each was picked, and as Excel saves it in Europe.
    edited = first.sort_values("path")[["new_label", "id"]].rename(columns=str.upper)
    edited.to_csv(BATCH, sep=";", index=False, encoding="utf-8-sig")
    label(BATCH)

    monkeypatch.delattr(catalogue, "decode")  # the second round decodes nothing
    second = filled_batch()
    chosen, random = (second[second["picked"] == how] for how in ("chosen", "random"))
    assert list(chosen["suggested"].str.lstrip("'")) == list(chosen["new_label"])
    assert list(random["suggested"]) == [""] * 8
    second[["path", "new_label"]].to_csv(BATCH, index=False)
    label(BATCH)

    offered = pd.concat([first, second]).set_index("id")["picked"]
    assert dict(read(paths.CORRECTIONS).set_index("id")["picked"]) == dict(offered)
    assert not any(map(would_be_held_out, offered.index[offered == "chosen"]))
    data = prepare(load_params(paths.PARAMS).data, paths.PREPARED, None, paths.CORRECTIONS)
    pool = Workspace().pool()
    assert data.info.classes == sorted(COLOURS)
    assert {*pool.split.ids[pool.validation], *data.test.ids} == {
        *offered.index[offered == "random"]
    }
    assert "takes at least" in capsys.readouterr().out


def test_the_random_answers_asked_for_are_those_that_the_target_needs():
    paths.PARAMS.write_text(PARAMS % "auto" + "decision: {target_accuracy: 0.8}")
    with open_session() as session:
        needed = session.progress().random_needed
        while session.progress().random_needed:
            pick = next(pick for pick in session.next_batch(3) if pick.is_random)
            session.record({pick.id: "ab"[len(session.answers()) % 2]})
        ids = list(session.answers())
    assert sum(not would_be_held_out(id) for id in ids) == 16  # Wilson: 1.96² × 0.8 / 0.2
    assert abs(len(ids) - needed) <= 1


def test_an_image_of_the_users_own_choice_counts_as_chosen(capsys):
    offered = set(filled_batch()["id"])
    other = min({f"unlabelled/{n}.png" for n in range(90)} - offered)
    BATCH.write_text(f"id,new_label,picked\n{other},red,random\n")
    label(BATCH)
    assert read(paths.CORRECTIONS).to_numpy().tolist() == [[other, "red", "chosen"]]
    assert "count as chosen" in capsys.readouterr().out


def test_a_bad_row_records_nothing_and_a_misspelling_is_named(capsys):
    BATCH.write_text("id,new_label\nunlabelled/1.png,green\nunlabelled/900.png,red\n")
    with pytest.raises(CalituneError, match=r"line 3: there is no image 'unlabelled/900"):
        label(BATCH)
    assert read(paths.CORRECTIONS).empty
    cells = {1: "green", 4: "Green", 7: "gren", 10: "", 11: "can't tell"}
    BATCH.write_text(
        "id,new_label\n" + "".join(f"unlabelled/{n}.png,{c}\n" for n, c in cells.items())
    )
    label(BATCH)
    said = capsys.readouterr().out
    assert "'gren' (1 labelled) is spelt nearly as 'green' (2)" in said
    assert "If 'cannot tell' was meant" in said


def test_next_overwrites_neither_unrecorded_answers_nor_another_file():
    filled_batch().to_csv(BATCH, index=False)
    for path, message in ((BATCH, "20 answers that are not in"), (paths.CORRECTIONS, "no batch")):
        before = path.read_bytes()
        with pytest.raises(CalituneError, match=message):
            next_images(20, path)
        assert path.read_bytes() == before


def test_taking_answers_back_restores_the_file_with_the_users_own_column():
    text = "id,note,new_label,picked\nunlabelled/0.png,ask Ann,red,random\n"
    paths.CORRECTIONS.write_text(text)
    with open_session() as session:
        session.record({"unlabelled/0.png": "rust", "unlabelled/1.png": "Cannot tell"})
        assert read(paths.CORRECTIONS).to_numpy().tolist() == [
            ["unlabelled/0.png", "ask Ann", "rust", "random"],
            ["unlabelled/1.png", "", "cannot tell", "chosen"],
        ]
        assert session.classes == ["rust"]
        session.record({"unlabelled/0.png": "red"})
        session.file.take_back(["unlabelled/1.png"])
    assert paths.CORRECTIONS.read_text() == text


@pytest.mark.parametrize("task", ["auto", "multi"])
def test_every_picture_is_offered_once_and_added_ones_too(task):
    paths.PARAMS.write_text(PARAMS % task)
    cells = ["a|b", "no label", "b", "cannot tell"] if task == "multi" else ["a", "b", "c", "a"]
    offered = []
    for _ in range(2):
        with open_session() as session:
            while picks := session.next_batch(35):
                offered += [pick.id for pick in picks]
                session.record({pick.id: cells[row % 4] for row, pick in enumerate(picks)})
        shutil.copy(paths.UNLABELLED / "0.png", paths.UNLABELLED / "copy.png")
        Image.new("RGB", (8, 8)).save(paths.UNLABELLED / "90.png")
    assert sorted(offered) == sorted(f"unlabelled/{n}.png" for n in range(91))


def test_suspects_are_offered_until_they_are_answered():
    for name in ("a/1", "a/2", "a/3", "a/4", "b/5", "b/6", "b/7", "b/8"):
        Path("own", name).parent.mkdir(parents=True, exist_ok=True)
        (paths.UNLABELLED / f"{name[2]}.png").rename(f"own/{name}.png")
    shutil.rmtree(paths.UNLABELLED)
    paths.PARAMS.write_text((PARAMS % "auto").replace("data/unlabelled", "own"))
    paths.SUSPECTS.parent.mkdir()
    rows = "a/1.png,a,b,0.9,b\nb/5.png,b,a,0.8,\nb/6.png,b,b,0.1,\n"
    paths.SUSPECTS.write_text(f"id,label,suggested,score,new_label\n{rows}")
    label(paths.SUSPECTS)
    with open_session() as session:
        [pick] = session.suspects(10)
        assert (pick.id, pick.label, pick.suggested) == ("b/5.png", "b", "a")
        assert np.allclose(session.picture(pick.id, 20).mean((0, 1)), COLOURS["=blue"], atol=4)
        session.record({pick.id: "b"})
        with pytest.raises(CalituneError, match="no image"):
            session.picture("../params.yaml")
    with open_session() as session:
        assert session.suspects(10) == session.next_batch(10) == []
        assert session.answers() == {"a/1.png": "b", "b/5.png": "b"}
