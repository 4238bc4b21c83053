"""Wrong labels and copies are planted, and must be found."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images
from sklearn.metrics import roc_auc_score

from calitune.checks import copies
from calitune.checks.audit import audit_labels
from calitune.checks.copies import find_copies
from calitune.core.outputs import Outputs
from calitune.core.pool import Pool
from calitune.core.split import Split, numbered_rows
from calitune.core.task import UNKNOWN, MultiLabel, SingleLabel
from calitune.network.inference import features_of


def audited(spread, wrong_proportion, rows=2000, seed=0):
    """Calibrated logits for five classes, with some labels then changed at random."""
    random = np.random.default_rng(seed)
    logits = spread * random.normal(size=(rows, 5))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    wrong = random.random(rows) < wrong_proportion
    labels[wrong] = (labels[wrong] + random.integers(1, 5, wrong.sum())) % 5
    outputs = Outputs(logits, labels, numbered_rows(rows), SingleLabel(tuple("abcde")))
    return *audit_labels(outputs, Path("suspects.csv")), wrong


def test_wrong_labels_come_first_and_are_counted():
    audit, table, wrong = audited(spread=8, wrong_proportion=0.1)
    assert list(table) == ["id", "label", "suggested", "score"]
    assert sorted(table["id"].astype(int)) == list(range(2000))
    assert table["score"].is_monotonic_decreasing
    assert roc_auc_score(wrong[table.index], table["score"]) > 0.95
    assert audit.estimated_wrong == pytest.approx(wrong.sum(), rel=0.2)
    assert all(
        wrong[s.row] and s.id == str(s.row) and s.label != s.suggested for s in audit.suspects
    )
    [finding] = audit.findings
    assert finding.code == "suspect_labels" and finding.table == "suspects.csv"
    assert (finding.wrong, finding.labels) == (audit.estimated_wrong, 2000)


@pytest.mark.parametrize("spread", [0.0, 1.0, 4.0])
@pytest.mark.parametrize("rows", [200, 2000])
def test_a_weak_models_own_mistakes_are_seldom_blamed_on_the_labels(spread, rows):
    alarms = [bool(audited(spread, 0, rows, seed)[0].findings) for seed in range(20)]
    assert sum(alarms) <= 3


def test_a_multi_label_row_is_as_suspect_as_its_least_likely_cell():
    random = np.random.default_rng(0)
    logits = 10 * random.normal(size=(1000, 4))
    cells = (logits + random.logistic(size=logits.shape) > 0).astype(np.int8)
    wrong = random.random(cells.shape) < 0.03
    cells = np.where(wrong, 1 - cells, cells)
    logits[0], cells[0] = [50, -50, 50, 50], [1, 1, 0, UNKNOWN]
    outputs = Outputs(logits, cells, numbered_rows(1000), MultiLabel(tuple("abcd")))
    audit, table = audit_labels(outputs, Path("suspects.csv"))
    assert table.iloc[0].tolist()[:3] == ["0", "a|b", "a|c"]
    assert roc_auc_score(wrong.any(1)[table.index], table["score"]) > 0.9
    assert audit.estimated_wrong == pytest.approx(wrong.sum(), rel=0.25)
    assert audit.findings[0].labels == 3999  # the known cells


def recompressed(picture):
    picture.save(file := io.BytesIO(), "JPEG", quality=60)
    return Image.open(file)


def test_resized_and_recompressed_copies_are_named_only_across_splits(probe):
    tiles = [
        Image.fromarray(photograph[top : top + 64, left : left + 64])
        for photograph in load_sample_images().images
        for top in range(100, 350, 64)
        for left in range(0, 576, 64)
    ]
    train, val, test = tiles[::3], tiles[1::3], tiles[2::3]
    train.append(recompressed(train[4]))  # within one split, which does no harm
    val.append(train[7].resize((40, 40)))
    test += [recompressed(train[6]), val[6].resize((150, 150), Image.Resampling.BILINEAR)]

    def split(name, pictures):
        images = np.stack([picture.resize((32, 32)) for picture in pictures])
        rows = numbered_rows(len(images)).map(lambda number: f"{name}{number}")
        return Split(images, np.zeros(len(images), int), rows)

    pool, held_out = Pool.of(split("train", train), split("val", val)), split("test", test)
    pool_features, test_features = (
        features_of(probe.model, s.images) for s in (pool.split, held_out)
    )
    [finding] = find_copies(pool, pool_features, held_out, test_features)
    assert finding.code == "near_duplicates"
    assert finding.pairs == [("train6", "test24"), ("train7", "val24"), ("val6", "test25")]


def test_digits_that_only_look_alike_are_no_copies(probe, digits):
    pool = Pool.of(digits[0].take(np.arange(200)), digits[0].take(np.arange(200, 320)))
    assert find_copies(pool, probe.features[:320], digits[1], probe.features[320:]) == []


def pairs_among(images, features, training):
    """The first rows train, the next one validates, and the rest are held out."""
    rows = Split(images, np.zeros(len(images), int), numbered_rows(len(images)))
    train, val, test = map(rows.take, np.split(np.arange(len(rows)), [training, training + 1]))
    pool = Pool.of(train, val)
    return copies.copied_pairs(pool, features[: training + 1], test, features[training + 1 :])


def textures(count, side, random):
    coarse = random.integers(256, size=(count, 8, 8, 3), dtype=np.uint8)
    return np.stack([Image.fromarray(each).resize((side, side)) for each in coarse])


def test_a_large_set_is_searched_in_small_blocks_and_no_copy_is_lost(monkeypatch, tmp_path):
    random = np.random.default_rng(0)
    images, features = textures(1500, 32, random), random.normal(size=(1500, 64))
    images[-100:] = [recompressed(Image.fromarray(image)) for image in images[:100]]
    features[-100:] = features[:100] + 0.5 * random.normal(size=(100, 64))
    np.save(tmp_path / "features.npy", features)
    mapped = np.load(tmp_path / "features.npy", mmap_mode="r")
    monkeypatch.setattr(copies, "BLOCK", 200)
    assert pairs_among(images, mapped, 1200) == [(row, 1400 + row) for row in range(100)]
    blocks = list(copies._blocks(np.zeros_like(images)))  # however alike the pictures are
    assert max(len(rows) for rows, _ in blocks) <= 200
    assert sorted(row for rows, is_own in blocks for row in rows[is_own]) == list(range(1500))


@pytest.mark.parametrize("light", ["ramp", "spot", "shadow"])
def test_two_surfaces_under_one_light_are_no_copies_and_one_surface_is(light):
    random = np.random.default_rng(0)
    y, x = np.mgrid[-1:1:64j, -1:1:64j]
    lights = {"ramp": (x + y) / 2, "spot": 1 - x**2 - y**2, "shadow": np.tanh(1.5 * x)}
    images = textures(30, 64, random)
    faint = (images[[0, 28]] - 128.0) / 12
    images[[0, 28]] = 128 + 100 * lights[light][..., None] + faint
    images[29] = recompressed(Image.fromarray(images[0]))
    assert pairs_among(images, random.normal(size=(30, 8)), 20) == [(0, 29)]
