"""Related images are found without being named, and numbering and kinds are not taken for them."""

import io
import shutil
import uuid
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.sparse import csgraph
from sklearn.datasets import load_sample_images

from calitune.core import paths
from calitune.core.errors import CalituneError
from calitune.core.workspace import Workspace
from calitune.dataset.facts import NearDuplicates, TooFewGroups
from calitune.dataset.pixels.cache import DecodedCache
from calitune.dataset.related import look
from calitune.reporting.findings import message_of
from tests.dataset.subjects import patch, scene, shot, stranger

AUGMENTED = ["", "_flip", "_rot90", "_crop"]


def name(scheme, subject, view):
    """`word` is a name without a digit, and `each` a number that starts anew in each class."""
    random = np.random.default_rng([2, subject])
    return scheme.format(
        s=subject,
        v=view,
        c="ab"[subject % 2],
        each=subject // 2,
        n=7 * (4 * subject + view) % 1009,
        mixed=view % 2,
        ending=AUGMENTED[view % 4],
        eye=["left", "right"][view % 2],
        word="".join(random.choice(list("bcdfghklmnp"), 6)),
        uuid=uuid.UUID(bytes=np.random.default_rng([subject, view]).bytes(16)),
    )


@pytest.fixture
def lay(put):
    """Save each subject's views under a naming scheme. Gives each id's subject."""

    def lay(scheme, picture=patch, subjects=range(40), views=range(4)):
        truth = {}
        for subject in subjects:
            for view in views:
                put(id := name(scheme, subject, view), picture(subject, view))
                truth[id] = subject
        return truth

    return lay


@pytest.fixture
def table(source):
    def table(truth, **columns):
        columns = {title: list(map(cell, truth.values())) for title, cell in columns.items()}
        pd.DataFrame({"path": list(truth), **columns}).to_csv(source / "t.csv", index=False)
        return "t.csv"

    return table


def manifest():
    return pd.read_csv(paths.MANIFEST, dtype=str, keep_default_na=False)


def partition(group_of):
    members = defaultdict(set)
    for id, group in group_of.items():
        members[group].add(id)
    return set(map(frozenset, members.values()))


def groups():
    return partition(dict(manifest()[["id", "group"]].to_numpy()))


def held_out():
    return set(manifest().query("split == 'test'")["id"])


def assert_kept_together(truth):
    rows = manifest()
    assert (rows.groupby(rows["id"].map(truth))[["group", "split", "fold"]].nunique() == 1).all(
        axis=None
    )
    assert 0.12 <= len(held_out()) / len(rows) <= 0.28


def codes(result):
    return {finding.code for finding in result.findings} - {"held_out_moved"}


@pytest.mark.parametrize(
    ("scheme", "by"),
    [
        ("{c}/img{s}{ending}.png", "file names"),
        ("{c}/clip{s:03}_frame{v:04}.png", "file names"),
        ("{c}/{c}-{s}-{v}.png", "file names"),
        ("{c}/P{s}{ending}x.png", "file names"),
        ("{c}/{uuid}_case{s}.png", "file names"),
        ("{c}/{word}_{v}.png", "file names"),
        ("{c}/患者{s}号{v}.png", "file names"),
        ("{c}/patient_{s:03}/view{v}.png", "folders"),
        ("{c}/{word}/{n}.png", "folders"),
        ("{c}/SOB/type{c}/SOB_14-{s}/{mixed}00X/{v}.png", "folders"),
    ],
)
def test_subjects_in_names_and_folders_stay_in_one_split_and_fold(run, lay, scheme, by, capsys):
    truth = lay(scheme, subjects=range(48))
    assert codes(run()) == set() and groups() == partition(truth)
    assert_kept_together(truth)
    assert list(manifest()) == ["id", "label", "split", "group", "fold"]
    [line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("groups")]
    assert f"192 of 192 images are related, by {by}. They form 48 groups" in line
    assert "set data.group_by to none" in line


