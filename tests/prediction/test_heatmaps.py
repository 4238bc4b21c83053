"""Heatmaps find a planted mark."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from calitune import Predictor
from calitune.core.dataset import DatasetInfo, Preprocessing
from calitune.core.pool import Pool
from calitune.core.shape import Shape
from calitune.core.split import Split
from calitune.dataset.pixels.raster import resized
from calitune.network.classifier import Classifier
from calitune.network.feature_cache import apply_model
from calitune.network.heatmaps import heat_of, of_worst_mistakes
from calitune.network.overlays import hottest
from calitune.network.params import ModelParams
from calitune.probe.probe import train_probe

MARK = 8


def planted(count, seed):
    """Grey noise. Every other picture has a yellow square somewhere, whose centre is returned."""
    random = np.random.default_rng(seed)
    images = random.integers(60, 140, size=(count, 32, 32, 1), dtype=np.uint8).repeat(3, axis=3)
    corners, targets = random.integers(32 - MARK, size=(count, 2)), np.arange(count) % 2
    for image, (top, left) in zip(images[1::2], corners[1::2], strict=True):
        image[top : top + MARK, left : left + MARK] = (255, 255, 0)
    rows = pd.DataFrame({"id": [f"{seed}-{row}" for row in range(count)]})
    return Split(images, targets, rows.assign(fold=np.arange(count) % 5)), corners[1::2] + MARK / 2


def found(maps, centres):
    """The share of maps that are hottest on the mark or beside it. By chance it is a sixth."""
    peaks = np.array([np.unravel_index(each.argmax(), each.shape) for each in maps])
    return (
        np.abs((peaks + 0.5) * 32 / len(maps[0]) - centres).max(axis=1) <= MARK / 2 + 2.5
    ).mean()


@pytest.fixture(scope="module")
def marked():
    return Pool.of(planted(120, 0)[0], planted(60, 1)[0])


def trained(backbone, pool, size=32):
    preprocessing = Preprocessing(size=size, fit="squash")
    info = DatasetInfo(classes=["clean", "marked"], preprocessing=preprocessing)
    blank = Classifier.create(ModelParams(backbone=backbone, weights="random"), info, seed=0)
    return train_probe(blank, pool, "all").model


@pytest.fixture(scope="module")
def model(marked):
    return trained("timm:test_resnet", marked)


@pytest.mark.slow
def test_a_transformers_map_is_hottest_on_the_mark(marked):
    split, centres = planted(40, 2)
    model = trained("timm:test_vit", marked, size=128)  # 8 × 8 patches
    assert found(heat_of(model, split.images[1::2], np.ones(20, int)), centres) >= 0.9


def test_predict_draws_its_heatmap_red_on_the_mark(calitune, make_bundle, model, marked, tmp_path):
    split, centres = planted(40, 2)
    np.savez(tmp_path / "new.npz", images=split.images[1::2])
    bundle, maps = make_bundle(model, marked), tmp_path / "maps"
    calitune(
        "predict", bundle, tmp_path / "new.npz", "--out", tmp_path / "a.csv", "--heatmaps", maps
    )
    pictures = [np.asarray(Image.open(file), int) for file in sorted(maps.glob("*.png"))]
    assert found([each[..., 0] - each[..., 2] for each in pictures], centres) >= 0.9
    assert next(Predictor(bundle).predict(split.images[0])).heatmap is None


def test_a_false_alarm_is_mapped_for_the_class_that_was_given(model):
    split, centres = planted(60, 3)
    split.targets[1:21:2] = 0  # marked, and labelled clean, which is then the ordinary class
    maps = of_worst_mistakes(model, split, apply_model(model, split)[0])
    assert sorted(maps.rows[:10]) == [*range(1, 21, 2)] and maps.labels[:10].tolist() == [1] * 10
    assert found(maps.heat[:10], centres[maps.rows[:10] // 2]) == 1


def test_a_missed_defect_is_mapped_for_the_class_that_was_missed(model):
    split, centres = planted(60, 3)
    outputs = apply_model(model, split)[0]
    outputs.logits[[1, 3, 5]] = [9, 0]  # marked, and called clean
    maps = of_worst_mistakes(model, split, outputs)
    assert sorted(maps.rows[:3]) == [1, 3, 5] and maps.labels[:3].tolist() == [1, 1, 1]
    assert found(maps.heat[:3], centres[maps.rows[:3] // 2]) == 1


@pytest.mark.parametrize("fit", ["squash", "pad", "crop"])
@pytest.mark.parametrize("own", [Shape(300, 120), Shape(200, 400)])
def test_the_hottest_point_is_given_in_the_files_own_pixels(fit, own):
    picture, stored = np.zeros(own, np.uint8), Shape(64, 48)
    y, x = own.height // 2 + 40, own.width // 2 - 30
    picture[y - 4 : y + 5, x - 4 : x + 5] = 255
    heat = resized(Image.fromarray(picture), stored, fit)
    assert hottest(heat, stored, own, fit) == pytest.approx((x, y), abs=5)
