"""`calitune export --int8`."""

import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

from calitune import CalituneError, Predictor
from calitune.bundle import open_bundle
from calitune.core import paths
from calitune.core.pool import Pool
from calitune.core.workspace import Workspace
from calitune.dataset.params import DataParams
from calitune.dataset.prepare import prepare
from calitune.deployment.int8 import (
    Measured,
    Training,
    _fit_correction,
    _quantise,
    _quantised_graph,
    comparison,
)
from calitune.evaluation.shipped import DecidedRows
from calitune.network.feature_cache import apply_model
from calitune.network.inference import logits_from
from calitune.prediction.on_onnx import OnnxEngine
from calitune.probe.probe import train_probe

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def built(tmp_path_factory, site, pictures_of, _tiny, make_bundle):
    """The files that a cross-validated run leaves, without the held-out images."""
    root = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        files = sorted(site.glob("*/*.png"))
        np.savez("a.npz", images=pictures_of(files), labels=[int(f.parent.name) for f in files])
        prepared = prepare(DataParams(source="a.npz", image_size=32, folds=3), paths.PREPARED)
        shutil.rmtree(paths.store("test"))
        pool = Pool.of(prepared.train, prepared.val, cross_validate=True)
        probe = train_probe(_tiny, pool, "all")
        probe.save(Workspace(), "probe")
        made = make_bundle(probe.model, pool, prepared.info.preprocessing, probe.val)
        shutil.copytree(made, paths.BUNDLE)
        paths.PARAMS.write_text("seed: 0")
    return root


def test_the_graph_is_quantised_and_answers_as_the_float_one(
    calitune, built, digits, noise, tmp_path, monkeypatch
):
    monkeypatch.chdir(built)
    target, new = tmp_path / "int8.onnx", digits[1]
    said = calitune("export", paths.BUNDLE, target, "--int8").stdout
    assert all(word in said for word in ("float", "ms per image", "megabytes", "accuracy", "ECE"))
    types = [each.data_type for each in onnx.load(target).graph.initializer if len(each.dims) == 4]
    assert types.count(onnx.TensorProto.INT8) > len(types) / 2
    session = onnxruntime.InferenceSession(target)
    [together], [alone] = (session.run(None, {"images": new.images[:n]}) for n in (50, 1))
    np.testing.assert_allclose(alone, together[:1], atol=1e-4)

    exact, int8 = (list(Predictor(each).predict(new.images)) for each in (paths.BUNDLE, target))
    right = [np.mean([int(p.label) for p in each] == new.targets) for each in (exact, int8)]
    assert right[1] > right[0] - 0.03 > 0.6
    assert np.mean([p.reason == "unfamiliar" for p in int8]) < 0.08
    assert all(p.reason == "unfamiliar" for p in Predictor(target).predict(noise))
    old, refitted = open_bundle(paths.BUNDLE), OnnxEngine(target).bundle
    assert refitted.provenance.quantised and refitted.familiarity != old.familiarity
    assert refitted.calibration.temperature != old.calibration.temperature


def test_the_correction_undoes_a_shift_and_is_judged_out_of_fold(tiny, pool):
    folded = pool.cross_validated()
    own, features = apply_model(tiny, pool.split)
    random = np.random.default_rng(0)
    # As a fine-tune's folds do, these know less than the model that has trained on every row.
    val = replace(own, logits=own.logits + random.normal(size=own.logits.shape))
    training = Training(folded, features, val)
    shifted = features * 0.8 + features.std(0)
    assert np.abs(logits_from(tiny, shifted) - own.logits).mean() > 0.5
    assert np.abs(_fit_correction(tiny, shifted, training)[1].logits - val.logits).mean() < 0.05
    # Features that say nothing cannot win anything back on rows that the fit has not seen.
    unrelated = random.permutation(features)
    assert _fit_correction(tiny, unrelated, training)[1].hits().mean() < 0.3


