"""What is measured is what ships: the report, `predict` and an exported graph agree."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image

from calitune import Predictor, fit
from calitune.deployment.export import export_onnx
from calitune.reporting import page

pytestmark = pytest.mark.slow

RULES = ("most_probable", "balanced", "sensitivity")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Two unequal classes that overlap, so that each rule gives other labels."""
    from sklearn.datasets import load_digits

    folder, loaded = tmp_path_factory.mktemp("source"), load_digits()
    for row in range(700):
        split = ("train", "val", "test")[row % 3]
        name = folder / split / ("ill" if loaded.target[row] in (3, 8) else "well") / f"{row}.png"
        name.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(loaded.images[row] * 15)).save(name)
    return folder


@pytest.fixture(scope="module", params=RULES)
def run(request, source, tmp_path_factory):
    """A fit's bundle, and the figures that its report was drawn from."""
    params = {
        "model.backbone": "timm:test_resnet",
        "model.weights": "random",
        "data.image_size": 32,
        "finetune.epochs": 0,
        "calibration.resamples": 100,
        "decision.rule": request.param,
        "decision.target_accuracy": 0.9,
        "decision.unfamiliar_share": 0.05,
    }
    drawn = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page, "render", lambda run: drawn.append(run) or "")
        result = fit(source, tmp_path_factory.mktemp("fit"), params)
    return result, drawn[0].evaluation.shipped


def test_predict_on_the_held_out_files_gives_each_figure_of_the_report(
    calitune, run, source, tmp_path
):
    result, shipped = run
    calitune("predict", result.bundle, source / "test", "--out", tmp_path / "out.csv", "--details")
    rows = pd.read_csv(tmp_path / "out.csv")
    truth = rows.path.str.split("/").str[-2]
    right, ill, called = rows.label == truth, truth == "ill", rows.label == "ill"
    sets = [cell.split("|") if cell else [] for cell in rows["set"].fillna("")]
    two = shipped.two_classes
    pairs = [
        (shipped.accuracy, right),
        (shipped.referred, rows.refer),
        (shipped.unfamiliar, rows.reason == "unfamiliar"),
        (shipped.decided_accuracy, right[~rows.refer]),
        (shipped.coverage, [name in each for name, each in zip(truth, sets, strict=True)]),
        (two.sensitivity, right[ill]),
        (two.specificity, right[~ill]),
        (two.ppv, right[called]),
        (two.npv, right[~called]),
    ]
    assert [(share.count, share.rows) for share, _ in pairs] == [(sum(r), len(r)) for _, r in pairs]
    assert shipped.set_size == pytest.approx(np.mean(list(map(len, sets))))
    assert shipped.balanced_accuracy == pytest.approx(right.groupby(truth).mean().mean())
    assert shipped.outcomes.escaped == (~right & ~rows.refer).groupby(truth).sum().tolist()
    assert 0 < shipped.unfamiliar.count <= shipped.referred.count < len(rows)
    assert shipped.missed == pytest.approx(
        (~right & ~rows.refer).groupby(truth).mean().max(), abs=1e-6
    )
    table = result.predictions.query("split == 'test'").sort_values("id")
    for column, expected in {"truth": truth, "label": rows.label, "refer": rows.refer}.items():
        assert table[column].tolist() == expected[rows.path.argsort()].tolist()
    assert (called != (rows.ill > 0.5)).any() == (shipped.rule != "most_probable")


def test_evaluate_on_the_held_out_files_gives_the_reports_figures(calitune, run, source):
    result, shipped = run
    printed = calitune("evaluate", result.bundle, source / "test", "--json").stdout
    figures = json.loads(printed)["shipped"]
    for name in ("accuracy", "referred", "unfamiliar", "decided_accuracy", "coverage"):
        assert figures[name]["count"] == getattr(shipped, name).count, name


def test_the_graphs_own_outputs_follow_the_rule(run, source, tmp_path):
    bundle = run[0].bundle
    export_onnx(bundle, tmp_path / "model.onnx", details=True)
    expected = list(Predictor(bundle).predict(source / "test"))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    pictures = np.stack([Image.open(p.path).convert("RGB") for p in expected])
    outputs = session.run(None, {"images": pictures})
    got = dict(zip((output.name for output in session.get_outputs()), outputs, strict=True))
    classes = np.array(["ill", "well"])
    assert classes[got["label"]].tolist() == [p.label for p in expected]
    assert got["refer"].tolist() == [p.refer for p in expected]
    assert got["unfamiliar"].tolist() == [p.reason == "unfamiliar" for p in expected]
    assert [classes[row].tolist() for row in got["set"]] == [p.set for p in expected]
    np.testing.assert_allclose(got["confidence"], [p.confidence for p in expected], atol=1e-4)

    metadata = session.get_modelmeta().custom_metadata_map
    weights, least, ruled_out, safe = (
        json.loads(metadata[key])
        for key in ("label_weights", "least_confidence", "ruled_out_below", "referral_threshold")
    )
    np.testing.assert_array_equal((got["probabilities"] * weights).argmax(1), got["label"])
    is_open = (got["probabilities"] >= ruled_out) & (got["label"][:, None] != [0, 1])
    unsure = (got["confidence"] < least) | is_open.any(axis=1)
    np.testing.assert_array_equal(unsure | got["unfamiliar"], got["refer"])
    assert (got["confidence"] < safe)[unsure].all()
