"""An image is known by its picture: not by its name, its tags, or a project's settings."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image, PngImagePlugin

from calitune.core import paths
from calitune.core.dataset import Preprocessing
from calitune.core.errors import CalituneError
from calitune.core.task import SingleLabel
from calitune.dataset.facts import SeenImages, StaleAnswers
from calitune.dataset.params import DataParams
from calitune.dataset.pixels.cache import DecodedCache
from calitune.dataset.pixels.identity import picture_digest
from calitune.dataset.pixels.images import decode_file, load_image
from calitune.dataset.prepare import read_labelled
from tests.dataset.subjects import digest_of_file, patch, scene
from tests.dataset.writers import dicom, noise, tiff


def encoded(pixels, format, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def text_tag(text):
    (tags := PngImagePlugin.PngInfo()).add_text("Comment", text)
    return tags


def exif(text):
    (tags := Image.Exif())[270] = text
    return tags


WRITERS = {
    "png": lambda seed, text: encoded(patch(seed, 0), "PNG", pnginfo=text_tag(text)),
    "deep png": lambda seed, text: encoded(noise(seed, 0, 4000), "PNG", pnginfo=text_tag(text)),
    "jpeg": lambda seed, text: encoded(scene(seed, 1100), "JPEG", exif=exif(text), comment=text),
    "progressive": lambda seed, text: (
        encoded(scene(seed), "JPEG", progressive=True) + text.encode()
    ),
    "webp": lambda seed, text: encoded(patch(seed, 0), "WEBP", exif=exif(text)),
    "tiff": lambda seed, text: tiff(noise(seed, 0, 4000, (16, 16, 3)), description=text),
    "dicom": lambda seed, text: dicom(noise(seed, 0, 999), PatientName=text, RescaleIntercept=-9),
}
SETTINGS = [
    {},
    {"size": 300},
    {"bands": [1]},
    {"window": (0, 99)},
    {"window": "bits"},
    {"revision": 1},
]


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_the_digest_depends_on_the_picture_and_on_no_tag_or_setting(write):
    digest = picture_digest(write(0, "one"))
    assert digest != picture_digest(write(1, "one"))
    for settings in SETTINGS:
        preprocessing = Preprocessing(**{"size": 16, "fit": "squash"} | settings)
        assert decode_file(write(0, "another"), preprocessing)[0].content == digest


@pytest.mark.parametrize(
    ("revision", "size", "decoded"), [(3, 64, 512), (3, 300, 1024), (2, 64, 128)]
)
def test_a_large_jpeg_is_reduced_as_its_bundles_revision_says(revision, size, decoded):
    content = encoded(np.dstack([scene(0, 64).repeat(16, 0).repeat(16, 1)] * 3), "JPEG")
    (picture := Image.open(io.BytesIO(content))).draft("RGB", (decoded, decoded))
    preprocessing = Preprocessing(size=size, fit="squash", revision=revision)
    assert picture.size == (decoded, decoded)
    found, expected = (load_image(each, preprocessing) for each in (content, np.asarray(picture)))
    assert np.array_equal(found.pixels, expected.pixels)


@pytest.mark.parametrize("by", ["picture", "content"])
def test_a_new_tag_moves_nothing_or_else_the_moves_are_counted(run, fill, source, capsys, by):
    fill("a", "b", count=30)
    cache = DecodedCache(paths.DECODED)
    before = run(cache=cache, split_by=by)
    for path in source.rglob("*.png"):
        Image.open(path).copy().save(path, pnginfo=text_tag("checked"))
    after, said = run(cache=cache, split_by=by), capsys.readouterr().out
    left = set(before.stores["test"].ids) - set(after.stores["test"].ids)
    if by == "picture":
        assert after.files == before.files and "Since the last run" not in said
    else:
        assert f"Since the last run, {len(left)} images moved out of the held-out set" in said


@pytest.fixture
def answered(fill, put, source):
    """Twenty answers for pictures in data.unlabelled, beside a labelled source."""
    fill("a", "b", count=10)
    ids = [f"unlabelled/today/{number:04}.png" for number in range(20)]
    pictures = [digest_of_file(put(id))[:17] for id in ids]
    return pd.DataFrame(
        {"id": ids, "new_label": ["a", "b"] * 10, "picked": "random", "picture": pictures}
    )


def answers_in(result):
    return {id: label for id, (label, _) in result.manifest.items() if id.startswith("unlabelled")}


@pytest.mark.parametrize("is_cached", [False, True])
def test_an_answer_never_passes_to_another_picture_that_takes_its_name(
    run, put, answered, is_cached
):
    cache = DecodedCache(paths.DECODED) if is_cached else None
    assert len(answers_in(run(corrections=answered, cache=cache))) == 20
    replaced = list(answered["id"][:15])
    for number, id in enumerate(replaced):
        put(id, scene(number, 8))
    result = run(corrections=answered, cache=cache)
    assert answers_in(result) == dict(answered[["id", "new_label"]][15:].to_numpy())
    assert StaleAnswers(ids=replaced) in result.findings


def test_answers_follow_their_pictures_through_a_rename_and_a_swap(run, answered, source):
    before = run(corrections=answered).manifest
    folder = (source / "unlabelled/today").rename(source / "unlabelled/monday")
    for old, new in [("0000", "x"), ("0001", "0000"), ("x", "0001")]:
        (folder / f"{old}.png").rename(folder / f"{new}.png")
    expected = {id.replace("today", "monday"): row for id, row in before.items()}
    first, second = "unlabelled/monday/0000.png", "unlabelled/monday/0001.png"
    expected |= {first: expected[second], second: expected[first]}
    assert run(corrections=answered).manifest == expected


def test_a_correction_follows_a_labelled_image_and_a_lost_one_is_refused(run, fill, source):
    fill("a", "b")
    row = {"id": "a/0.png", "new_label": "b", "picture": digest_of_file(source / "a/0.png")[:17]}
    moved = (source / "a/0.png").rename(source / "a/other.png")
    assert run(corrections=pd.DataFrame([row])).manifest["a/other.png"][0] == "b"
    moved.unlink()
    with pytest.raises(CalituneError, match=r"a/0\.png"):
        run(corrections=pd.DataFrame([row]))


@pytest.mark.parametrize("cell", ["", "the blurred one", "p12"])
def test_a_row_without_a_digest_goes_by_its_id(run, answered, cell):
    assert len(answers_in(run(corrections=answered.assign(picture=cell)))) == 20


def test_a_seen_picture_is_set_aside_with_its_relatives_and_counted(put, source, tmp_path):
    files = {
        (s, v): put(f"{'ab'[s % 2]}/{s}/{v}.png", patch(s, v)) for s in range(20) for v in (0, 1)
    }
    seen = {digest_of_file(files[subject, 0]) for subject in range(6)}
    arguments = (
        DataParams(source=str(source)),
        Preprocessing(size=16, fit="pad"),
        SingleLabel(("a", "b")),
    )
    split, census = read_labelled(*arguments, tmp_path, has_seen=seen.__contains__)
    assert {source / id for id in split.ids} == {files[key] for key in files if key[0] >= 6}
    assert census.seen == 12 and census.findings == [SeenImages(seen=12, others=28)]
