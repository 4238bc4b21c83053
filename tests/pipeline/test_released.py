"""Programs written against a release still work, and what it stored still opens.

The expected values come from each release itself, built from git's history. Only the public API
and the commands are used here, so that this file need not change when the package does.
"""

import io
import json
import re
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import yaml

from tests.pipeline import uses

pytestmark = pytest.mark.slow

since_0_2 = pytest.mark.parametrize("release", ["0.2.0", "0.3.0"], indirect=True)
since_0_3 = pytest.mark.parametrize("release", ["0.3.0"], indirect=True)


def leaves(value, path=""):
    """Each value in nested dicts and lists, by its dotted path."""
    if not isinstance(value, dict | list | tuple):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in leaves(item, f"{path}.{key}").items()}


def lost_keys(old, new, path=""):
    """The keys of `old` that `new` lacks. A null stands for a figure that the data cannot give."""
    if not isinstance(old, dict) or new is None:
        return []
    lost = []
    for key, value in old.items():
        here = f"{path}.{key}"
        lost += lost_keys(value, new[key], here) if key in new else [here]
    return lost


def assert_same_figures(old, new):
    """Verdicts are left out: they follow the test of significance, which may be corrected."""
    old = {key: value for key, value in leaves(old).items() if "verdict" not in key}
    new = leaves(new)
    assert old and {key: new.get(key, "lost") for key in old} == pytest.approx(old, abs=1e-4)


def assert_same_csv(old, new, atol=1e-4):
    probability = re.compile(r"[01]\.\d{6}")
    assert probability.sub("P", new) == probability.sub("P", old)
    old, new = (pd.read_csv(io.StringIO(text)).select_dtypes(float) for text in (old, new))
    assert len(old) == 150
    np.testing.assert_allclose(new, old, atol=atol)


def assert_same_graph(old, new, pictures):
    old, new = (onnxruntime.InferenceSession(path) for path in (old, new))
    old_outputs, new_outputs = ([(o.name, o.type) for o in s.get_outputs()] for s in (old, new))
    assert new_outputs == old_outputs
    old_values, new_values = (session.run(None, {"images": pictures}) for session in (old, new))
    for expected, found in zip(old_values, new_values, strict=True):
        np.testing.assert_allclose(found.astype(float), expected.astype(float), atol=1e-4)

    old, new = (session.get_modelmeta().custom_metadata_map for session in (old, new))
    assert set(old) <= set(new)
    for key in {"classes", "preprocessing", "referral_threshold", "label_weights"} & set(old):
        assert_same_figures(json.loads(old[key]), json.loads(new[key]))


def codes(findings):
    return {finding["code"] for finding in findings}


@pytest.fixture(scope="session")
def written(once, release, released, images):
    """The folder of what the release wrote for its user: graphs, bundles and answers."""

    def build(folder):
        released.run("python", uses.__file__, release, released.root, images, folder)

    return once(f"written by {release}", build)


@pytest.fixture
def then(written):
    """The release's answers, by the name of each use."""
    return json.loads((written / "answers.json").read_bytes())


@pytest.fixture
def now(released, images, tmp_path):
    """A user of today's code, with the release's project."""
    return uses.User(released.root, images, tmp_path)


@pytest.fixture
def pictures(released):
    return np.load(released.root / "data/prepared/test/images.npy")


def test_a_python_program_gets_the_same_answers(then, now):
    assert len(then["predictor"]["predictions"]) > 40
    assert then["fit_temperature"]["refusal_is_value_error"]
    assert_same_figures(then["predictor"], now.predictor())
    assert_same_figures(then["fit_temperature"], now.fit_temperature())
    assert_same_figures(then["inspect_training"], now.inspect_training())


@since_0_2
def test_a_python_program_gets_the_same_reasons_sets_and_heatmaps(then, now):
    assert_same_figures(then["predictor_with_details"], now.predictor_with_details())


def test_predict_writes_the_same_csv(then, now):
    assert then["predict"].splitlines()[0] == "path,label,confidence,refer,'=two,one,zero"
    assert_same_csv(then["predict"], now.predict())


@since_0_2
def test_predict_writes_the_same_details(then, now):
    assert ",reason,set," in then["predict_with_details"]
    assert_same_csv(then["predict_with_details"], now.predict_with_details())


def test_export_gives_the_same_graph(written, now, pictures):
    now.export()
    assert_same_graph(written / "plain.onnx", now.out / "plain.onnx", pictures)


@since_0_2
def test_export_gives_the_same_details(written, now, pictures):
    now.export_with_details()
    assert_same_graph(written / "details.onnx", now.out / "details.onnx", pictures)


@since_0_2
def test_a_releases_graphs_give_the_same_predictions(then, released, images, written):
    today = uses.User(released.root, images, written)
    assert_same_figures(then["predictor_on_graphs"], today.predictor_on_graphs())


def test_a_releases_plain_graph_gives_the_labels_of_its_bundle(then, now, written):
    assert_same_csv(then["predict"], now.predict(bundle=written / "plain.onnx"))


@since_0_3
def test_a_releases_int8_graph_and_single_frames_give_the_same_predictions(
    then, released, images, written
):
    today = uses.User(released.root, images, written)
    assert_same_figures(then["predictor_on_int8"], today.predictor_on_int8())
    assert_same_figures(then["predict_one"], today.predict_one())


@since_0_3
def test_compare_keeps_its_keys_and_figures(then, now):
    old, new = then["compare"], now.compare()
    assert [run["verdict"] for run in old] == [None, "cannot tell"]
    assert [run["verdict"] for run in new] == [None, "the same"]
    assert_same_figures(old, new)


