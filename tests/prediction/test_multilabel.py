"""Multi-label bundles: prediction, export, evaluation, recalibration and serving."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from scipy.special import expit, logit
from sklearn.linear_model import Ridge
from sklearn.metrics import average_precision_score
from torch import tensor

from calitune import Predictor
from calitune.bundle import open_bundle
from calitune.core.callers import SiteCaller
from calitune.core.pool import Pool
from calitune.deployment.export import export_onnx
from calitune.deployment.int8 import Training, export_int8
from calitune.deployment.site import evaluate_site
from calitune.network.feature_cache import apply_model
from calitune.network.heatmaps import of_worst_mistakes
from calitune.network.inference import logits_of
from calitune.prediction.predictor import load_engine
from calitune.prediction.server.app import create_app
from calitune.prediction.server.limits import Limits
from calitune.probe.probe import Trained

pytestmark = pytest.mark.slow

TAGS = {"even": [0, 2, 4, 6, 8], "loop": [0, 6, 8, 9], "small": [0, 1, 2]}


def tagged(split):
    cells = np.column_stack([np.isin(split.targets, members) for members in TAGS.values()])
    return replace(split, targets=cells.astype(np.int8))


@pytest.fixture(scope="module")
def tagged_pool(digits):
    return Pool.of(*map(tagged, digits))


@pytest.fixture(scope="module")
def probe(_tiny, tagged_pool):
    model, pool = _tiny.rebuilt(classes=[*TAGS], task_name="multi"), tagged_pool
    features = apply_model(model, pool.split)[1]
    inputs = features[pool.training, -model.width :]
    fit = Ridge(0.1).fit(inputs, 2.0 * pool.split.targets[pool.training] - 1)
    model.head.load_state_dict({"weight": tensor(fit.coef_), "bias": tensor(fit.intercept_)})
    return Trained(model, features, apply_model(model, pool.split.take(pool.validation))[0])


@pytest.fixture(scope="module")
def multi(make_bundle, probe, tagged_pool):
    return make_bundle(probe.model, tagged_pool, rule="balanced", target_accuracy=0.8)


@pytest.fixture(scope="module")
def labelled(site):
    """The table of the site's images, which it writes among them."""
    files = sorted(site.glob("*/*.png"))
    tags = [[tag for tag in TAGS if int(file.parent.name) in TAGS[tag]] for file in files]
    paths = [str(file.relative_to(site)) for file in files]
    table = pd.DataFrame({"path": paths, "label": list(map("|".join, tags))})
    table.to_csv(site / "tags.csv", index=False)
    return table


def probabilities(bundle, images):
    return np.array([[*p.probabilities.values()] for p in Predictor(bundle).predict(images)])


def test_predict_keeps_its_columns_and_joins_the_labels(calitune, multi, probe, digits, tmp_path):
    images = digits[1].images
    np.savez(tmp_path / "new.npz", images=images)
    calitune("predict", multi, tmp_path / "new.npz", "--out", tmp_path / "out.csv")
    rows = pd.read_csv(tmp_path / "out.csv", keep_default_na=False)
    assert [*rows] == ["path", "label", "confidence", "refer", *TAGS]
    stored = json.loads((multi / "bundle.json").read_text())["calibration"]
    scaled = logits_of(probe.model, images) * stored["scales"] / stored["temperature"]
    expected = expit(scaled + stored["offsets"])
    np.testing.assert_allclose(rows[[*TAGS]], expected, atol=1e-4)
    clear = (np.abs(expected - stored["thresholds"]["present"]) > 1e-4).all(axis=1)
    given = [np.array([*TAGS])[row] for row in expected >= stored["thresholds"]["present"]]
    assert (rows.label == list(map("|".join, given)))[clear].all() and clear.mean() > 0.9
    assert {"", "even|loop|small"} <= set(rows.label) and set(rows.refer) == {True, False}


def test_a_graph_decides_as_the_bundle_does(multi, site, noise, pictures_of, tmp_path):
    export_onnx(multi, tmp_path / "model.onnx", details=True)
    pictures = np.concatenate([pictures_of(sorted(site.glob("*/*.png"))[::3]), noise])
    expected = list(Predictor(multi).predict(pictures))
    assert {p.reason for p in expected} == {None, "unsure", "unfamiliar"}
    again = Predictor(tmp_path / "model.onnx").predict(pictures)
    assert [(p.label, p.reason) for p in again] == [(p.label, p.reason) for p in expected]
    session, tags = onnxruntime.InferenceSession(tmp_path / "model.onnx"), np.array([*TAGS])
    _, label, confidence, refer, _, in_set = session.run(None, {"images": pictures})
    assert ["|".join(tags[row]) for row in label] == [p.label for p in expected]
    assert [tags[row].tolist() for row in in_set] == [p.set for p in expected]
    assert refer.tolist() == [p.refer for p in expected]
    np.testing.assert_allclose(confidence, [p.confidence for p in expected], atol=1e-4)


