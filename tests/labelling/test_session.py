"""Rounds of labelling in a project's folder, through the commands and the session."""

import shutil
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from calitune.cli.labelling import label, next_images
from calitune.core import paths
from calitune.core.errors import CalituneError
from calitune.core.workspace import Workspace
from calitune.dataset.entries import Entry
from calitune.dataset.params import DataParams
from calitune.dataset.prepare import prepare
from calitune.dataset.units import is_drawn
from calitune.labelling import catalogue
from calitune.labelling.session import _in_order_of_drawing, open_session
from calitune.pipeline.params import load_params
from tests.dataset.subjects import digest_of_file
from tests.labelling.conftest import COLOURS, PARAMS, read, saved, truth

pytestmark = pytest.mark.usefixtures("project")
BATCH = Path("next.csv")


def filled_batch(count=20):
    next_images(count, BATCH)
    table = read(BATCH)
    return table.assign(new_label=table["path"].map(truth))


def would_be_held_out(id):
    return is_drawn(digest_of_file(Path("data", id)), DataParams())


@pytest.mark.slow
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


def picked():
    return dict(read(paths.CORRECTIONS).set_index("id")["picked"])


def test_an_image_of_the_users_own_choice_counts_as_chosen():
    offered = set(filled_batch()["id"])
    other = min({f"unlabelled/{n}.png" for n in range(90)} - offered)
    BATCH.write_text(f"id,new_label\n{other},red\n")
    label(BATCH)
    assert picked() == {other: "chosen"}


@pytest.mark.slow
def test_an_image_that_was_offered_as_chosen_cannot_be_called_random(capsys):
    filled_batch().to_csv(BATCH, index=False)
    label(BATCH)
    second = filled_batch()
    second.assign(picked="random").to_csv(BATCH, index=False)
    label(BATCH)
    assert dict(second.set_index("id")["picked"]).items() <= picked().items()
    assert "12 rows say random" in capsys.readouterr().out


@pytest.mark.parametrize("meanwhile", ["another clone", "another batch"])
@pytest.mark.slow
def test_whether_a_pick_was_random_travels_with_its_batch(meanwhile):
    filled_batch().to_csv(BATCH, index=False)
    label(BATCH)
    batch = filled_batch()
    if meanwhile == "another clone":
        shutil.rmtree(paths.LABELLING)
        batch.to_csv(BATCH, index=False)
    else:
        next_images(5, Path("more.csv"))
        batch[["id", "new_label"]].to_csv(BATCH, index=False)  # this clone remembers both batches
    label(BATCH)
    assert dict(batch.set_index("id")["picked"]).items() <= picked().items()
    assert set(batch["picked"]) == {"random", "chosen"}


def test_a_batch_follows_renamed_pictures_and_passes_over_replaced_ones(capsys):
    batch = filled_batch()
    batch.to_csv(BATCH, index=False)
    renamed, replaced = batch["id"][:2]
    Path("data", renamed).rename(paths.UNLABELLED / "moved.png")
    Image.new("RGB", (8, 8)).save(Path("data", replaced))
    label(BATCH)
    ids = ["unlabelled/moved.png", *batch["id"][2:]]
    assert picked() == dict(zip(ids, batch["picked"].drop(1), strict=True))
    assert f"are gone: {replaced}." in capsys.readouterr().out


@pytest.mark.slow
def test_a_new_picture_under_an_answered_name_is_offered_and_both_answers_are_kept():
    id, path = "unlabelled/0.png", paths.UNLABELLED / "0.png"
    with open_session() as session:
        session.record({id: "red"})
    old = path.read_bytes()
    Image.new("RGB", (8, 8)).save(path)
    with open_session() as session:
        assert session.answers() == {} and id in {pick.id for pick in session.next_batch(90)}
        session.record({id: "black"})
    (paths.UNLABELLED / "back.png").write_bytes(old)
    with open_session() as session:
        assert session.answers() == {id: "black", "unlabelled/back.png": "red"}


def test_a_bad_row_records_nothing_and_a_misspelling_is_named(capsys):
    BATCH.write_text("id,new_label\nunlabelled/1.png,green\nunlabelled/900.png,red\n")
    with pytest.raises(CalituneError, match=r"line 3: there is no image 'unlabelled/900"):
        label(BATCH)
    BATCH.write_text("id,new_label,picked\nunlabelled/1.png,green,random.\n")
    with pytest.raises(CalituneError, match=r"line 2: picked is 'random\.'"):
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


def test_a_batch_in_excel_keeps_its_letters_its_doubts_and_later_answers(capsys):
    horse, marks = "\u062d\u0635\u0627\u0646", ["?", "\N{ARABIC QUESTION MARK}"]
    batch = filled_batch().replace({"new_label": {"red": horse}})
    random = batch.index[batch["picked"] == "random"]
    batch.loc[random[:5], "new_label"] = [*marks, "", "", ""]
    batch.to_csv(BATCH, index=False)
    label(BATCH)
    assert [saved().get(id) for id in batch["id"][random[:3]]] == ["cannot tell"] * 2 + [None]
    assert "3 images that were picked at random have no answer" in capsys.readouterr().out

    mended, retyped = batch["id"][:2]
    table = read(paths.CORRECTIONS)
    table.loc[table["id"] == mended, "new_label"] = "later"
    table.to_csv(paths.CORRECTIONS, index=False)
    batch.loc[1, "new_label"] = "retyped"
    batch.to_csv(BATCH, index=False)
    label(BATCH)
    assert (saved()[mended], saved()[retyped]) == ("later", "retyped")
    assert f"has for them now: {mended}" in capsys.readouterr().out

    next_images(20, BATCH)
    assert set(batch["id"][random[2:5]]) <= set(read(BATCH)["id"])
    assert BATCH.read_bytes().startswith(b"\xef\xbb\xbfid,") and horse in BATCH.read_text("utf-8")


