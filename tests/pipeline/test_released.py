"""Programs written against 0.1.0 still work, and what it stored still opens.

The expected values come from that release itself, built from git's history. Only the public API
and the commands are used here, so that this file need not change when the package does.
"""

import csv
import io
import json
import re
import shutil

import numpy as np
import onnxruntime
import pytest
import yaml
from typer.testing import CliRunner

from calitune.cli.main import app

COMMANDS = "init fetch plan inspect lr-range learning-curve predict export calibrate".split()  # noqa: SIM905
# These did not hold the true ECE, so dropping them corrects a wrong result.
WITHDRAWN = re.compile(r"intervals\.ece_")

PROGRAM = """
import json, sys
import torch
from calitune import CalituneError, Predictor, fit_temperature, inspect_training

def fields(value, names):
    return {name: getattr(value, name) for name in names.split()}

bundle, images = sys.argv[1:]
predictor = Predictor(bundle=bundle)
seen = {"classes": predictor.classes, "is_value_error": issubclass(CalituneError, ValueError)}
seen["predictions"] = [
    fields(prediction, "path label confidence refer probabilities error")
    for prediction in predictor.predict(paths=[images + "/one", images + "/labels.csv"])
]
seen["predictions"][-1]["error"] = bool(seen["predictions"][-1]["error"])
seen["one_path"] = next(predictor.predict(images + "/zero")).label

seen["fits"] = [
    fields(fit_temperature(logits=logits, labels=labels), "temperature outcome")
    for logits, labels in [
        ([4, 2, 1, -1, -2, -4], [1, 1, 0, 0, 1, 0]),
        ([[3, 0, 1], [0, 2, 1], [1, 0, 4]], [0, 1, 2]),
        ([[3, 0], [0, 2]], [1, 0]),
    ]
]
try:
    fit_temperature([[1, 2]], [5])
except CalituneError:
    seen["refused"] = True

model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2))
model[0].requires_grad_(False)
result = inspect_training(model=model, optimizer=torch.optim.SGD(model[:2].parameters(), lr=0.1))
seen["inspection"] = fields(result, "optimizer_matches missing extra")
seen["stages"] = [fields(stage, "name trainable frozen rates norms") for stage in result.stages]
print(json.dumps(seen))
"""


def calitune(*arguments):
    """Run today's command in this process."""
    words = [*map(str, arguments)]
    result = CliRunner().invoke(app, words, catch_exceptions=False, env={"COLUMNS": "200"})
    assert result.exit_code == 0, result.output
    return result.stdout


def leaves(value, path=""):
    """Each value in nested dicts and lists, by its dotted path."""
    if not isinstance(value, dict | list):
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
    return [key for key in lost if not WITHDRAWN.search(key)]


def assert_same_figures(old, new):
    """Verdicts are left out: they follow the test of significance, which may be corrected."""
    old = {key: value for key, value in leaves(old).items() if "verdict" not in key}
    new = leaves(new)
    assert {key: new.get(key) for key in old} == pytest.approx(old, abs=1e-4)


@pytest.fixture
def bundle(released):
    return released.root / "models/bundle"


def test_a_python_program_gets_the_same_answers(released, at, bundle, images):
    arguments = ["python", "-W", "ignore", "-c", PROGRAM, bundle, images]
    old = json.loads(released.run(*arguments))
    new = json.loads(at(released.root).run(*arguments))
    assert len(old["predictions"]) > 40 and old["refused"]
    for old_fit, new_fit in zip(old["fits"], new["fits"], strict=True):
        assert new_fit.pop("temperature") == pytest.approx(old_fit.pop("temperature"), rel=1e-4)
    assert_same_figures(old, new)


def test_predict_writes_the_same_csv(released, bundle, images, tmp_path):
    calitune("predict", bundle, images, "--out", tmp_path / "new.csv")
    old, new = released.bytes("../predictions.csv"), (tmp_path / "new.csv").read_bytes()
    assert new.splitlines()[0] == b"path,label,confidence,refer,'=two,one,zero"
    probability = re.compile(rb"[01]\.\d{6}")
    assert probability.sub(b"P", new) == probability.sub(b"P", old)
    old_rows, new_rows = (list(csv.reader(io.StringIO(t.decode())))[1:] for t in (old, new))
    assert len(old_rows) == 150
    np.testing.assert_allclose(
        np.array([row[4:] for row in new_rows], float),
        np.array([row[4:] for row in old_rows], float),
        atol=1e-4,
    )


