"""Held out stays held out, and a digest says which images were."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from calitune.core.outputs import Outputs
from calitune.core.split import Split, digest_of, numbered_rows
from calitune.core.task import task_named
from calitune.dataset.corrections import Corrections
from calitune.dataset.entries import Entry, Skipped
from calitune.dataset.facts import Move
from calitune.dataset.folds import assign_folds
from calitune.dataset.params import DataParams
from calitune.dataset.splits import assign_splits
from tests.dataset.subjects import digest_of_file, keyed

seeded = settings(derandomize=True, deadline=None, max_examples=40)


def drawn(content, seed=0):
    """The rule as the docs give it. Projects rely on it, so it may never change."""
    return hashlib.sha256(f"{seed}:{content}".encode()).hexdigest() < "3" * 64


def image(content, label="a", group=None, split=None):
    return Entry(f"{content}.png", Path(), tuple(label), split, group, content=str(content))


def images(label, held_out, others):
    """So many images of the class that the draw holds out, then so many that it does not."""

    def those(are_drawn):
        contents = (f"{label}{number}" for number in count())
        return (image(content, label) for content in contents if drawn(content) == are_drawn)

    return [*islice(those(True), held_out), *islice(those(False), others)]


def split(entries, copies=(), corrections=None, **params):
    """Each id's split, and the moves that the findings name."""
    digests = {entry.id: b"the same pixels" for entry in copies}
    result = assign_splits(keyed(entries, digests), DataParams(**params), corrections)
    return {e.id: e.split for e in result.entries}, moves_in(result)


def moves_in(result):
    return [move for finding in result.findings for move in finding.moves]


def held(split_of):
    return {id for id, split in split_of.items() if split == "test"}


@seeded
@given(
    st.lists(st.sampled_from(["add", "remove", "rename", "relabel", "correct"]), max_size=6),
    st.sampled_from(["single", "multi"]),
    st.booleans(),
    st.sampled_from([None, "train"]),
    st.randoms(use_true_random=True),
    st.integers(0, 2**32 - 1),
)
def test_no_chain_of_changes_moves_an_image(changes, task, grouped, own, random, seed):
    random.seed(seed)

    def labels():
        return tuple(random.sample("abc", random.randint(0, 2) if task == "multi" else 1))

    contents = count()

    def new(many):
        groups = [f"g{random.randrange(60)}" if grouped else None for _ in range(many)]
        return [image(next(contents), labels(), group, own) for group in groups]

    entries, corrections = new(120), Corrections()
    val = [image("own", split="val")] if own else []
    for change in ["add", *changes]:
        random.shuffle(entries)
        some, rest = entries[:10], entries[10:]
        if change == "correct":
            corrections.labels.update({entry.id: labels() for entry in some[:5]})
            corrections.left_out.update({entry.id: Skipped(entry.id, "") for entry in some[5:]})
        entries = {
            "add": entries + new(40),
            "remove": rest,
            "rename": [replace(entry, id=f"new {entry.id}") for entry in some] + rest,
            "relabel": [replace(entry, labels=labels()) for entry in some] + rest,
            "correct": entries,
        }[change]
        split_of, moves = split(entries + val, (), corrections, task=task, split_seed=seed)
        keys = {e.id: f"group {e.group}" if grouped else e.content for e in entries}
        by_draw = {id for id in keys if drawn(keys[id], seed)}
        assert held(split_of) == by_draw ^ {id for move in moves for id in move.ids}
        assert not moves or (grouped and abs(len(by_draw) / len(keys) - 0.2) > 0.08)


@settings(seeded, max_examples=200)
@given(
    st.lists(st.tuples(st.sets(st.sampled_from("abcd")), st.integers(0, 5), st.integers(0, 9))),
    st.integers(0, 99),
)
def test_in_any_small_set_units_stay_whole_labels_train_and_every_move_is_named(rows, seed):
    rows = rows[:4]  # the fewer the images, the more often a draw is overridden
    entries = [
        image(n, sorted(row[0]), f"g{row[1]}" if row[1] else None) for n, row in enumerate(rows)
    ]
    digests = {entry.id: bytes([row[2]]) for entry, row in zip(entries, rows, strict=True)}
    entries += [image(name, "e") for name in "xyz"]
    result = assign_splits(keyed(entries, digests), DataParams(task="multi", split_seed=seed))
    moved = {id for move in moves_in(result) for id in move.ids}
    places = defaultdict(set)
    for entry in result.entries:
        for link in filter(None, (entry.group, digests.get(entry.id))):
            places[link].add(entry.split)
        assert (drawn(entry.key, seed) != (entry.split == "test")) == (entry.id in moved)
    assert all(len(found) == 1 for found in places.values())
    assert {entry.split for entry in result.entries} == {"train", "val", "test"}
    trained = {label for e in result.entries if e.split == "train" for label in e.labels}
    assert trained == {label for entry in entries for label in entry.labels}