def test_a_huge_value_among_a_transformers_tokens_spoils_no_other(noise):
    weights = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32) / 255
    outlier = np.float32([1000] + [0] * 63)
    network = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 20]>
        tokens (uint8[n, 32, 32, 3] images) => (float[n, 32, 32, 64] features) {
            pixels = Cast <to = 1> (images)
            product = MatMul (pixels, weights)
            features = Add (product, outlier)
        }""")
    network.graph.node[1].name = "linear"
    for name, values in {"weights": weights, "outlier": outlier}.items():
        network.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    session = onnxruntime.InferenceSession(_quantised_graph(network, noise, 0).SerializeToString())
    error = np.abs(session.run(None, {"images": noise})[0] - (noise @ weights + outlier)).max()
    assert 1e-3 < error < 0.1


@pytest.mark.parametrize(("imbalance", "in_float"), [(1, 0), (1e4, 2)])
def test_the_first_layers_stay_in_float_where_rounding_them_moves_the_logits(
    tiny, pool, imbalance, in_float
):
    """Eight layers. Between the first two, one useless channel may dwarf the others."""
    width, random = sum(tiny.widths), np.random.default_rng(0)
    scales = np.float32([imbalance] + [1] * 15)[:, None, None, None]
    same = np.eye(16, dtype=np.float32)[:, :, None, None]
    weights = [
        scales * random.normal(size=(16, 3, 32, 32)).astype(np.float32) / 1e4,
        same * (np.arange(16) > 0)[:, None, None],
        *[same] * 5,
        random.normal(size=(width, 16, 1, 1)).astype(np.float32),
    ]
    layers = "\n".join(f"[conv{i}] x{i + 1} = Conv (x{i}, w{i})" for i in range(8))
    network = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 20]>
        chain (uint8[n, 32, 32, 3] images) => (float[n, {width}] features) {{
            pixels = Cast <to = 1> (images)
            x0 = Transpose <perm = [0, 3, 1, 2]> (pixels)
            {layers}
            features = Flatten (x8)
        }}""")
    for i, values in enumerate(weights):
        network.graph.initializer.append(onnx.numpy_helper.from_array(values, f"w{i}"))
    session = onnxruntime.InferenceSession(network.SerializeToString())
    [features] = session.run(None, {"images": pool.split.images})
    val = pool.outputs([logits_from(tiny, features[pool.validation])], tiny.card.task)

    int8 = _quantise(network, tiny, Training(pool, features, val))
    kept = {each.name for each in int8.network.graph.initializer} & {f"w{i}" for i in range(8)}
    assert kept == {f"w{i}" for i in range(in_float)}
    assert np.abs(int8.val.logits - val.logits).mean() < 0.1 * val.logits.std(0).mean()


def test_int8_that_is_significantly_worse_or_slower_is_warned_of(made, tiny, digits):
    outputs, calibration = apply_model(tiny, digits[1])[0], open_bundle(made).calibration
    noisy = outputs.logits + np.random.default_rng(0).normal(0, 3, outputs.logits.shape)
    good = Measured(2.0, 4.0, DecidedRows.of(calibration, outputs))
    bad = Measured(3.0, 1.0, DecidedRows.of(calibration, replace(outputs, logits=noisy)))
    assert "warning" not in comparison(good, good, 15)
    assert "worse in accuracy and NLL" in comparison(good, bad, 15)
    assert "slower" in comparison(good, bad, 15)
    unsure = replace(good, val=replace(good.val, referred=np.ones(len(outputs), bool)))
    assert "refers every image" in comparison(good, unsure, 15)


def test_int8_export_needs_the_bundles_own_project(calitune, built, made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CalituneError, match="in the bundle's project"):
        calitune("export", made, "a.onnx", "--int8")
    monkeypatch.chdir(built)
    with pytest.raises(CalituneError, match="not from this project's current"):
        calitune("export", made, tmp_path / "a.onnx", "--int8")
    calitune("recalibrate", paths.BUNDLE, "--prevalence", "3=0.5", "--out", tmp_path / "new")
    with pytest.raises(CalituneError, match="was recalibrated"):
        calitune("export", tmp_path / "new", tmp_path / "a.onnx", "--int8")