def test_int8_keeps_each_labels_probability(multi, probe, tagged_pool, site, tmp_path):
    export_int8(multi, Training(tagged_pool, probe.features, probe.val), tmp_path / "int8.onnx")
    exact, rounded = (probabilities(each, site) for each in (multi, tmp_path / "int8.onnx"))
    assert np.abs(rounded - exact).mean() < 0.05


def test_evaluate_agrees_with_predict_on_a_multi_label_table(
    calitune, multi, site, labelled, tmp_path
):
    result = calitune("evaluate", multi, site, "--table", "tags.csv", "--json", "--out", tmp_path)
    figures, files = json.loads(result.stdout), [site / path for path in labelled.path]
    predictions = list(Predictor(multi).predict(files))
    assert figures["accuracy"] == pytest.approx(
        np.mean(labelled.label == [p.label for p in predictions])
    )
    assert figures["referred"] == pytest.approx(np.mean([p.refer for p in predictions]))
    expected = average_precision_score(
        labelled.label.str.get_dummies()[[*TAGS]], probabilities(multi, files)
    )
    assert figures["mean_average_precision"] == pytest.approx(expected, abs=1e-3)
    assert "loop" in (tmp_path / "report.html").read_text()


def test_evaluate_counts_an_unknown_label_and_scores_the_others(calitune, multi, site, labelled):
    some = labelled.iloc[::5].copy()
    some.to_csv(site / "known.csv", index=False)
    some.loc[some.index[:9], "label"] = (some.label[:9] + "|loopy").str.lstrip("|")
    some.to_csv(site / "more.csv", index=False)
    try:
        known, more = (
            json.loads(calitune("evaluate", multi, site, "--table", name, "--json").stdout)
            for name in ("known.csv", "more.csv")
        )
        findings = evaluate_site(SiteCaller(multi, site, "more.csv")).findings
    finally:
        for name in ("known.csv", "more.csv"):
            (site / name).unlink()
    referred = [p.refer for p in Predictor(multi).predict([site / x for x in some.path[:9]])]
    expected = {"rows": 9, "referred": pytest.approx(np.mean(referred), abs=1e-5)}
    assert more["unknown_classes"] == {"loopy": expected} and more["details"] == known["details"]
    assert [f.misspelt for f in findings if f.code == "unknown_classes"] == [{"loopy": "loop"}]


def test_recalibrating_on_labels_undoes_a_wrong_prevalence(
    calitune, multi, site, labelled, tmp_path
):
    calitune("recalibrate", multi, "--prevalence", "loop=99%", "--out", tmp_path / "wrong")
    table = ["--table", "tags.csv", "--out", tmp_path / "new"]
    said = calitune("recalibrate", tmp_path / "wrong", site, *table).stdout
    assert "every label right" in said and "NLL is significantly lower" in said
    share = labelled.label.str.contains("loop").mean()
    assert probabilities(tmp_path / "new", site)[:, 1].mean() == pytest.approx(share, abs=0.04)


def test_a_prevalence_moves_its_own_label_alone(calitune, multi, site, tmp_path):
    calitune("recalibrate", multi, "--prevalence", "loop=5%", "--out", tmp_path / "new")
    old, new = (probabilities(each, site / "9") for each in (multi, tmp_path / "new"))
    step = logit(0.05) - logit(open_bundle(multi).calibration.frequencies[1])
    np.testing.assert_allclose(new, expit(logit(old) + np.array([0, step, 0])), atol=1e-6)
    labels = [
        [p.label for p in Predictor(b).predict(site / "9")] for b in (multi, tmp_path / "new")
    ]
    assert labels[0] == labels[1]  # under the balanced rule


def test_each_labels_prevalence_is_estimated_from_unlabelled_images(
    calitune, multi, site, tmp_path
):
    calitune("recalibrate", multi, "--unlabelled", site / "6", "--out", tmp_path / "new")
    even, loop, small = open_bundle(tmp_path / "new").calibration.frequencies
    assert min(even, loop) > 0.8 and small < 0.2


def test_the_mapped_mistakes_are_the_surest_false_alarms(probe, digits):
    split = tagged(digits[1])
    outputs = apply_model(probe.model, split)[0]
    maps = of_worst_mistakes(probe.model, split, outputs)
    assert not split.targets[maps.rows, maps.labels].any() and maps.heat.max() == 255
    assert outputs.logits[maps.rows[0], maps.labels[0]] == outputs.logits[split.targets == 0].max()


def test_the_server_answers_as_predict_does_and_counts_each_label(multi, site):
    files = sorted(site.glob("*/*.png"))[::10]
    client = TestClient(create_app(load_engine(multi), Limits(), None, print))
    answers = client.post("/predict", files=[("files", file.read_bytes()) for file in files]).json()
    labels = [each.label for each in Predictor(multi).predict(files)]
    assert [answer["label"] for answer in answers] == labels and any("|" in x for x in labels)
    metrics = client.get("/metrics").text
    for tag in TAGS:
        count = sum(tag in label.split("|") for label in labels)
        assert f'calitune_labels_total{{label="{tag}"}} {count}.0' in metrics
    health = {"status": "ok", "model": open_bundle(multi).id, "images": len(files), "drift": None}
    assert client.get("/health").json() == health
