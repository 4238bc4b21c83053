"""`dvc repro`, `dvc exp run` and `dvc metrics diff`, through real DVC."""

import csv
import json
import random
import shutil
import subprocess

import numpy as np
import pytest
import yaml

import calitune

pytestmark = pytest.mark.slow

WEIGHTS = "models/finetune/model/weights.safetensors"
AFTER_FINETUNE = {"logits", "calibrate", "evaluate", "report"}


def test_a_run_writes_the_promised_files_and_a_second_does_nothing(finished):
    with (finished.root / "data/prepared/manifest.csv").open() as file:
        manifest = list(csv.DictReader(file))
    assert list(manifest[0]) == ["id", "label", "split", "group", "fold"]
    summary = finished.json("metrics/summary.json")
    for regime in ("probe", "finetune"):
        assert summary[regime]["temperature"] > 0
        assert finished.json(f"models/{regime}/cost.json")["seconds"] > 0
        for split in ("val", "test"):
            dump = np.load(finished.root / f"data/logits/{regime}/{split}.npz")
            assert len(dump["ids"]) == sum(row["split"] == split for row in manifest) == 30
            assert [i.split("/")[0] for i in dump["ids"]] == list(dump["classes"][dump["labels"]])
            accuracy = (dump["logits"].argmax(1) == dump["labels"]).mean()
            assert summary[regime][split]["accuracy"] == pytest.approx(accuracy, abs=1e-6)
    assert "auto: base_lr=" in finished.output
    assert "epoch 3/3" in finished.output
    assert finished.dvc("repro")[0] == set()


def test_shuffled_held_out_labels_change_no_weight_logit_or_temperature(project, images, tmp_path):
    """Every stage is forced to run again, so this also shows that a run repeats bit for bit."""
    source = shutil.copytree(images, tmp_path / "shuffled")
    rows = [line.split(",") for line in (source / "labels.csv").read_text().splitlines()]
    held_out = [row for row in rows if row[2] == "test"]
    for row, label in zip(
        held_out, random.Random(0).sample([r[1] for r in held_out], 30), strict=True
    ):
        row[1] = label
    (source / "labels.csv").write_text("\n".join(map(",".join, rows)))
    names = ["models/bundle/bundle.json"]
    for regime in ("probe", "finetune"):
        names += [f"models/{regime}/{n}" for n in ("model/weights.safetensors", "calibration.json")]
        names += [f"data/logits/{regime}/val.npz"]
    before, summary = [*map(project.bytes, names)], project.json("metrics/summary.json")

    project.set(f"data.source={source}")
    assert {"probe", "finetune", "calibrate"} < project.dvc("repro", "--force")[0]
    assert [n for n, old in zip(names, before, strict=True) if project.bytes(n) != old] == []
    after = project.json("metrics/summary.json")
    assert after["finetune"]["val"] == summary["finetune"]["val"]
    assert after["held_out"]["images"] == summary["held_out"]["images"] == 30
    changes = json.loads(project.run("dvc", "metrics", "diff", "--json"))["metrics/summary.json"]
    digests = {"old": summary["held_out"]["digest"], "new": after["held_out"]["digest"]}
    assert changes["held_out.digest"] == digests
    assert after["probe"]["test"]["accuracy"] < summary["probe"]["test"]["accuracy"]


def test_fit_gives_the_pipelines_bundle_byte_for_byte(finished, images, small, tmp_path):
    settings = {k: yaml.safe_load(v) for k, v in (each.split("=") for each in small[1::2])}
    result = calitune.fit(images, tmp_path, settings | {"data.table": "labels.csv"})
    ours = {file.name: file.read_bytes() for file in result.bundle.iterdir()}
    theirs = {file.name: file.read_bytes() for file in finished.root.glob("models/bundle/*")}
    assert [name for name in ours | theirs if ours.get(name) != theirs.get(name)] == []
    assert result.summary == finished.json("metrics/summary.json")
    assert (tmp_path / "suspects.csv").read_bytes() == finished.bytes("data/audit/suspects.csv")


