"""The commands and the Python API, on a finished run."""

import csv
import json
import shlex
import shutil

import numpy as np
import onnxruntime
import pytest
from scipy.special import softmax
from typer.testing import CliRunner

from calitune import CalituneError, Predictor
from calitune.cli.main import app
from calitune.params.file import load_params


@pytest.fixture
def calitune(finished, monkeypatch):
    monkeypatch.chdir(finished.root)
    return lambda *arguments: CliRunner().invoke(
        app, [*map(str, arguments)], catch_exceptions=False
    )


@pytest.fixture
def bundle(finished, tmp_path):
    return shutil.copytree(finished.root / "models/bundle", tmp_path / "bundle")


@pytest.fixture
def held_out(finished):
    """The held-out ids, and the pipeline's calibrated probabilities for the bundled regime."""
    summary = finished.json("metrics/summary.json")
    regime = min(("probe", "finetune"), key=lambda r: summary[r]["val"]["nll_after"])
    assert finished.json("models/bundle/bundle.json")["provenance"]["regime"] == regime
    dump = np.load(finished.root / f"data/logits/{regime}/test.npz")
    return dump["ids"], softmax(dump["logits"] / summary[regime]["temperature"], axis=1)


def test_predict_matches_the_pipeline_and_reports_what_it_cannot_read(
    calitune, bundle, images, held_out, tmp_path
):
    ids, expected = held_out
    (tmp_path / "broken.png").write_bytes(b"\x89PNG")
    files = [f"{images}/./{name}" for name in ids]
    out = tmp_path / "out.csv"
    result = calitune("predict", bundle, tmp_path / "broken.png", *files, "gone.png", "--out", out)
    assert result.exit_code == 1
    assert "broken.png" in result.stderr and "gone.png: no such file" in result.stderr
    header, *rows = csv.reader(out.read_text().splitlines())
    assert header == ["path", "label", "confidence", "refer", "'=two", "one", "zero"]
    assert [row[0] for row in rows] == files
    assert [row[1] for row in rows] == [header[4 + best] for best in expected.argmax(1)]
    np.testing.assert_allclose(np.array([row[4:] for row in rows], float), expected, atol=1e-4)


def test_predict_never_overwrites_an_image(calitune, bundle, images):
    with pytest.raises(CalituneError, match="not overwritten"):
        calitune("predict", bundle, images, "--out", next(images.glob("one/*.png")))


def test_python_predicts_a_folder_and_a_batch_with_nothing_readable(bundle, images):
    predictor = Predictor(bundle)
    predictions = list(predictor.predict(images / "one"))
    assert [p.path for p in predictions] == sorted(map(str, images.glob("one/*")))
    assert all(p.confidence == max(p.probabilities.values()) for p in predictions)
    [failed] = predictor.predict(images / "labels.csv")
    assert (failed.label, failed.refer, failed.error) == (None, True, "not a known image format")


def test_onnx_matches_the_pipeline_at_any_batch_size(
    calitune, finished, bundle, held_out, tmp_path
):
    calitune("export", bundle, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    pictures = np.load(finished.root / "data/prepared/test/images.npy")
    for count in (1, 30):
        [probabilities] = session.run(None, {"images": pictures[:count]})
        np.testing.assert_allclose(probabilities, held_out[1][:count], atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"])[0] == "=two"
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()


def test_a_newer_or_damaged_bundle_is_refused_by_name(bundle):
    (bundle / "weights.safetensors").write_bytes(b"cut short")
    with pytest.raises(CalituneError, match=r"weights\.safetensors is damaged"):
        Predictor(bundle)
    (bundle / "bundle.json").write_text('{"format": 99}')
    with pytest.raises(CalituneError, match=r"bundle .* has format 99"):
        Predictor(bundle)


def test_inspect_shows_what_the_overrides_do(calitune):
    settings = ["base_lr=1", "decay=0.3", "freeze_stages=1", "bn_policy=frozen"]
    arguments = [part for s in settings for part in ("-S", f"finetune.{s}")]
    result = json.loads(calitune("inspect", "--json", *arguments).stdout)
    assert result["optimizer_matches"]
    assert [r for s in result["stages"] for r in s["rates"]] == pytest.approx(
        [0.0081, 0.027, 0.09, 0.3, 1]
    )
    modes = {mode for stage in result["stages"] for mode in stage["norms"].values()}
    assert modes == {"BatchNorm, statistics frozen, scale and shift frozen"}
    assert "0.0081" in calitune("inspect", *arguments).stdout


def test_plan_gives_a_line_that_the_schema_accepts(calitune, finished):
    plan = json.loads(calitune("plan", "--json").stdout)
    assert (plan["strategy"], plan["domain"]) == ("scratch", "far")
    assert 0 < plan["training_seconds"] < plan["total_seconds"]
    words = shlex.split(plan["command"])
    assert words[:3] == ["dvc", "exp", "run"]
    assert load_params(finished.root / "params.yaml", words[4::2]).model.weights == "random"
    assert "-S finetune.epochs=0" in calitune("plan", "--minutes", 0.0001).stdout


def test_lr_range_finds_where_training_breaks(calitune, tmp_path):
    result = json.loads(calitune("lr-range", "--json", "--chart", tmp_path / "a.png").stdout)
    assert [stage["name"] for stage in result["stages"]][::5] == ["stem", "head"]
    head = result["stages"][-1]
    assert head["diverges_at"] == head["rates"][-1] > 1e-3
    assert head["losses"][-1] > 1.5 * min(head["losses"])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_learning_curve_measures_three_regimes_at_each_size(calitune, tmp_path):
    model = ["-S", "model.backbone=timm:resnet18.a1_in1k", "-S", "model.weights=pretrained"]
    options = ["--size", 12, "--size", 48, "-S", "finetune.epochs=1", "--chart", tmp_path / "a.svg"]
    result = json.loads(calitune("learning-curve", "--json", *model, *options).stdout)
    measured = [(p["images"], p["regime"], p["cost"]["images_seen"]) for p in result["points"]]
    assert measured == [(n, r, n) for n in (12, 48) for r in ("probe", "finetune", "scratch")]
    assert result["scratch_catches_up_at"] is None
    assert "training images" in (tmp_path / "a.svg").read_text()
