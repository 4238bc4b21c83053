import csv
import json
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from calitune.core import paths, progress
from calitune.core.dataset import DatasetInfo
from calitune.core.split import Split
from calitune.dataset.census import Census
from calitune.dataset.prepare import prepare
from calitune.pipeline.params import parse_params


@pytest.fixture
def source(tmp_path, monkeypatch):
    """An empty source folder, in a project that is the working directory."""
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "my images"
    folder.mkdir()
    return folder


@pytest.fixture
def put(source):
    """Save a picture below the source: the given pixels, or noise that its name seeds."""

    def put(name, pixels=None, side=8):
        if pixels is None:
            noise = np.random.default_rng(zlib.crc32(name.encode()))
            pixels = noise.integers(0, 256, (side, side, 3), dtype=np.uint8)
        path = source / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
        return path

    return put


@pytest.fixture
def fill(put):
    """Save `count` pictures in each folder."""

    def fill(*folders, count=5, side=8):
        for folder in folders:
            for number in range(count):
                put(f"{folder}/{number}.png", side=side)

    return fill


@pytest.fixture
def run(source):
    """Run `prepare` with these `data` parameters, and read back what it wrote."""

    def run(frame=None, corrections=None, cache=None, **data):
        params = parse_params({"data": {"source": str(source), "image_size": 16, **data}})
        with progress.shown(sys.stdout):
            prepare(params.data, paths.PREPARED, frame, corrections, cache)
        with paths.MANIFEST.open(encoding="utf-8", newline="") as file:
            manifest = {row["id"]: (row["label"], row["split"]) for row in csv.DictReader(file)}
        files = (path for path in paths.PREPARED.rglob("*") if path.is_file())
        return SimpleNamespace(
            manifest=manifest,
            census=json.loads(paths.CENSUS.read_bytes()),
            findings=Census.load(paths.CENSUS).findings,
            info=DatasetInfo.load(paths.DATASET),
            stores={split: Split.load(paths.store(split)) for split in ("train", "val", "test")},
            files={Path(*path.parts[2:]).as_posix(): path.read_bytes() for path in files},
        )

    return run
