from collections import Counter, defaultdict
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from calitune.core.errors import CalituneError
from calitune.dataset.entries import Entry
from calitune.dataset.folds import assign_folds
from calitune.dataset.params import DataParams
from tests.dataset.subjects import keyed


def images(label, count, split="train", per_group=None):
    return [
        Entry(
            f"{split}/{label}/{n}",
            Path(),
            (label,),
            split,
            per_group and f"{label}{n // per_group}",
        )
        for n in range(count)
    ]


def folds_of(entries, digests=None, own_val=False, **params):
    return assign_folds(keyed(entries, digests), DataParams(**params), own_val)


def folds_by_id(entries, **params):
    return {entry.id: entry.fold for entry in folds_of(entries, **params).entries}


def test_folds_are_stratified_and_even():
    entries = folds_of(images("a", 52) + images("b", 11) + images("c", 2, "val"), folds=5).entries
    assert [n for _, n in Counter(entry.fold for entry in entries).most_common()] == [13] * 5
    for label in "abc":
        counts = [sum(e.label == label and e.fold == fold for e in entries) for fold in range(5)]
        assert max(counts) - min(counts) <= 1


def test_folds_depend_only_on_the_seed_and_the_images_not_held_out():
    pool = images("a", 30) + images("b", 30)
    folds = folds_by_id(pool)
    assert folds_by_id(pool[::-1]) == folds != folds_by_id(pool, split_seed=1)
    held_out = images("a", 9, "test")
    assert folds_by_id(pool + held_out) == folds | {entry.id: None for entry in held_out}


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.tuples(st.sampled_from("abcde"), st.integers(0, 8)), min_size=12),
    st.integers(3, 5),
)
def test_groups_stay_whole_and_every_fold_leaves_each_class_to_train_on(rows, count):
    entries = [
        Entry(str(n), Path(), (label,), "train", f"g{g}") for n, (label, g) in enumerate(rows)
    ]
    assume(min(Counter(label for label, _ in set(rows)).values()) >= 2)
    assume(len({group for _, group in rows}) >= count + 1)
    spread = defaultdict(set)
    for entry in folds_of(entries, folds=count).entries:
        spread[entry.group].add(entry.fold)
        spread[entry.label].add(entry.fold)
    assert all(len(folds) == 1 for name, folds in spread.items() if name.startswith("g"))
    assert all(len(folds) > 1 for name, folds in spread.items() if not name.startswith("g"))
    assert set().union(*spread.values()) == set(range(count))


def test_copies_share_a_fold_across_train_and_val():
    train, val = images("a", 20), images("a", 20, "val")
    digests = {entry.id: entry.id.rpartition("/")[2].encode() for entry in train + val}
    folds = [entry.fold for entry in folds_of(train + val, digests).entries]
    assert folds[:20] == folds[20:]


@pytest.mark.parametrize(
    ("val", "options", "count"),
    [
        (images("a", 199, "val"), {}, 3),
        (images("a", 200, "val"), {}, 0),
        (images("a", 300, "val", per_group=2), {}, 3),
        (images("a", 9, "val"), {"own_val": True}, 0),
        (images("a", 9, "val"), {"own_val": True, "folds": 4}, 4),
        (images("a", 9, "val"), {"folds": 0}, 0),
        (images("lone", 1), {}, 0),
    ],
)
def test_auto_cross_validates_only_where_validation_is_small_and_not_the_users(val, options, count):
    result = folds_of(images("a", 20) + val, **options)
    assert result.count == count
    assert result.choice.startswith(f"folds: {count}")
    assert {entry.fold for entry in result.entries} == set(range(count or 3))


def test_too_little_data_lowers_auto_and_refuses_a_number():
    four_groups = images("a", 10, per_group=5) + images("b", 10, per_group=5)
    assert folds_of(four_groups).count == 3
    assert folds_of(images("a", 10, per_group=5)).count == 2
    with pytest.raises(CalituneError, match="only 4 groups"):
        folds_of(four_groups, folds=5)
    with pytest.raises(CalituneError, match="all images of 'c' fall in one fold"):
        folds_of(four_groups + images("c", 3, per_group=3), folds=2)


def test_the_stores_hold_the_folds_and_the_manifest_its_splits(run, fill, capsys):
    fill("a", "b", count=10)
    result = run()
    assert result.info.folds == 3
    assert "folds: 3 (auto" in capsys.readouterr().out
    assert ["fold" in store.rows for store in result.stores.values()] == [True, True, False]
    assert result.manifest == run(folds=0).manifest