def test_an_original_joins_copies_whose_names_only_contain_its_own(run, lay):
    truth = lay("{c}/{s}.png", views=[0]) | lay("{c}/{c}_original_{s}.png_{uuid}.png", views=[1, 2])
    run()
    assert groups() == partition(truth)


@pytest.mark.parametrize("layout", ["any/class", "group/class"])
def test_a_patients_folder_above_the_classes_is_one_group(run, lay, layout):
    truth = lay("{s}/{mixed}/{v}.png", stranger, range(12), range(6))
    truth |= lay("{s}/{mixed}/{v}.png", stranger, range(12, 13), range(12))
    run(layout=layout)
    assert groups() == partition(truth)
    assert_kept_together(truth)


@pytest.mark.parametrize(("picture", "is_shared"), [(stranger, True), (patch, False)])
def test_two_eyes_are_joined_by_their_label_or_by_their_look(run, lay, table, picture, is_shared):
    truth = lay("{s}_{eye}.png", picture, range(60), range(2))
    random = np.random.default_rng(0)
    run(table=table(truth, label=lambda s: s % 3 if is_shared else random.integers(3)))
    assert groups() == partition(truth)


def test_two_eyes_in_class_folders_may_have_two_labels(run, lay):
    truth = lay("{c}/patient{s:04}_{eye}.png", views=range(2))
    truth |= lay("a/patient{s:04}_{eye}.png", subjects=[40], views=[0])
    truth |= lay("b/patient{s:04}_{eye}.png", subjects=[40], views=[1])
    run()
    assert groups() == partition(truth)


