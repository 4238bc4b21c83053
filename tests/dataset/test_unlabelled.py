"""Unlabelled images and their answers: what is learnt from, what trains and what judges."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from calitune.core import paths
from calitune.core.errors import CalituneError
from calitune.core.workspace import Workspace
from calitune.dataset.params import DataParams
from calitune.dataset.units import is_drawn
from tests.dataset.subjects import digest_of_file


@pytest.fixture
def pile(source):
    """Put `count` smooth pictures into data/unlabelled. Gives the ids drawn and those not."""

    def pile(count, side=16):
        paths.UNLABELLED.mkdir(parents=True, exist_ok=True)
        drawn, free = [], []
        for number in range(count):
            path = paths.UNLABELLED / f"{number:03}.png"
            smooth(1000 + number, side).save(path)
            held_out = is_drawn(digest_of_file(path), DataParams())
            (drawn if held_out else free).append(f"unlabelled/{path.name}")
        return drawn, free

    return pile


@pytest.fixture
def alone(run):
    """Prepare a project that has no source, from rows of id, new_label and picked."""

    def alone(rows, **data):
        table = pd.DataFrame(rows, columns=["id", "new_label", "picked"])
        return run(corrections=table, source="data/unlabelled", **data)

    return alone


def smooth(seed, side):
    noise = gaussian_filter(np.random.default_rng(seed).random((side, side)), side / 12)
    return Image.fromarray(np.uint8(255 * (noise - noise.min()) / np.ptp(noise)))


def answers(ids, picked):
    return [(id, "ab"[row % 2], picked) for row, id in enumerate(ids)]


def learnt():
    return set(Workspace().unlabelled().ids)


def test_unlabelled_images_change_nothing_about_the_labelled_ones(run, fill, pile, capsys):
    fill("cat", "dog", count=10)
    before = run().files
    assert learnt() == set()
    drawn, free = pile(40)
    after = run().files
    same = [name for name in before if not name.startswith(("unlabelled", "census"))]
    assert [after[name] for name in same] == [before[name] for name in same]
    assert learnt() == set(free)
    assert (
        f"{len(free)} images may be learnt from. Set aside {len(drawn)} " in capsys.readouterr()[0]
    )


def test_no_copy_of_a_held_out_image_is_learnt_from(run, source, pile):
    for number, split in enumerate(["train", "val", "test"] * 8):
        folder = source / split / "ab"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        smooth(number, 48).save(folder / f"{number}.png")
    drawn, free = pile(30, side=48)
    for number, path in enumerate(source.glob("test/*/*")):
        shutil.copy(path, paths.UNLABELLED / f"same{number}.png")
        Image.open(path).resize((40, 40)).save(paths.UNLABELLED / f"small{number}.jpg", quality=80)
    run(image_size=32)
    assert learnt() == {*drawn, *free}  # the source has its own test split, so none is drawn


def test_copies_are_learnt_from_or_set_aside_together(run, fill, pile):
    fill("cat", "dog", count=10)
    drawn, free = pile(40, side=48)
    for id in drawn:
        Image.open(Path("data", id)).save(Path("data", id).with_suffix(".jpg"), quality=90)
    run(image_size=32)
    kept = [id for id in drawn if id in learnt()]  # each pair is drawn as one of its pictures
    assert learnt() == {*free, *kept, *(id.replace(".png", ".jpg") for id in kept)}
    assert len(kept) < len(drawn)


def test_a_tables_rows_without_a_label_go_with_their_groups(run, put, source):
    rows = [(f"{n}.png", "ab"[n % 2], f"p{n // 2}") for n in range(60)]
    rows += [(f"blank{n}.png", "", f"p{n}") for n in range(30)]
    for name, *_ in rows:
        put(name)
    pd.DataFrame(rows, columns=["path", "label", "who"]).to_csv(source / "t.csv", index=False)
    settings = {"table": "t.csv", "group_column": "who"}
    manifest = run(**settings).manifest
    free = [n for n in range(30) if manifest[f"{2 * n}.png"][1] != "test"]
    assert learnt() == {f"blank{n}.png" for n in free} and len(free) < 30

    table = pd.DataFrame({"id": [f"blank{n}.png" for n in free[:9]], "new_label": "a"})
    run(corrections=table, **settings)
    pool, rest = Workspace().pool(), Workspace().unlabelled()
    groups = pool.split.rows["group"].to_numpy()
    for fold in pool.folds:
        judges = set(groups[fold.validation])
        assert set(fold.training) == {
            row for row, group in enumerate(groups) if group not in judges
        }
        assert set(rest.rows["group"][pool.unrelated(rest, fold)]) == {*rest.rows["group"]} - judges


def test_the_unlabelled_folder_may_be_listed_in_the_table_too(run, fill, source):
    fill("cat", "dog", "unlabelled")
    rows = [f"{name}/{n}.png,{name}" for name in ("cat", "dog") for n in range(5)]
    (source / "t.csv").write_text("\n".join(["path,label", *rows, "unlabelled/0.png,cat"]))
    result = run(table="t.csv", unlabelled=str(source / "unlabelled"))
    assert result.manifest["unlabelled/0.png"][0] == "cat"
    assert learnt() and "unlabelled/0.png" not in learnt()


def test_a_sources_loose_and_unlabelled_files_count_but_not_its_test_folder(run, fill, put):
    fill("train/cat", "train/dog", "test/cat", "test/dog", "unlabelled", "test/unknown")
    put("train/loose.png")
    run()
    assert learnt() == {"train/loose.png", *(f"unlabelled/{n}.png" for n in range(5))}


def test_the_unlabelled_folder_inside_the_source_is_no_class(run, fill, source):
    fill("cat", "dog", "pile", count=10)
    assert run(unlabelled=str(source / "pile")).info.classes == ["cat", "dog"]
    assert learnt() and all(id.startswith("unlabelled/") for id in learnt())


@pytest.mark.parametrize("data", [{}, {"folds": 0}, {"split_by": "name", "held_out": "exact"}])
def test_chosen_images_only_train_and_random_ones_validate_or_are_held_out(alone, pile, data):
    drawn, free = pile(80)
    random, chosen = free[:30], free[30:50]
    rows = answers(random + drawn[1:], "random") + answers([*chosen[1:], drawn[0]], "chosen")
    result = alone([*rows, (chosen[0], "a", ""), (free[50], "Cannot tell", "random")], **data)

    assert set(result.stores["test"].ids) == set(drawn[1:])
    assert drawn[0] not in result.manifest
    assert learnt() == set(free[51:])
    pool = Workspace().pool()
    ids = pool.split.ids
    for each in (pool, pool.cross_validated()):
        assert set(ids[each.validation]) <= set(random)
        assert all(set(chosen) <= set(ids[fold.training]) for fold in each.folds)
    assert set(ids[pool.cross_validated().validation]) == set(random)
    assert set(ids[pool.audited().validation]) == {*random, *chosen}


def test_answers_move_none_of_the_sources_images(run, fill, pile):
    fill("a", "b", count=15)
    drawn, free = pile(40)
    settings = {"split_by": "name", "held_out": "exact", "folds": 0}
    before = run(**settings).manifest
    table = pd.DataFrame(answers(drawn + free, "random"), columns=["id", "new_label", "picked"])
    after = run(corrections=table, **settings).manifest
    assert before.items() <= after.items()
    assert {after[id][1] for id in free} == {"val"}


def test_the_only_answer_of_a_class_trains_or_is_skipped_if_held_out(alone, pile):
    drawn, free = pile(60)
    rows = answers(free[:20] + drawn[:4], "random")
    rows += [(free[20], "chosen", "chosen"), (free[21], "drawn", "random")]
    result = alone([*rows, (drawn[4], "held out", "random")])
    assert result.info.classes == ["a", "b", "chosen", "drawn"] and result.info.folds == 3
    assert result.census["skipped"] == [
        {"id": drawn[4], "reason": "until its class has a training image"}
    ]


def test_a_misspelt_class_is_named_and_numbered_ones_are_not(alone, pile, capsys):
    drawn, free = pile(60)
    rows = [(id, ["forest", "grade 1"][n % 2], "random") for n, id in enumerate(free[:20] + drawn)]
    typed = zip(free[20:], ["forrest", "grade 2", "FOREST"], "   ", strict=False)
    assert alone([*rows, *typed]).info.classes == ["forest", "forrest", "grade 1", "grade 2"]
    [line] = [line for line in capsys.readouterr().out.splitlines() if "spelt nearly" in line]
    assert "'forrest' (1 labelled) is spelt nearly as 'forest'" in line


def test_too_few_answers_lead_to_the_labelling_command(alone, pile):
    _, free = pile(20)
    for rows in ([], answers(free[:1], "random"), answers(free, "chosen")):
        with pytest.raises(CalituneError, match="`calitune label`"):
            alone(rows)


def test_a_labelled_image_that_moved_or_went_is_named(alone, pile):
    drawn, free = pile(30)
    rows = answers(free + drawn, "random")
    (paths.UNLABELLED / "old").mkdir()
    Path("data", free[0]).rename(paths.UNLABELLED / "old" / Path(free[0]).name)
    Path("data", free[1]).unlink()
    with pytest.raises(CalituneError, match=r"(?s)moved to 'unlabelled/old/.*Put it back"):
        alone(rows)
    assert len(alone(rows, skip_unreadable=True).manifest) == 28


def test_a_broken_unlabelled_file_stops_a_run_only_once_it_has_a_label(alone, pile):
    drawn, free = pile(30)
    rows = answers(free + drawn, "random")
    (paths.UNLABELLED / "broken.png").touch()
    assert alone(rows).census["skipped"][0]["id"] == "unlabelled/broken.png"
    with pytest.raises(CalituneError, match="cannot be read"):
        alone([*rows, ("unlabelled/broken.png", "a", "")])


def test_multi_label_answers_need_the_task_multi(alone, pile):
    drawn, free = pile(40)
    cells = ["a|b", "no label", "b", "A"]
    rows = [(id, cells[n % 4], "random") for n, id in enumerate(free[:20] + drawn)]
    with pytest.raises(CalituneError, match=r"set data\.task to multi"):
        alone(rows)
    assert alone(rows, task="multi").manifest[free[0]][0] == "a|b"
    assert Workspace().unlabelled().targets.shape == (len(free) - 20, 2)


def test_a_class_of_two_source_images_is_accepted_and_they_only_train(run, fill, pile):
    fill("a", "b", count=2)
    drawn, free = pile(30)
    table = pd.DataFrame(answers(drawn + free, "random"), columns=["id", "new_label", "picked"])
    assert run(corrections=table).manifest["a/0.png"] == ("a", "train")
    assert Workspace().pool().chosen.sum() == 4
