"""Decoded images are kept between runs, and never change what a run gives."""

import os
from pathlib import Path

import pytest

from calitune.dataset.pixels.cache import DecodedCache
from tests.dataset.writers import dicom, noise

pytestmark = pytest.mark.slow

FOLDER = Path("decoded")


@pytest.fixture
def reused(run, fill, source):
    """Run with the cache and without. Both must give the same files."""
    fill("a", "b", side=96)
    (source / "a/scan.dcm").write_bytes(dicom(noise(0, 0, 999, (128, 128)), PatientID="MRN7"))

    def reused(folder=FOLDER, limit=10**6, **data):
        cache = DecodedCache(folder, limit)
        assert run(cache=cache, **data).files == run(**data).files
        return len(cache.reused)

    return reused


def test_only_new_content_and_new_settings_are_decoded(reused, put, source):
    assert (reused(), reused()) == (0, 11)
    put("a/new.png", side=96)
    (source / "b/0.png").rename(source / "b/renamed.png")
    assert reused() == 11

    edited = source / "a/1.png"
    before = edited.stat()
    put("other.png", side=96).replace(edited)
    os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert reused() == 11
    assert reused(image_size=20) == reused(fit="pad") == reused(bands=[1]) == 0
    assert not any(b"MRN7" in file.read_bytes() for file in FOLDER.iterdir())


def test_a_damaged_cache_entry_is_decoded_again(reused):
    reused()
    emptied, cut, zeroed, swapped, other, *_ = FOLDER.iterdir()
    emptied.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:-9])
    zeroed.write_bytes(zeroed.read_bytes()[:-9] + bytes(9))
    swapped.write_bytes(other.read_bytes())
    assert (reused(), reused()) == (7, 11)


def test_an_unwritable_cache_folder_changes_no_result(reused):
    FOLDER.write_text("a file in its place")
    assert (reused(), reused()) == (0, 0)


def test_the_least_recently_used_entries_are_evicted_first(reused):
    limit = 110_000  # a run keeps about 85,000 bytes
    for size in (16, 17, 18):
        reused(limit=limit, image_size=size)
        assert sum(file.stat().st_size for file in FOLDER.iterdir()) <= limit
    assert reused(limit=limit, image_size=18) == 11
    assert reused(limit=limit, image_size=16) == 0