@pytest.mark.parametrize("title", ["group", "patient_id", "lesion_id", "PatientID"])
def test_a_column_that_names_subjects_is_used_and_said(run, lay, table, title):
    truth = lay("{n}.png", stranger, range(20), range(3))
    columns = {
        "label": lambda s: s % 2,
        title: lambda s: f"x{s}",
        "sex": lambda s: "mf"[s % 4 // 2],
    }
    result = run(table=table(truth, **columns))
    assert groups() == partition(truth) and codes(result) == set()
    assert f"by the column {title!r}" in " ".join(result.census["choices"])
    run(table="t.csv", group_by="none")
    assert len(groups()) == 60


@pytest.mark.parametrize("title", ["wafer_id", "anything"])
def test_another_column_is_used_only_if_its_images_are_alike(run, lay, table, title):
    truth = lay("{n}.png", subjects=range(30), views=range(3))
    run(table=table(truth, label=lambda s: s % 2, **{title: str}))
    assert groups() == partition(truth)
    random = np.random.default_rng(0)
    run(
        table=table(
            truth, label=lambda _: random.integers(2), **{title: lambda _: random.integers(30)}
        )
    )
    assert len(groups()) == 90


def test_subjects_are_found_in_multi_label_data_and_scene_classes_are_none(run, lay, table):
    def tags(subject):
        return "|".join(tag for bit, tag in enumerate("xyz") if subject >> bit & 1)

    truth = lay("scene{s}_{v}.png")
    run(table=table(truth, label=tags), label_separator="|")
    assert groups() == partition(truth)
    random = np.random.default_rng(0)
    for scheme, kinds, views, label in [
        ("{word}{v:02}.png", 21, 24, lambda _: tags(random.integers(8))),
        ("{word}/{v:02}.png", 21, 66, lambda _: tags(random.integers(8))),
        ("{s}/{v:02}.png", 10, 20, tags),
    ]:
        truth = lay(scheme, subjects=range(kinds), views=range(views))
        run(table=table(truth, label=label), label_separator="|")
        assert len(groups()) == len(truth)


def test_a_dataframe_and_an_array_are_grouped_too(run, source):
    subjects = np.arange(120) // 3
    patches, shots = ([each(s, n) for n, s in enumerate(subjects)] for each in (patch, shot))
    run(pd.DataFrame({"path": patches, "label": subjects % 2, "patient": subjects}))
    assert set(manifest().groupby("group").size()) == {3}
    np.savez(source / "set.npz", images=shots, labels=subjects % 2)
    run(source=str(source / "set.npz"))
    assert groups() == partition({str(row): subject for row, subject in enumerate(subjects)})


@pytest.mark.parametrize(
    "scheme",
    [
        "{c}/{c}Forest_{each}.png",
        "{c}/cell{s:04}.png",
        "{c}/IMG_{each:04}.png",
        "{c}/photo ({each}).png",
        "{c}/{uuid}.png",
        "{c}/IMG_2024030{v}_{s}.png",
        "{c}/{eye}/{s}.png",
        "{c}/{eye}_{s}.png",
    ],
)
def test_numbering_a_classes_name_and_broad_folders_are_no_subjects(run, put, scheme, capsys):
    for subject in range(160):
        kind = subject // 2 % 2  # images of one kind do look alike
        put(name(scheme, subject, kind), patch(10 * kind + subject % 2, subject))
    run()
    assert len(groups()) == 160 and "groups:" not in capsys.readouterr().out


def test_many_kinds_of_very_different_sizes_are_no_subjects(run, lay):
    truth = {}
    for kind in range(100):
        size = 1 + 8 * (kind < 24)
        truth |= lay("{c}/{word}_{uuid}.png", subjects=[kind], views=range(size))
    run(task="multi")
    assert len(groups()) == len(truth)


def test_other_exposures_flips_and_turns_are_found_under_running_numbers(run, lay):
    def turned(subject, view):
        pixels = shot(subject, view)
        return [pixels, pixels, pixels[:, ::-1], np.rot90(pixels)][view]

    truth = lay("{c}/{n:05}.png", turned)
    result = run()
    assert all(len({truth[id] for id in group}) == 1 for group in groups())
    assert len(groups() & partition(truth)) >= 36
    assert "by look" in " ".join(result.census["choices"])


def test_what_all_aligned_pictures_share_joins_none(run, lay):
    lay("{c}/{s}.png", lambda s, v: np.uint8(0.8 * scene(999) + 0.2 * scene(s)), range(100), [0])
    run()
    assert len(groups()) == 100


def recompressed(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=60)
    return np.asarray(Image.open(file))


@pytest.mark.parametrize("light", ["ramp", "spot", "shadow"])
def test_two_surfaces_under_one_light_are_unrelated_and_one_surface_is_not(run, lay, put, light):
    y, x = np.mgrid[-1:1:64j, -1:1:64j]
    lights = {"ramp": (x + y) / 2, "spot": 1 - x**2 - y**2, "shadow": np.tanh(1.5 * x)}
    lay("{c}/{s}.png", stranger, range(28), [0])
    one, other = (np.uint8(128 + 100 * lights[light] + (scene(s, 64) - 128.0) / 8) for s in (1, 2))
    for id, pixels in {"one": one, "other": other, "again": recompressed(one)}.items():
        put(f"a/{id}.png", pixels)
    run()
    assert [group for group in groups() if len(group) > 1] == [{"a/one.png", "a/again.png"}]


def test_a_large_set_is_searched_in_small_blocks_and_hardly_a_relative_is_lost(monkeypatch):
    sketches = np.stack([*map(scene, range(1400)), *(shot(n, 0) for n in range(100))])
    monkeypatch.setattr(look, "BLOCK", 200)
    found = csgraph.connected_components(look.look_alikes(sketches, np.arange(1500)))[1]
    assert len(set(found[:1400])) == 1400 and (found[:100] == found[1400:]).mean() >= 0.98
    blocks = list(look._blocks(np.zeros_like(sketches)))  # however alike the pictures are
    assert set(np.concatenate(blocks)) == set(range(1500))
    assert sum(len(rows) ** 2 for rows in blocks) < 1500**2 / 4


@pytest.mark.parametrize("bursts", [4, 24])
def test_a_webcams_bursts_are_grouped_or_said_to_be_too_few(run, put, bursts):
    truth = {}
    for burst in range(bursts):
        room = scene(999, 144).copy()
        room[32:112, 32:112] = scene(burst, 80)
        for frame in range(12):
            top, left = np.random.default_rng([burst, frame]).integers(0, 3, 2)
            id = f"{'ab'[burst % 2]}/{burst // 2 * 12 + frame}.png"
            put(id, np.uint8(room[top : top + 142, left : left + 142] * (1 - frame / 100)))
            truth[id] = burst
    result = run()
    assert groups() == partition(truth)
    if bursts == 4:
        assert result.findings == [TooFewGroups(classes={"a": 2, "b": 2}, needed=3)]
    else:
        assert codes(result) == set()
        assert_kept_together(truth)


def test_a_pattern_names_the_subjects_and_none_finds_none(run, lay):
    truth = lay("{c}/x{n}-{s}y.png", stranger, range(6))
    run(group_by=r"-(\d+)y")
    assert dict(manifest()[["id", "group"]].to_numpy()) == {id: str(s) for id, s in truth.items()}
    lay("{c}/again{s}_{v}.png", shot)
    run(group_by="none")
    assert len(groups()) == 24 + 160
    for pattern, message in [("(z+)", "finds a subject in no image"), ("x", "parentheses")]:
        with pytest.raises(CalituneError, match=message):
            run(group_by=pattern)


@pytest.mark.parametrize(
    "scheme",
    [
        "{c}/img{s}{ending}.png",
        "{c}/case{s}/{v}.png",
        "{c}/case{each}/{v}.png",
        "{c}/{each}_{v}.png",
    ],
)
@pytest.mark.slow
def test_added_subjects_and_views_move_only_what_the_proportion_forces(run, lay, scheme):
    def by_draw(subjects, views):
        lay(scheme, patch, range(subjects), range(views))
        moves = [m for f in run().findings if f.code == "held_out_moved" for m in f.moves]
        return set(manifest()["id"]), held_out() ^ {id for move in moves for id in move.ids}

    old, before = by_draw(30, 2)
    assert before
    for subjects, views in [(30, 4), (61, 4)]:
        assert by_draw(subjects, views)[1] & old == before


def test_a_subject_keeps_its_draw_whether_or_not_its_name_holds_across_the_classes(run, lay):
    for label in "abcde":
        lay(label + "/case{s}/{v}.png", lambda s, v, c=label: patch(100 * ord(c) + s, v), range(15))
        if label == "b":
            run()
            before, across = held_out(), len(groups())
    run()
    assert (across, len(groups())) == (15, 75)
    assert {id for id in held_out() if id[0] in "ab"} == before


def test_a_move_that_a_new_relative_forces_is_named(run, lay, source, tmp_path, capsys):
    cache = DecodedCache(tmp_path / "decoded")
    old = lay("{c}/{n}.png", shot, range(60), [0])
    run(cache=cache)
    before = held_out()
    assert "Since the last run" not in capsys.readouterr().out
    lay("{c}/{n}.png", shot, range(10), [1])
    run(cache=cache)
    moved, lines = (held_out() & old.keys()) ^ before, capsys.readouterr().out.splitlines()
    said = " ".join(line for line in lines if line.startswith("Since the last run"))
    assert moved and all(old[id] < 10 and id in said for id in moved)
    assert "follow their relatives" in said


def test_an_upgraded_project_keeps_its_draw_for_images_without_relatives(run, lay):
    lay("{c}/img{s}{ending}.png", subjects=range(30))
    alone = lay("{c}/img{s}.png", subjects=range(30, 90), views=[0]).keys()
    run(split_by="content", group_by="none")
    before = held_out() & alone
    run(split_by="content")
    assert len(groups()) == 90 and held_out() & alone == before


def test_an_old_manifest_as_the_table_keeps_its_splits(run, lay, source):
    lay("{c}/img{s}{ending}.png")
    before = run(group_by="none").manifest
    manifest()[["id", "label", "split"]].to_csv(source / "old.csv", index=False)
    result = run(table="old.csv", path_column="id")
    assert result.manifest == before and codes(result) == {"group_overlap"}


def test_the_users_splits_stay_and_held_out_images_share_their_relatives_group(run, lay):
    truth = lay("train/{c}/part{s}_{v}.png", views=range(3))
    lay("test/{c}/part{s}_{v}.png", subjects=range(35, 45), views=[3, 4])
    result = run()
    assert held_out() == {id for id in result.manifest if id.startswith("test/")}
    [overlap] = result.findings
    assert sorted(overlap.groups) == [f"part{s}" for s in range(35, 40)]
    assert "never changes your own splits" in message_of(overlap)
    test, learnt = result.stores["test"], Workspace().pool().split.subjects
    assert set(test.ids[np.isin(test.subjects, learnt)]) == {
        name("test/{c}/part{s}_{v}.png", s, v) for s in range(35, 40) for v in (3, 4)
    }
    others = manifest().query("split != 'test'")
    assert partition(dict(others[["id", "group"]].to_numpy())) == partition(truth)


def test_the_users_held_out_images_join_no_training_images(run, lay, put):
    lay("train/{c}/case{s}_{v}.png")
    lay("test/{c}/case{s}_{v}.png", subjects=range(40, 50))
    before = run().files
    put("test/a/case0_9.png", patch(2, 0))  # one subject's name, and another's picture
    result = run()
    assert codes(result) == {"duplicates", "group_overlap"}
    changed = {name for name in before if before[name] != result.files[name]}
    assert changed == {"manifest.csv", "census.json", "test/images.npy", "test/rows.npz"}


def test_resized_and_recompressed_copies_are_named_only_across_splits(run, put):
    tiles = [
        photograph[top : top + 64, left : left + 64]
        for photograph in load_sample_images().images
        for top in range(100, 350, 64)
        for left in range(0, 576, 64)
    ]
    train, val, test = tiles[::3], tiles[1::3], tiles[2::3]
    train.append(recompressed(train[4]))  # within one split, which does no harm
    val.append(np.asarray(Image.fromarray(train[7]).resize((40, 40))))
    test += [recompressed(train[6]), np.asarray(Image.fromarray(val[6]).resize((150, 150)))]
    for split, pictures in {"train": train, "val": val, "test": test}.items():
        for number, pixels in enumerate(pictures):
            put(f"{split}/{'ab'[number < 3]}/{split}{number}.png", pixels)
    [found] = run().findings
    assert isinstance(found, NearDuplicates) and (found.judged, found.total) == (4, 51)
    assert {frozenset(Path(id).stem for id in group) for group in found.groups} == {
        frozenset(pair) for pair in [("train6", "test24"), ("train7", "val24"), ("val6", "test25")]
    }
    assert "Leave" not in message_of(found)


@pytest.mark.parametrize(
    ("labelled", "unlabelled"),
    [
        ("{c}/case{s}_{v}.png", "case{s}_{v}.png"),
        ("{c}/case{s}/{v}.png", "case{s}/{v}.png"),
        ("{c}/case{s}/{v}.png", "may/case{s}/{v}.png"),
    ],
)
def test_nothing_learns_from_a_held_out_images_unlabelled_relative(
    run, lay, source, labelled, unlabelled
):
    truth = lay(labelled, views=range(3))
    others = lay(f"pile/{unlabelled}", subjects=range(60), views=range(3, 6))
    shutil.move(source / "pile", "pile")
    run(unlabelled="pile")
    learnt = [others[id.replace("unlabelled", "pile")] for id in Workspace().unlabelled().ids]
    assert {s for s in learnt if s < 40} == set(range(40)) - {truth[id] for id in held_out()}
    assert set(np.bincount(learnt)) == {0, 3}


@pytest.mark.parametrize("scheme", ["{c}/case{s}/{v}.png", "{c}/{word}/{v}.png", "{c}/{s}_{v}.png"])
def test_a_large_batch_of_unlabelled_images_hides_no_subject(run, lay, source, scheme):
    truth = lay(scheme)
    before = run().manifest
    lay("pile/new/20240301_{s}.png", stranger, range(100, 300), [0])
    shutil.move(source / "pile", "pile")
    assert run(unlabelled="pile").manifest == before and groups() == partition(truth)
