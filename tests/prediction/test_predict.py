"""`Predictor` and `calitune predict`."""

import csv
import json
import logging
import random
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from PIL import Image
from scipy.special import softmax

from calitune import CalituneError, Predictor
from calitune.bundle import open_bundle
from calitune.deployment.export import export_onnx
from calitune.network.inference import logits_of


@pytest.fixture(scope="module")
def predictor(made):
    return Predictor(made)


def table(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def probabilities(predictions):
    return np.array([list(p.probabilities.values()) for p in predictions])


def test_the_rule_decides_the_label_and_the_thresholds_the_rest(predictor, made, tiny, digits):
    stored = json.loads((made / "bundle.json").read_text())["calibration"]
    images = digits[1].images  # the training images leave no doubt for a rule to settle
    expected = softmax(logits_of(tiny, images) / stored["temperature"], axis=1)
    labels = (expected / stored["frequencies"]).argmax(1)
    assert (labels != expected.argmax(1)).any()
    predictions = list(predictor.predict(images))
    np.testing.assert_allclose(probabilities(predictions), expected, atol=1e-4)
    assert [p.label for p in predictions] == list(map(str, labels))
    for p in predictions:
        assert p.confidence == p.probabilities[p.label] and p.refer == (p.reason is not None)
        if p.reason != "unfamiliar":
            assert p.refer == (p.confidence < stored["thresholds"]["referral"])
    assert {None, "unsure"} <= {p.reason for p in predictions}


def test_every_form_of_an_image_gives_the_files_prediction(predictor, site, tmp_path):
    files = sorted(site.glob("3/*"))[:5]
    grey = np.stack([np.asarray(Image.open(file).resize((8, 8))) for file in files])
    colour = grey[..., None].repeat(3, axis=3)
    np.savez(tmp_path / "all.npz", images=grey)
    expected = probabilities(predictor.predict(files))
    forms = {
        "text in an array": np.array(list(map(str, files))),
        "images": map(Image.open, files),
        "bytes": [file.read_bytes() for file in files],
        "arrays": list(grey),
        "a batch": colour,
        "channels first": colour.transpose(0, 3, 1, 2),
        "one channel": grey[..., None],
        "mixed": [files[0], colour[1:3], Image.open(files[3]), bytearray(files[4].read_bytes())],
        "an .npz": tmp_path / "all.npz",
    }
    for name, form in forms.items():
        got = probabilities(predictor.predict(form))
        np.testing.assert_allclose(got, expected, atol=1e-5, err_msg=name)
    for alone in (grey[0], colour[0], Image.open(files[0]), files[0].read_bytes()):
        [prediction] = predictor.predict(alone)
        assert prediction.path == "#0"
        np.testing.assert_allclose(probabilities([prediction])[0], expected[0], atol=1e-5)
    assert len(list(predictor.predict(np.zeros((5, 32, 32), np.uint8)))) == 5


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.zeros((3, 32, 32), np.uint8), "one colour picture or 3 grey ones"),
        (np.zeros(32), r"shape \(32,\) is no image"),
        (7, "given a int"),
        ([[1, 2]], "given a list"),
    ],
)
def test_what_is_no_image_or_ambiguous_is_refused(predictor, given, message):
    with pytest.raises(CalituneError, match=message):
        list(predictor.predict(given))


def test_unreadable_images_keep_their_place(predictor, noise):
    first, second, third = predictor.predict([b"not an image", noise[0], "gone.png"])
    assert (first.label, first.refer, first.error) == (None, True, "not a known image format")
    assert second.label and third.error == "no such file"
    assert next(predictor.predict(b"")).error


def test_predict_names_what_it_cannot_read_or_leaves_out(calitune, made, site, tmp_path):
    folder = shutil.copytree(site / "3", tmp_path / "new")
    count = len(list(folder.iterdir()))
    (folder / "broken.png").write_bytes(b"\x89PNG")
    (folder / "clip.mp4").write_bytes(b"video")
    result = calitune("predict", made, folder, "gone.png", "--out", tmp_path / "out.csv")
    assert result.exit_code == 1 and f"{count} predicted, 2 unreadable" in result.stdout
    assert "broken.png" in result.stderr and "gone.png: no such file" in result.stderr
    assert "(1)" in result.stderr and "clip.mp4" in result.stderr
    header, *rows = table(tmp_path / "out.csv")
    assert header == ["path", "label", "confidence", "refer", *"0123456789"]
    assert len(rows) == count and all(len(row[2]) == len("0.123456") for row in rows)