def test_a_doubt_in_the_audits_table_leaves_an_answer_alone():
    paths.CORRECTIONS.write_text("id,new_label\nunlabelled/0.png,red\n")
    BATCH.write_text("id,label,suggested,new_label\nunlabelled/0.png,red,green,?\n")
    label(BATCH)
    assert saved() == {"unlabelled/0.png": "red"}


@pytest.mark.slow
def test_two_files_get_different_images_until_none_are_left(capsys):
    def ids(name):
        next_images(45, Path(name))
        return set(read(name)["id"])

    first = ids("a.csv")
    assert len(first | ids("b.csv")) == 90 and "these images too" not in capsys.readouterr().out
    assert len(ids("c.csv")) == 45 and "these images too" in capsys.readouterr().out
    for name in ("a.csv", "c.csv"):
        Path(name).unlink()
    assert ids("d.csv") == first


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


@pytest.mark.slow
def test_a_clone_gets_other_images_and_its_answers_merge(monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda bits: 7)
    for number in range(90, 270):
        image = Image.open(paths.UNLABELLED / f"{number - 90}.png")
        image.point(lambda value: value ^ 5).rotate(90).save(paths.UNLABELLED / f"{number}.png")
    Path(".gitattributes").write_text("corrections.csv merge=union\n")
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"], ["clone", ".", "clone"]):
        git(*command)
    batches = []
    for folder in (".", "clone"):
        monkeypatch.chdir(folder)
        with open_session() as session:
            batches.append({pick.id: truth(pick.id) for pick in session.next_batch(20)})
            session.record(batches[-1])
        git("commit", "-am", "Label")
    assert len(batches[0].keys() & batches[1].keys()) <= 5
    git("pull", "--no-rebase", "--no-edit")
    with open_session() as session:
        assert session.answers() == batches[0] | batches[1]


def test_random_picks_spread_over_subjects_and_favour_none():
    groups = ["large"] * 20 + [f"pair {n // 2}" for n in range(20)]
    entries = [Entry(str(n), b"", (), group=g, content=str(n)) for n, g in enumerate(groups)]
    counts = [
        Counter(entry.group for entry in _in_order_of_drawing(entries, seed)[:10])
        for seed in range(200)
    ]
    assert np.mean([each.pop("large") for each in counts]) == pytest.approx(5, abs=0.3)
    assert {count for each in counts for count in each.values()} == {1}


def test_a_batch_spreads_over_the_groups_that_were_found():
    by_tens = r"group_by: '/(\d?)\d\.png', image_size"
    paths.PARAMS.write_text((PARAMS % "auto").replace("image_size", by_tens))
    for number in range(10):
        (paths.UNLABELLED / f"{number}.png").rename(paths.UNLABELLED / f"9{number}.png")
    with open_session() as session:
        assert len({Path(pick.id).stem[0] for pick in session.next_batch(7)}) == 7


def test_look_alikes_are_all_offered_and_copies_and_broken_files_are_counted():
    rig = np.array(Image.open(paths.UNLABELLED / "0.png"))
    for number in range(15):
        rig[0, 0, 0] = number
        Image.fromarray(rig).save(paths.UNLABELLED / f"rig{number}.png")
    shutil.copy(paths.UNLABELLED / "1.png", paths.UNLABELLED / "copy.png")
    (paths.UNLABELLED / "broken.png").write_text("no picture")
    with open_session() as session:
        assert sum("rig" in pick.id for pick in session.next_batch(200)) == 15
        progress = session.progress()
    assert (progress.unlabelled, progress.copies, progress.unreadable) == (105, 1, 1)
    assert "1 exact copies" in progress.describe()


def test_taking_answers_back_restores_the_file_with_the_users_own_column():
    text = "id,note,new_label,picked\nunlabelled/0.png,ask Ann,red,random\n"
    paths.CORRECTIONS.write_text(text)
    first, second = (digest_of_file(paths.UNLABELLED / f"{n}.png")[:17] for n in range(2))
    with open_session() as session:
        session.record({"unlabelled/0.png": "rust", "unlabelled/1.png": "Cannot tell"})
        assert read(paths.CORRECTIONS).to_numpy().tolist() == [
            ["unlabelled/0.png", "ask Ann", "rust", "random", first],
            ["unlabelled/1.png", "", "cannot tell", "chosen", second],
        ]
        assert session.classes == ["rust"]
        session.record({"unlabelled/0.png": "red"})
        session.file.take_back(["unlabelled/1.png"])
    with_pictures = text.replace("picked", "picked,picture").replace("random", f"random,{first}")
    assert paths.CORRECTIONS.read_text() == with_pictures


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
