"""Nothing lost, stale or exposed, through real DVC and the commands that a user runs."""

import json
import shlex
import shutil
import subprocess

import pandas as pd
import pytest
from dvc.repo import Repo
from PIL import Image, ImageOps

pytestmark = pytest.mark.slow


@pytest.fixture(scope="session")
def _own(once, images, small):
    from tests.pipeline.conftest import Project

    def build(folder):
        project = Project(folder / "project")
        source = shutil.copytree(images, project.root / "data/images")
        table = pd.read_csv(source / "labels.csv")
        table["patient"] = [f"Smith {row % 50}" for row in range(len(table))]
        table.to_csv(source / "labels.csv", index=False)
        options = ["--table", "labels.csv", "-S", "data.group_column=patient", *small]
        project.run("calitune", "init", ".", "--data", source, *options)
        for path in sorted(images.glob("one/*.png"))[:12]:
            ImageOps.invert(Image.open(path)).save(project.root / "data/unlabelled" / path.name)
        project.dvc("repro")
        project.commit()

    return once("own project", build) / "project"


@pytest.fixture
def own(_own, at, tmp_path):
    """A project that `init` made around its images, whose splits part its patients."""
    return at(shutil.copytree(_own, tmp_path / "own"))


def answer(project, label="one"):
    project.run("calitune", "next", "--count", 4)
    batch = pd.read_csv(project.root / "next.csv").assign(new_label=label)
    batch.to_csv(project.root / "next.csv", index=False)
    return set(batch["id"])


def answered(project):
    return set(pd.read_csv(project.root / "corrections.csv")["id"])


def test_the_command_that_compare_prints_keeps_new_images_and_answers(own):
    own.dvc("exp", "run", "--temp", "-n", "quick", "-S", "finetune.epochs=0")
    new = own.root / "data/images/one/new.png"
    Image.new("L", (8, 8), 77).save(new)
    ids = answer(own)
    own.run("calitune", "label", "--from", "next.csv")
    runs = json.loads(own.run("calitune", "compare", "--json"))
    [command] = [run["command"] for run in runs if run["recommended"]]
    own.run(*shlex.split(command))
    assert new.exists() and answered(own) == ids
    assert own.json("models/finetune/history.json") == []


def test_an_answer_waits_while_dvc_has_reset_the_workspace(own):
    ids = answer(own)
    command = ["calitune", "label", "--from", "next.csv"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with Repo(own.root).lock:  # as `dvc exp run --queue` holds it
        recording = subprocess.Popen(command, cwd=own.root, env=own.environment(), **pipes)
        assert "Waiting for DVC" in recording.stderr.readline()
        own.run("git", "reset", "--hard")
    assert "Recorded 4 answers" in recording.communicate()[0]
    assert answered(own) == ids


def test_next_keeps_a_batch_with_notes_and_replaces_one_that_is_recorded(own):
    answer(own)
    assert "calitune label --from" in own.run("calitune", "next", fails=True)
    own.run("calitune", "label", "--from", "next.csv")
    own.run("calitune", "next", "--count", 4)
    for column in ("suggested", "my answer"):
        batch = pd.read_csv(own.root / "next.csv").assign(**{column: "zero"})
        batch.to_csv(own.root / "next.csv", index=False)
        before = own.bytes("next.csv")
        assert "was changed" in own.run("calitune", "next", fails=True)
        assert own.bytes("next.csv") == before


def test_predict_keeps_its_last_table_when_nothing_is_read_and_a_reviewers_for_ever(own):
    predict = ["calitune", "predict", "models/bundle", "--out", "pred.csv"]
    own.run(*predict, "data/unlabelled")
    table = own.bytes("pred.csv")
    assert "no image could be read" in own.run(*predict, "data/unlabeled", fails=True)
    assert own.bytes("pred.csv") == table
    (own.root / "pred.csv").write_bytes(table.replace(b"\n", b",seen\n"))
    assert "was changed" in own.run(*predict, "data/unlabelled", fails=True)


def test_a_parameter_that_is_edited_during_a_stage_is_not_recorded_as_used(own, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import pathlib, sys\n"
        "def edit(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'torch':\n"
        "        path = pathlib.Path('params.yaml')\n"
        "        path.write_text(path.read_text().replace('features: auto', 'features: last'))\n"
        "sys.addaudithook(edit)\n"
    )
    own.set("seed=1")
    hooked = f"{tmp_path}:{own.environment()['PYTHONPATH']}"
    said = own.dvc("repro", fails=True, PYTHONPATH=hooked)[1]
    assert "model.features changed while probe ran" in said
    assert own.dvc("repro", "probe")[0] == {"probe"}
    assert own.json("models/probe/model/model.json")["features"] == "last"


@pytest.mark.parametrize("override", ["finetune.base_lr=1e-05", "decision.coverage=0.8"])
def test_a_run_that_was_cut_off_is_not_comparable(own, override):
    own.set(override)
    own.dvc("repro", "logits")
    if override.startswith("decision"):  # DVC deletes a stage's outputs, and then Ctrl-C comes
        for path in own.root.glob("models/*/calibration.json"):
            path.unlink()
    run = json.loads(own.run("calitune", "compare", "workspace", "--json"))[1]
    assert (run["verdict"], run["nll"]) == ("not comparable", None)
    assert "dvc repro" in run["reason"]


def test_git_gets_no_picture_weights_or_name_from_the_manuals_commands(own, images):
    site = [images, "--table", "labels.csv"]
    for command in (
        ["predict", "models/bundle", images / "one", "--out", "pred.csv", "--heatmaps", "maps"],
        ["evaluate", "models/bundle", *site, "--out", "site-report"],
        ["recalibrate", "models/bundle", *site, "--out", "site-bundle"],
        ["next", "--count", 4, "--out", "batch.json"],
    ):
        own.run("calitune", *command)
    own.run("dvc", "plots", "show")
    shutil.copytree(images / "zero", own.root / "copied in")
    Image.new("L", (8, 8)).save(own.root / "IMG_1.JPG")
    own.run("git", "add", ".")
    assert own.run("git", "status", "--porcelain") == ""

    assert "group_overlap" in {each["code"] for each in own.json("metrics/findings.json")}
    assert b"Smith" in own.bytes("metrics/report.html")
    own.run("git", "grep", "-E", r"Smith|[0-9]\.png", fails=True)


def test_answers_that_excel_saved_leave_a_clone_up_to_date(own, at, tmp_path):
    (own.root / "corrections.csv").write_bytes(b"id,new_label\r\nzero/0.png,one\r\n")
    own.dvc("repro")
    own.commit()
    own.run("git", "clone", ".", tmp_path / "clone")
    said = at(tmp_path / "clone").run("python", ".github/review.py", "HEAD~1")
    assert "The committed metrics are up to date." in said