def test_with_no_epochs_the_probe_stands_alone_and_nothing_is_computed_twice(project):
    project.set("finetune.epochs=0")
    ran, output = project.dvc("repro", PYTHONPROFILEIMPORTTIME="1")
    assert ran == {"finetune", *AFTER_FINETUNE}
    # Only `logits` loads torch, and it takes the probe's features from the cache.
    before, _, rest = output.partition("Running stage 'logits'")
    lines = (before + rest.partition("Running stage 'calibrate'")[2]).splitlines()
    assert "torch" not in {line.split()[-1] for line in lines if line.startswith("import time")}
    assert "bundle holds the probe" in output and "cannot tell" not in output
    summary = project.json("metrics/summary.json")
    assert summary["bundled"] == "probe" and summary["finetune"]["test"] == summary["probe"]["test"]


def test_an_experiment_in_the_workspace_reruns_the_fine_tune_alone(project):
    before = project.bytes(WEIGHTS)
    kept = set((project.root / ".features").iterdir())
    ran, _ = project.dvc("exp", "run", "-S", "finetune.base_lr=1e-05")
    assert kept and set((project.root / ".features").iterdir()) == kept
    assert ran == {"finetune", *AFTER_FINETUNE}
    assert project.bytes(WEIGHTS) != before
    assert project.json("models/finetune/model/model.json")["training"]["base_lr"] == 1e-5
    table = project.run("dvc", "metrics", "diff").splitlines()
    assert any("finetune.val.nll_after" in line for line in table)
    assert len(table) <= 32
    assert not any(" probe." in line for line in table)
    plots = json.loads(project.run("dvc", "plots", "show", "--json"))
    assert "errors" not in plots and len(plots["data"]) >= 3


def test_temporary_and_queued_experiments_leave_the_workspace_alone(project):
    summary = project.json("metrics/summary.json")
    ran, _ = project.dvc("exp", "run", "--temp", "-n", "none", "-S", "finetune.epochs=0")
    assert ran == {"finetune", *AFTER_FINETUNE}
    project.dvc("exp", "run", "--queue", "-n", "policy", "-S", "finetune.bn_policy=frozen")
    ran, _ = project.dvc("exp", "run", "--run-all")
    assert ran == {"finetune", *AFTER_FINETUNE}
    for name in ("none", "policy"):
        diff = json.loads(project.run("dvc", "metrics", "diff", "HEAD", name, "--json"))
        changed = {key.split(".")[0] for key in diff["metrics/summary.json"]}
        assert changed - {"bundled", "shipped", "model"} == {"finetune"}
    project.dvc("exp", "run", "--queue", "-n", "broken", "-S", "finetune.epochs=-1")
    subprocess.run(["dvc", "exp", "run", "--run-all"], cwd=project.root, env=project.environment())
    compared = project.run("calitune", "compare")
    assert "broken: it failed" in compared and "finetune.bn_policy=frozen" in compared
    assert compared.count("not comparable") == 1
    assert project.json("metrics/summary.json") == summary


def test_calibration_and_decision_parameters_retrain_nothing(project):
    project.set("calibration.bins=5", "decision.coverage=0.8")
    ran, output = project.dvc("repro", PYTHONPROFILEIMPORTTIME="1")
    assert ran == {"calibrate", "evaluate", "report"}
    imported = {line.split()[-1] for line in output.splitlines() if line.startswith("import time")}
    assert "numpy" in imported and "torch" not in imported


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("bn_policy: auto", "bn_polcy: train", "finetune.bn_polcy is not a parameter"),
        (" decay: auto", " decay: 0", "finetune.decay is 0; it accepts a number above 0"),
        ("positive_class: ", "positive_class: onw #", "decision.positive_class"),
        ("seed: 0", "sead: 1\nseed: 0", "sead is not a parameter"),
    ],
)
def test_a_bad_parameter_fails_before_any_training(project, old, new, message):
    path = project.root / "params.yaml"
    path.write_text(path.read_text().replace(old, new, 1))
    ran, output = project.dvc("repro", fails=True)
    assert message in output
    assert len(ran) == 1 and "train loss" not in output


def test_dvc_finds_the_bundle_as_a_registered_model(finished):
    from dvc.api import DVCFileSystem

    artifact = yaml.safe_load(finished.bytes("dvc.yaml"))["artifacts"]["classifier"]
    stored = DVCFileSystem(str(finished.root), rev="HEAD").read_bytes(
        f"{artifact['path']}/bundle.json"
    )
    assert json.loads(stored)["classes"] == finished.json("data/prepared/dataset.json")["classes"]
