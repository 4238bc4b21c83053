"""An exported file: its shape, and `Predictor` on it without torch."""

import json
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tifffile
from PIL import Image

from calitune import CalituneError, Predictor

ROOT = Path(__file__).parents[2]


def test_the_graph_has_one_output_and_takes_any_batch(graph, made, digits):
    session, pictures = onnxruntime.InferenceSession(graph), digits[1].images[:30]
    expected = [list(p.probabilities.values()) for p in Predictor(made).predict(pictures)]
    for count in (1, 30):
        [probabilities] = session.run(None, {"images": pictures[:count]})
        np.testing.assert_allclose(probabilities, expected[:count], atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == [*"0123456789"]
    assert b"site-packages" not in graph.read_bytes()


def test_torch_and_onnx_predictions_agree_referrals_included(graph, made, site, noise):
    on_torch, on_onnx = (list(Predictor(each).predict([site, noise])) for each in (made, graph))
    assert {p.reason for p in on_torch} == {None, "unsure", "unfamiliar"}
    for old, new in zip(on_torch, on_onnx, strict=True):
        assert (new.path, new.label, new.reason) == (old.path, old.label, old.reason)
        assert new.set == old.set and new.distance == pytest.approx(old.distance, rel=1e-3)
        assert new.distance_ratio == pytest.approx(old.distance_ratio, rel=1e-3)
        assert new.nearest_mean == old.nearest_mean
        assert new.probabilities == pytest.approx(old.probabilities, abs=1e-4)


def test_predicting_from_a_graph_imports_only_what_the_small_install_has(graph, noise, tmp_path):
    deep = noise[0].astype(np.uint16) * 257
    Image.fromarray(noise[0]).save(tmp_path / "a.jpg")
    tifffile.imwrite(tmp_path / "b.tif", deep, compression="lzw")
    np.savez(tmp_path / "c.npz", images=noise[:2])
    program = (
        "import sys; before = set(sys.modules); from calitune import Predictor\n"
        "print(sum(p.error is None for p in Predictor(sys.argv[1]).predict(sys.argv[2:])))\n"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    command = [sys.executable, "-c", program, graph, *tmp_path.iterdir()]
    count, *modules = subprocess.check_output(command, cwd=ROOT, text=True).split()
    assert count == "4" and not {"torch", "dvc"} & set(modules)

    small, full = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT / "serve", ROOT)
    )
    assert set(small["dependencies"]) < {
        *full["dependencies"],
        *full["optional-dependencies"]["onnx"],
        *full["optional-dependencies"]["web"],
    }
    owners = packages_distributions()
    used = {owner.replace("_", "-").lower() for name in modules for owner in owners.get(name, [])}
    of_pydantic = {"pydantic-core", "annotated-types", "typing-extensions", "typing-inspection"}
    declared = {re.match(r"[\w-]+", line)[0] for line in small["dependencies"]}
    of_server = {"fastapi", "prometheus-client", "python-multipart", "typer", "uvicorn"}
    assert used - of_pydantic - {"calitune"} == declared - of_server


def test_a_damaged_or_foreign_file_is_named(graph, tmp_path):
    path, model = tmp_path / "model.onnx", onnx.load(graph)
    with pytest.raises(CalituneError, match="there is no file"):
        Predictor(path)
    path.write_bytes(graph.read_bytes()[:5000])
    with pytest.raises(CalituneError, match=r"model\.onnx is damaged"):
        Predictor(path)
    del model.metadata_props[:]
    onnx.save(model, path)
    with pytest.raises(CalituneError, match="not from `calitune export`"):
        Predictor(path)


def test_a_file_of_0_1_0_gives_its_probabilities_and_referrals(graph, digits, tmp_path):
    """It has no named inner tensors, and three keys of metadata."""
    model = onnx.load_from_string(graph.read_bytes().replace(b"calitune_", b"anything_"))
    stored = {entry.key: entry.value for entry in model.metadata_props}
    kept = {key: stored[key] for key in ("classes", "referral_threshold")}
    kept["preprocessing"] = '{"size": 32, "fit": "squash", "white": 65535}'
    onnx.helper.set_model_props(model, kept)
    onnx.save(model, tmp_path / "old.onnx")
    [expected] = onnxruntime.InferenceSession(graph).run(None, {"images": digits[1].images})
    predictions = list(Predictor(tmp_path / "old.onnx").predict(digits[1].images))
    np.testing.assert_allclose([p.confidence for p in predictions], expected.max(1), atol=1e-5)
    unsure = expected.max(1) < json.loads(kept["referral_threshold"])
    assert 0 < unsure.sum() == pytest.approx(sum(p.refer for p in predictions), abs=1)


def test_a_file_of_0_2_0_refers_by_the_distance_alone(graph, site, noise, tmp_path):
    content = graph.read_bytes()
    for part in (b"ratios", b"nearest"):
        content = content.replace(b"calitune_" + part, b"anything_" + part)
    model = onnx.load_from_string(content)
    stored = json.loads({entry.key: entry.value for entry in model.metadata_props}["bundle"])
    stored["familiarity"] = {key: stored["familiarity"][key] for key in ("threshold", "rows")}
    onnx.helper.set_model_props(model, {"bundle": json.dumps(stored | {"format": 2})})
    onnx.save(model, tmp_path / "old.onnx")
    old, new = (list(Predictor(x).predict([site, noise])) for x in (tmp_path / "old.onnx", graph))
    far = [p.distance > stored["familiarity"]["threshold"] for p in new]
    assert [p.reason == "unfamiliar" for p in old] == far and old[0].distance_ratio is None
    assert 0 < sum(far) < sum(p.reason == "unfamiliar" for p in new)


def test_heatmaps_from_a_graph_are_refused_and_ask_for_the_bundle(graph, noise):
    with pytest.raises(CalituneError, match="give the bundle's folder"):
        list(Predictor(graph).predict(noise, heatmaps=True))