def test_a_picture_and_its_copy_are_drawn_as_one_of_them_and_so_fairly():
    entries = images("a", 200, 800)
    before, order = held(split(entries)[0]), np.random.default_rng(0).permutation(1000)
    pairs = [[entries[row] for row in pair] for pair in order.reshape(-1, 2)]
    digests = {entry.id: pair[0].id for pair in pairs for entry in pair}
    after = {
        e.id
        for e in assign_splits(keyed(entries, digests), DataParams()).entries
        if e.split == "test"
    }
    for first, second in pairs:
        assert (first.id in after) == (second.id in after)
        assert (first.id in after) in (first.id in before, second.id in before)
    assert 160 < len(after) < 240


@seeded
@given(st.lists(st.integers(2, 12), min_size=30, max_size=60), st.integers(0, 300), st.integers())
def test_about_a_fifth_is_held_out_whatever_the_groups_sizes(sizes, largest, seed):
    sizes = [min(largest, 2 * sum(sizes)), *sizes]
    entries = [
        image(f"{g} {n}", group=f"g{g}") for g, size in enumerate(sizes) for n in range(size)
    ]
    split_of, moves = split(entries, split_seed=seed % 1000)
    assert 0.12 <= len(held(split_of)) / len(entries) <= 0.28
    assert {move.cause for move in moves} <= {"proportion"}


def test_a_copy_of_a_grouped_image_follows_the_group():
    name = next(f"g{number}" for number in count() if not drawn(f"group g{number}"))
    group, entries = [image(f"in {n}", group=name) for n in range(3)], images("a", 5, 20)
    split_of, moves = split(entries + group, [entries[0], group[0]])
    assert held(split_of) == {entry.id for entry in entries[1:5]}
    assert moves == []


def test_a_class_that_is_all_drawn_gives_up_its_smallest_unit():
    names = islice((f"g{number}" for number in count() if drawn(f"group g{number}")), 3)
    sizes = zip(names, (3, 1, 2), strict=True)
    rare = [image(f"{name} {n}", "b", name) for name, size in sizes for n in range(size)]
    split_of, moves = split(images("a", 5, 40) + rare)
    assert [split_of[entry.id] for entry in rare] == ["test"] * 3 + ["train"] + ["test"] * 2
    assert moves == [Move(ids=[rare[3].id], is_held_out=False, cause="untrained class", label="b")]


def test_corrections_take_a_training_image_from_validation_before_the_held_out_set():
    rare = images("b", 2, 2)
    entries = images("a", 5, 20) + rare
    before, _ = split(entries)
    [trained], [validated] = ([e.id for e in rare if before[e.id] == s] for s in ("train", "val"))
    split_of, moves = split(entries, corrections=Corrections(labels={trained: ("a",)}))
    assert (split_of, moves) == (before | {validated: "train"}, [])
    split_of, moves = split(
        entries, corrections=Corrections(labels={trained: ("a",), validated: ("a",)})
    )
    [moved] = held(before) - held(split_of)
    assert [move.ids for move in moves] == [[moved]] and split_of[moved] == "train"


@pytest.mark.parametrize(("held_out", "cause"), [(0, "empty test"), (2, "empty val")])
def test_a_tiny_set_still_has_every_split(held_out, cause):
    split_of, moves = split(
        images("a", held_out, 3 - held_out) + images("b", held_out, 3 - held_out)
    )
    assert set(split_of.values()) == {"train", "val", "test"}
    assert [move.cause for move in moves] == [cause]


def test_validation_and_folds_are_stratified_and_an_added_image_changes_few():
    def placed(entries):
        entries = assign_splits(keyed(entries), DataParams()).entries
        return assign_folds(entries, DataParams(folds=5), own_val=False).entries

    entries = images("a", 40, 160) + images("b", 20, 80)
    before = placed(entries)
    assert Counter(e.label for e in before if e.split == "val") == {"a": 30, "b": 15}
    assert set(Counter((e.label, e.fold) for e in before if e.split != "test").values()) == {32, 16}
    for added in images("a", 0, 170)[160:]:
        pairs = list(zip(before, placed([*entries, added]), strict=False))
        assert sum(old.split != new.split for old, new in pairs) <= 1
        assert sum(old.fold != new.fold for old, new in pairs) <= 4
    renamed = placed([replace(entry, id=entry.id[::-1]) for entry in entries])
    assert [(e.split, e.fold) for e in renamed] == [(e.split, e.fold) for e in before]


@pytest.mark.parametrize("own", [None, "train"])
def test_an_exact_held_out_set_is_cut_by_name_in_the_asked_proportion(own):
    entries = [image(n, split=own) for n in range(50)] + [image("v", split="val")] * bool(own)
    split_of, _ = split(entries, held_out="exact")
    assert split_of == split(entries, held_out="exact", split_by="name")[0]
    assert len(held(split_of)) == 10


def held_out_of(result):
    test = result.stores["test"]
    return set(test.ids), digest_of(test, result.info.classes)