def test_export_gives_the_same_graph_with_one_output(released, bundle, tmp_path):
    calitune("export", bundle, tmp_path / "new.onnx")
    old = onnxruntime.InferenceSession(released.root.parent / "model.onnx")
    new = onnxruntime.InferenceSession(tmp_path / "new.onnx")
    pictures = np.load(released.root / "data/prepared/test/images.npy")
    [expected], [probabilities] = (s.run(None, {"images": pictures}) for s in (old, new))
    np.testing.assert_allclose(probabilities, expected, atol=1e-4)
    assert [output.name for output in new.get_outputs()] == ["probabilities"]

    def metadata(session):
        stored = session.get_modelmeta().custom_metadata_map
        return {
            k: json.loads(stored[k]) for k in ("classes", "preprocessing", "referral_threshold")
        }

    assert_same_figures(metadata(old), metadata(new))


@pytest.mark.parametrize("two_classes", [False, True])
def test_calibrate_reads_stored_logits_and_keeps_its_keys(released, tmp_path, two_classes):
    val, test = (released.root / f"data/logits/probe/{split}.npz" for split in ("val", "test"))
    if two_classes:  # only they have the keys of a threshold
        random = np.random.default_rng(0)
        val, test = tmp_path / "val.npz", tmp_path / "test.npz"
        for path in (val, test):
            labels = random.integers(2, size=400)
            np.savez(path, logits=random.normal(size=(400, 2)) + np.eye(2)[labels], labels=labels)
    arguments = ["calibrate", val, "--test", test, "--resamples", 100, "--json"]
    old, new = json.loads(released.run("calitune", *arguments)), json.loads(calitune(*arguments))
    assert lost_keys(old, new) == []
    assert_same_figures({key: old[key] for key in ("temperature", "val", "test", "classes")}, new)


def test_every_command_and_flag_is_still_there(released):
    def flags(text):
        return set(re.findall(r"(?<![\w-])(--[a-z][a-z-]*|-[A-Za-z])\b", text))

    for command in ([], *([name] for name in COMMANDS)):
        old = flags(released.run("calitune", *command, "--help"))
        assert "--help" in old and old <= flags(calitune(*command, "--help")), command


def test_every_parameter_file_and_metric_key_is_still_there(released, finished):
    old, new = (yaml.safe_load(project.bytes("params.yaml")) for project in (released, finished))
    assert lost_keys(old, new) == []
    for name in ("metrics/summary.json", "metrics/details.json", "models/bundle/bundle.json"):
        assert lost_keys(released.json(name), finished.json(name)) == [], name
    for name in ("metrics/plots/training.csv", "metrics/plots/reliability.csv"):
        old, new = (project.bytes(name).splitlines()[0] for project in (released, finished))
        assert set(old.split(b",")) <= set(new.split(b",")), name

    stages = yaml.safe_load(released.bytes("dvc.lock"))["stages"].values()
    outputs = [out["path"] for stage in stages for out in stage["outs"]]
    outputs.remove("models/probe/validation.json")  # two stages' own business, and in no doc
    assert [path for path in outputs if not (finished.root / path).exists()] == []


@pytest.fixture
def stored(released, project):
    """Today's code and scripts, over the parameters and every output of 0.1.0."""
    for stage in yaml.safe_load(released.bytes("dvc.lock"))["stages"].values():
        for out in stage["outs"]:
            source, target = released.root / out["path"], project.root / out["path"]
            if source.is_dir():
                shutil.rmtree(target)
                shutil.copytree(source, target)
            else:
                shutil.copy(source, target)
    shutil.copy(released.root / "params.yaml", project.root)
    return project


def test_stored_models_and_prepared_data_give_the_same_logits(released, stored, monkeypatch):
    (stored.root / "data/logits/finetune/test.npz").unlink()
    stored.run("python", "-m", "stages.logits", "finetune")
    old, new = (np.load(p.root / "data/logits/finetune/test.npz") for p in (released, stored))
    np.testing.assert_allclose(new["logits"], old["logits"], atol=1e-3)
    for name in ("labels", "classes", "ids"):
        np.testing.assert_array_equal(new[name], old[name])
    monkeypatch.chdir(stored.root)
    assert json.loads(calitune("inspect", "--json"))["optimizer_matches"]


def test_stored_details_logits_and_calibrations_give_the_same_figures(released, stored):
    accuracy = released.json("metrics/summary.json")["probe"]["test"]["accuracy"]
    (stored.root / "metrics/report.html").unlink()
    stored.run("python", "-m", "stages.report")
    assert f"{accuracy:.1%}".encode() in stored.bytes("metrics/report.html")

    (stored.root / "metrics/summary.json").unlink()
    stored.run("python", "-m", "stages.evaluate")
    assert_same_figures(released.json("metrics/summary.json"), stored.json("metrics/summary.json"))