def test_details_give_reasons_and_a_drifted_batch_is_warned_of(
    calitune, made, site, noise, tmp_path
):
    out = tmp_path / "out.csv"
    ordinary = calitune("predict", made, site, "--out", out, "--details")
    header, *rows = table(out)
    assert header[3:7] == ["refer", "reason", "set", "0"]
    unsure, far = (sum(row[4] == reason for row in rows) for reason in ("unsure", "unfamiliar"))
    assert unsure + far == sum(row[3] == "true" for row in rows) and 0 < far < 40
    assert f"{unsure} unsure, {far} unfamiliar" in ordinary.stdout
    assert "drifted" not in ordinary.output and any("|" in row[5] for row in rows)

    np.savez(tmp_path / "noise.npz", images=noise)
    strange = calitune("predict", made, tmp_path / "noise.npz", "--out", out)
    assert "0 unsure, 20 unfamiliar" in strange.stdout and "drifted" in strange.stderr
    assert table(out)[20][0].endswith("noise.npz#19")


def test_predict_never_overwrites_an_image(calitune, made, site, tmp_path):
    with pytest.raises(CalituneError, match="not overwritten"):
        calitune("predict", made, site, "--out", next(site.glob("1/*.png")))
    with pytest.raises(CalituneError, match="no empty folder"):
        calitune("predict", made, site, "--out", tmp_path / "a.csv", "--heatmaps", site)


def test_predicting_leaves_the_calling_programs_state_alone(made, graph, noise, tmp_path):
    def state():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
            list(warnings.filters),
            [logging.getLogger(name).level for name in ("", "torch.onnx")],
            Image.MAX_IMAGE_PIXELS,
        )

    before = state()
    list(Predictor(made).predict(noise, heatmaps=True))
    list(Predictor(graph).predict(noise))
    export_onnx(made, tmp_path / "model.onnx")
    assert state() == before


def test_a_file_unlike_the_training_files_is_converted_or_referred(calitune, made, site, tmp_path):
    grey = np.asarray(Image.open(next(site.glob("0/*"))))
    (folder := tmp_path / "new").mkdir()
    Image.fromarray(grey).save(folder / "8.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(folder / "16.png")
    Image.fromarray(grey.astype(np.uint16) * 16).save(folder / "12.png")
    tifffile.imwrite(folder / "unit.tif", grey.astype(np.float32) / 255)
    tifffile.imwrite(folder / "bands.tif", np.stack([grey] * 5), photometric="minisblack")
    result = calitune("predict", made, folder, "--out", tmp_path / "out.csv", "--details")
    rows = {Path(row[0]).name: row for row in table(tmp_path / "out.csv")[1:]}
    assert {row[1] for row in rows.values()} == {"0"}
    assert rows["16.png"][3:5] == rows["unit.tif"][3:5] == rows["8.png"][3:5] == ["false", ""]
    assert rows["12.png"][3:5] == ["true", "unfamiliar"] and "bands.tif" not in rows
    for line in (
        r"converted, .*65535 as white.*16\.png",
        r"converted, .*1 as white.*unit\.tif",
        r"referred as unfamiliar, .*training files have 8 bits.*12\.png",
        r"unreadable: .*bands\.tif: has 5 bands",
    ):
        assert re.search(line, result.stderr), line


def test_a_table_is_read_by_its_column_of_images(predictor, site):
    files = sorted(site.glob("3/*"))[:3]
    table = pd.DataFrame({"label": 3, "Path": files}, index=[7, 8, 9])
    assert list(predictor.predict(table)) == list(predictor.predict(files))
    with pytest.raises(CalituneError, match="no column `path` or `image`, but 'label', 'file'"):
        predictor.predict(table.rename(columns={"Path": "file"}))


def test_the_module_and_the_embeddings_give_the_predictors_probabilities(predictor, tiny, digits):
    images = digits[1].images[:20]
    expected, module = probabilities(predictor.predict(images)), predictor.module
    logits = module(torch.from_numpy(images))
    np.testing.assert_allclose(logits.softmax(1).detach(), expected, atol=1e-4)
    assert logits.requires_grad and not module.training

    features = predictor.embed(images)
    raw = tiny.head(torch.from_numpy(features)).detach()
    np.testing.assert_allclose(raw, logits_of(tiny, images), atol=1e-3)
    assert predictor.embed([]).shape == (0, features.shape[1])
    with pytest.raises(CalituneError, match="#1 cannot be read"):
        predictor.embed([images[0], b"no image"])


def test_a_graph_has_its_bundles_id_and_no_module(predictor, graph, noise):
    exported = Predictor(graph)
    assert re.fullmatch("m[0-9a-f]{12}", predictor.model)
    assert exported.model == exported.predict_one(noise[0]).model == predictor.model
    for use in (lambda: exported.module, lambda: exported.embed(noise)):
        with pytest.raises(CalituneError, match="needs the bundle's folder"):
            use()


def test_the_id_follows_what_decides_and_keeps_its_parents(made):
    bundle = open_bundle(made)
    fresh = bundle.replace(id="")
    assert fresh.having_seen(["p123"]).identified().id == bundle.id
    warmer = {"calibration": bundle.calibration.replace(temperature=9.0)}
    retrained = fresh.replace(provenance=bundle.provenance.replace(weights_sha256="0"))
    assert len({bundle.id, fresh.replace(**warmer).identified().id, retrained.identified().id}) == 3
    assert bundle.replace(**warmer).identified().id.startswith(f"{bundle.id}+")
