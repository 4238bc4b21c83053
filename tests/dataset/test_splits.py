"""Splits under `data.split_by: name`. test_held_out.py has those by picture."""

from collections import Counter, defaultdict
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calitune.core.errors import CalituneError
from calitune.dataset.entries import Entry
from calitune.dataset.params import DataParams
from calitune.dataset.splits import assign_splits
from tests.dataset.subjects import keyed

seeded = settings(derandomize=True, deadline=None, max_examples=40)
seeds = st.integers(0, 2**32 - 1)


def images(label, count, start=0, split=None, per_group=None):
    return [
        Entry(f"{label}/{n}", Path(), (label,), split, per_group and f"{label}{n // per_group}")
        for n in range(start, start + count)
    ]


def splits(entries, digests=None, **params):
    assigned = assign_splits(keyed(entries, digests), DataParams(split_by="name", **params)).entries
    return {entry.id: entry.split for entry in assigned}


def test_each_class_is_cut_in_the_asked_shares():
    split_of = splits(images("a", 200) + images("b", 20) + images("c", 3))
    assert Counter(f"{id[0]} {split}" for id, split in split_of.items()) == {
        **{"a train": 130, "a val": 30, "a test": 40},
        **{"b train": 13, "b val": 3, "b test": 4},
        **{"c train": 1, "c val": 1, "c test": 1},
    }


def test_the_seed_changes_the_splits_and_the_order_does_not():
    entries = images("a", 50)
    assert splits(entries) == splits(entries[::-1]) != splits(entries, split_seed=1)


@seeded
@given(st.integers(60, 200), st.integers(1, 5), st.sampled_from([None, 2]), seeds)
def test_added_images_move_nothing_between_train_and_test(count, added, per_group, seed):
    old = images("a", count, per_group=per_group)
    before = splits(old, split_seed=seed)
    after = splits(old + images("a", added, count, per_group=per_group), split_seed=seed)
    assert all({before[id], after[id]} != {"train", "test"} for id in before)


def test_an_added_copy_follows_its_original():
    old = images("a", 100)
    before = splits(old)
    for original in old[:20]:
        copy = Entry(f"{original.id} copy", Path(), ("a",))
        after = splits([*old, copy], {original.id: b"same", copy.id: b"same"})
        assert after[copy.id] == after[original.id]
        assert {before[original.id], after[original.id]} != {"train", "test"}


@seeded
@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 15), st.integers(0, 40))), seeds)
def test_neither_a_group_nor_a_picture_spans_two_splits(rows, seed):
    linked = [Entry(str(n), Path(), (row[0],), None, f"g{row[1]}") for n, row in enumerate(rows)]
    digests = {str(n): bytes([row[2]]) for n, row in enumerate(rows)}
    split_of = splits(linked + images("a", 3) + images("b", 3), digests, split_seed=seed)
    seen = defaultdict(set)
    for entry in linked:
        seen[entry.group].add(split_of[entry.id])
        seen[digests[entry.id]].add(split_of[entry.id])
    assert all(len(found) == 1 for found in seen.values())
    assert set(split_of.values()) == {"train", "val", "test"}


def test_a_rare_class_inside_mixed_groups_reaches_every_split():
    rare = [Entry(f"rare/{n}", Path(), ("rare",), None, f"a{n}") for n in range(3)]
    split_of = splits(images("a", 200, per_group=5) + rare)
    assert {split_of[entry.id] for entry in rare} == {"train", "val", "test"}


@pytest.mark.parametrize(("own", "missing", "count"), [("test", "val", 15), ("val", "test", 20)])
def test_a_missing_split_comes_out_of_train(own, missing, count):
    kept = images("a", 7, start=100, split=own)
    split_of = splits(images("a", 100, split="train") + kept, held_out="exact")
    assert Counter(split_of.values()) == {"train": 100 - count, missing: count, own: 7}
    assert {split_of[entry.id] for entry in kept} == {own}


def test_what_cannot_be_split_is_named():
    with pytest.raises(CalituneError, match=r"3 different images .* 'b' has 2"):
        splits(images("a", 9) + images("b", 2))
    with pytest.raises(CalituneError, match=r"3 groups .* 'a' has 2"):
        splits(images("a", 10, per_group=5))
    with pytest.raises(CalituneError, match="less than 1"):
        splits(images("a", 9), val_fraction=0.5, test_fraction=0.5)


@seeded
@given(st.integers(20, 200), st.sampled_from([None, 2]), seeds)
def test_with_only_train_and_val_no_added_image_moves_a_held_out_one(count, per_group, seed):
    def train(count):
        return [e for name in "abc" for e in images(name, count, 0, "train", per_group)]

    val = images("a", 5, start=1000, split="val")
    before = splits(train(count) + val, split_seed=seed)
    after = splits(train(count + 50) + val, split_seed=seed)
    assert all(after[id] == "test" for id in before if before[id] == "test")
    assert 0.05 < list(after.values()).count("test") / len(after) < 0.4


def test_a_handful_of_images_still_has_a_held_out_set():
    entries = images("a", 2, split="train") + images("a", 1, start=9, split="val")
    for seed in range(10):
        assert sorted(splits(entries, split_seed=seed).values()) == ["test", "train", "val"]
