"""A cache only saves time, so it gives way to the results."""

import errno
from pathlib import Path
from types import SimpleNamespace

import pytest

from calitune.core import cache, paths
from calitune.core.cache import KEPT_FREE, Cache
from calitune.pipeline.stage import run_stage


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """A disk with `room` bytes beyond those that are kept free."""
    disk = SimpleNamespace(room=10_000)

    def usage(_):
        used = sum(file.stat().st_size for file in tmp_path.glob(".features/*"))
        return SimpleNamespace(free=KEPT_FREE + disk.room - used)

    monkeypatch.setattr(cache.shutil, "disk_usage", usage)
    monkeypatch.chdir(tmp_path)
    paths.PARAMS.write_text("seed: 0")
    for number in range(20):
        Cache(paths.FEATURE_CACHE).save(str(number), bytes(968))  # 1,000 with the checksum
    return disk


def kept():
    return len(list(paths.FEATURE_CACHE.glob("*")))


def test_a_cache_stops_growing_and_then_shrinks_as_the_disk_fills(disk):
    assert kept() == 10
    disk.room = 3000
    run_stage(lambda *_: None)
    assert kept() == 3


def test_a_write_that_fails_leaves_no_partial_file(disk, monkeypatch):
    def fill_up(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    disk.room = 10**6
    monkeypatch.setattr(Path, "write_bytes", fill_up)
    Cache(paths.FEATURE_CACHE).save("one more", b"features")
    assert kept() == 10


def test_a_stage_that_finds_the_disk_full_runs_again_without_the_caches(disk):
    given = []

    def main(params, workspace):
        given.append(workspace.between_runs(paths.FEATURE_CACHE))
        if kept():
            raise OSError(errno.ENOSPC, "No space left on device")

    run_stage(main)
    assert given == [paths.FEATURE_CACHE, None]