@pytest.mark.parametrize("by", ["picture", "content"])
def test_100_images_added_to_90_move_none(run, fill, source, by):
    fill("a", "b", count=45)
    old, (before, digest) = set(run().manifest), held_out_of(run(split_by=by))
    fill("a/new", "b/new", count=50)
    after, new_digest = held_out_of(run(split_by=by))
    assert after & old == before and new_digest != digest
    keys = {p: hashlib.sha256(p.read_bytes()).hexdigest()[:32] for p in source.rglob("*.png")}
    keys = keys if by == "content" else {path: digest_of_file(path) for path in keys}
    assert {source / id for id in after} == {path for path in keys if drawn(keys[path])}


def test_the_digest_changes_with_held_out_images_and_labels_alone(run, put, source):
    for number in range(30):
        put(f"{'bc'[number % 2]}/{number}.jpg", side=64)  # image_size changes its decoding
    ids, digest = held_out_of(run())
    assert yaml.safe_load(digest).startswith("pictures-")
    for settings_ in ({"image_size": 64}, {"fit": "pad", "bands": [2], "window": [0, 99]}):
        assert held_out_of(run(**settings_)) == (ids, digest)

    first, second, *_ = sorted(ids)
    (source / first).rename(source / first.replace("/", "/z"))
    others = [id for id, (_, split) in run().manifest.items() if split != "test"]
    (source / "a").mkdir()  # a new first class, which renumbers the others
    for id in others[:3]:
        (source / id).rename(source / "a" / Path(id).name)
    (source / others[-1]).unlink()
    assert held_out_of(run())[1] == digest

    corrected = run(corrections=pd.DataFrame({"id": [second], "new_label": ["a"]}))
    assert second in held_out_of(corrected)[0] and held_out_of(corrected)[1] != digest


def test_the_digest_sees_a_file_replaced_under_its_name(run, fill, put):
    fill("train/a", "train/b", "test/a")
    ids, digest = held_out_of(run())
    put("test/a/0.png", np.zeros((8, 8), np.uint8))
    assert held_out_of(run())[0] == ids and held_out_of(run())[1] != digest


def test_logits_have_the_digest_of_their_split_and_unknown_labels_count(tmp_path):
    targets = np.array([[1, 0], [0, 1]], np.int8)
    rows = numbered_rows(2).assign(content=["x", "y"])
    digest = digest_of(Split([], targets, rows), "ab")
    Outputs(np.zeros((2, 2)), targets, rows, task_named("multi", "ab")).save(tmp_path / "test.npz")
    assert digest_of(Outputs.load(tmp_path / "test.npz").take(np.array([1, 0])), "ab") == digest
    assert digest_of(Split([], np.array([1, 0]), rows), "ba") == digest
    assert digest_of(Split([], np.array([[1, -1], [0, 1]]), rows), "ab") != digest


def test_a_row_from_another_folder_moves_nothing_in_a_dataframe(run, fill, source, tmp_path):
    fill("a", "b", count=20)
    files = sorted(source.rglob("*.png"))
    frame = pd.DataFrame({"path": files, "label": [file.parent.name for file in files]})
    ids, digest = held_out_of(run(frame))
    assert held_out_of(run(frame.assign(path=[file.read_bytes() for file in files])))[1] == digest
    Image.new("L", (8, 8)).save(tmp_path / "other.png")
    frame.loc[len(frame)] = [tmp_path / "other.png", "a"]
    assert {id for id in held_out_of(run(frame))[0] if "other" not in id} == ids


def test_a_row_without_a_group_renames_no_numbered_group(run, fill, source):
    fill("a", "b", count=20)
    files = sorted(source.rglob("*.png"))
    rows = [(file, file.parent.name, number // 2) for number, file in enumerate(files)]
    before, after = (
        held_out_of(run(pd.DataFrame(each, columns=["path", "label", "p"]), group_column="p"))[0]
        for each in (rows[1:], [(files[0], "a", None), *rows[1:]])
    )
    assert after - {"a/0.png"} == before


def test_rows_of_an_array_keep_their_split_wherever_they_stand(run, source):
    pixels = np.random.default_rng(0).integers(0, 256, (90, 16, 16, 3), dtype=np.uint8)

    def held_rows(order, images):
        np.savez(source / "set.npz", images=images, labels=order % 2)
        return {order[int(id)] for id in held_out_of(run(source=str(source / "set.npz")))[0]}

    before = held_rows(np.arange(50), pixels[:50])
    order = np.random.default_rng(1).permutation(90)
    after = held_rows(order, np.asfortranarray(pixels[order]))
    assert {row for row in after if row < 50} == before


def test_a_class_with_no_held_out_image_is_named(run, fill, source, capsys):
    fill("a", "b", count=20)
    for id in held_out_of(run())[0]:
        if id.startswith("b"):
            (source / id).unlink()
    assert "No image of" not in capsys.readouterr().out
    run()
    printed = capsys.readouterr().out
    assert "No image of 'b' is held out" in printed and "only roughly 20%" in printed