def test_calibrate_reads_stored_logits_and_keeps_its_keys(then, now):
    for old, new in zip(then["calibrate"], now.calibrate(), strict=True):
        assert lost_keys(old, new) == []
        figures = {key: old[key] for key in ("temperature", "val", "test", "classes")}
        assert_same_figures(figures, new)


@since_0_2
def test_fit_keeps_its_arguments_result_and_files(then, now):
    kept = {"model.pooling": "mean"}  # as in an upgraded project
    old, new = then["fit"] | {"params": then["fit"]["params"] | kept}, now.fit(kept)
    assert new["arguments"][: len(old["arguments"])] == old["arguments"]
    for key in ("fields", "files", "suspects"):
        assert set(old[key]) <= set(new[key]), key
    for key in ("params", "paths", "shown_as"):
        assert new[key] == old[key], key
    assert old["findings"] and codes(old["findings"]) & codes(new["findings"])
    assert lost_keys(old["summary"], new["summary"]) == []
    old, new = old["summary"]["probe"], new["summary"]["probe"]
    assert new["test"]["accuracy"] == old["test"]["accuracy"]
    assert new["temperature"] == pytest.approx(old["temperature"], rel=0.02)


@since_0_2
def test_the_bundle_that_fit_wrote_gives_the_same_labels(then, written, images):
    predictions = uses.detailed_predictions(written / "fitted/bundle", images)
    assert [each["label"] for each in predictions] == then["fit"]["predictions"]


@since_0_2
def test_evaluate_keeps_its_keys_and_figures(then, now):
    old, new = then["evaluate"], now.evaluate()
    assert lost_keys(old, new) == []
    assert codes(old["findings"]) <= codes(new["findings"])
    names = "rows classes accuracy balanced_accuracy nll ece auroc referred unfamiliar"
    assert_same_figures({name: old[name] for name in names.split()}, new)


@since_0_2
def test_recalibrate_gives_the_same_bundles_and_the_old_ones_open(release, then, now, written):
    # A few of the digits look alike, and no release counted those as one.
    options = "-S", "data.group_by=none", "-S", "decision.max_missed=null"
    old, new = then["recalibrate"], now.recalibrate(*options)
    for way in uses.WAYS_TO_RECALIBRATE:
        assert old[way] != then["predict_with_details"]
        # A site's class offsets now lean towards its prevalences, where 0.2.0's leant towards 0.
        has_changed = (release, way) == ("0.2.0", "labelled")
        tables = [old[way], new[way]]
        if way == "labelled":  # its referral threshold is now estimated where it cannot be shown
            assert new[way].count(",true,unsure,") <= old[way].count(",true,unsure,")
            tables = [text.replace(",true,unsure,", ",false,,") for text in tables]
        assert_same_csv(*tables, atol=0.01 if has_changed else 1e-4)
        assert_same_csv(old[way], now.predict("--details", bundle=written / way))
        stored = [json.loads((f / way / "bundle.json").read_bytes()) for f in (written, now.out)]
        assert lost_keys(*stored) == []


def test_every_command_and_flag_is_still_there(then, now):
    old = then["first_flags"] | then.get("later_flags", {}) | then.get("latest_flags", {})
    new = now.first_flags() | now.later_flags() | now.latest_flags()
    new["plan"].append("--candidate")  # which 0.4.0 removed, with the race of backbones
    for command, flags in old.items():
        assert "--help" in flags and set(flags) <= set(new[command]), command


def outputs_of(project):
    stages = yaml.safe_load(project.bytes("dvc.lock"))["stages"].values()
    return [out["path"] for stage in stages for out in stage["outs"]]


def test_every_parameter_file_and_metric_key_is_still_there(released, finished):
    old, new = (yaml.safe_load(project.bytes("params.yaml")) for project in (released, finished))
    assert lost_keys(old, new) == []
    for name in ("metrics/summary.json", "metrics/details.json", "models/bundle/bundle.json"):
        assert lost_keys(released.json(name), finished.json(name)) == [], name
    for name in ("metrics/plots/training.csv", "metrics/plots/reliability.csv"):
        old, new = (project.bytes(name).splitlines()[0] for project in (released, finished))
        assert set(old.split(b",")) <= set(new.split(b",")), name

    # In 0.1.0 this was two stages' own business, and in no doc.
    outputs = set(outputs_of(released)) - {"models/probe/validation.json"}
    assert [path for path in outputs if not (finished.root / path).exists()] == []


def test_compare_reads_the_releases_commit_as_its_metrics_have_it(released, monkeypatch):
    monkeypatch.chdir(released.root)
    [run] = json.loads(uses.command("compare", "HEAD", "--held-out", "--json"))
    summary = released.json("metrics/summary.json")
    ships = released.json("models/bundle/bundle.json")["provenance"]["regime"]
    assert (run["ships"], run["reason"]) == (ships, None)
    for split in ("val", "test"):
        assert_same_figures(
            {key: summary[ships][split][key] for key in ("accuracy", "nll_after")}, run[split]
        )


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"], indirect=True)
def test_old_prepared_data_is_refused_with_the_command_that_remakes_it(released, project):
    name = "data/prepared/dataset.json"
    (project.root / name).unlink()
    shutil.copy(released.root / name, project.root / name)
    assert "an earlier release's. Run `dvc repro`" in project.run("calitune", "inspect", fails=True)
