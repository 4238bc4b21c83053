"""A project's folder, with three kinds of image and no label."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from calitune.core import paths

COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "=blue": (30, 30, 200)}
PARAMS = """
data: {source: data/unlabelled, image_size: 32, task: %s}
model: {backbone: "timm:test_resnet", weights: random}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths.PARAMS.write_text(PARAMS % "auto")
    paths.CORRECTIONS.write_text("id,new_label\n")
    paths.UNLABELLED.mkdir(parents=True)
    noise = np.random.default_rng(0)
    for number in range(90):
        pixels = noise.normal(COLOURS[truth(f"{number}.png")], 8, (8, 8, 3))
        Image.fromarray(np.uint8(pixels.clip(0, 255))).save(paths.UNLABELLED / f"{number}.png")


def truth(name):
    return list(COLOURS)[int(Path(name).stem) % 3]


def read(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def saved():
    """From ids to labels, as corrections.csv has them."""
    return dict(read(paths.CORRECTIONS)[["id", "new_label"]].to_numpy())
