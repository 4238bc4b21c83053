"""Pins stand for calitune's code, so DVC reruns what an upgrade changed and nothing else."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from calitune import CalituneError
from calitune.core import paths
from calitune.project import pin, template
from calitune.project.upgrade import upgrade_project

CALITUNE = (sys.executable, "-c", "from calitune.cli.main import main; main()")


@pytest.fixture
def later(tmp_path, monkeypatch):
    """A copy of calitune to edit, which the commands that a test starts will import."""
    copy = tmp_path / "later"
    for name in ("calitune", "stages", ".github"):
        shutil.copytree(paths.TEMPLATE / name, copy / name)
    (copy / "weights").mkdir()
    for name in ("dvc.yaml", "params.yaml", *template.STARTERS):
        shutil.copy(paths.TEMPLATE / name, copy / name)
    monkeypatch.setenv("PYTHONPATH", str(copy), prepend=os.pathsep)
    return copy


def record_a_run(run, folder):
    """Have DVC record every stage as up to date, with a placeholder for each output."""
    for stage in yaml.safe_load((folder / "dvc.yaml").read_text())["stages"].values():
        for out in (*stage.get("outs", []), *stage.get("metrics", []), *stage.get("plots", [])):
            path = folder / (out if isinstance(out, str) else next(iter(out)))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("{}")
    run(folder, "dvc", "commit", "--force")
    run(folder, "git", "add", ".")
    run(folder, "git", "commit", "-m", "Record a run")


def stale(run, folder):
    return set(json.loads(run(folder, "dvc", "status", "--json")))


@pytest.mark.slow
def test_dvc_reruns_only_what_changed(run, project, later):
    record_a_run(run, project)
    for folder in ("weights", "data/images", "data/images/a"):
        for name in (".DS_Store", "._1.png", "Thumbs.db", "desktop.ini", "__pycache__/a.pyc"):
            (project / folder / name).parent.mkdir(exist_ok=True)
            (project / folder / name).write_text("left by another program")
    assert stale(run, project) == set()

    for name in ("reporting/findings", "decisions"):
        (later / "calitune" / name / "new.py").write_text("# Better\n")
    said = run(project, *CALITUNE, "upgrade")
    assert "calitune-version.txt" in said and "calitune-training.txt" not in said
    assert stale(run, project) == {"calibrate", "evaluate", "report"}

    run(project, "git", "commit", "-m", "Upgrade")
    (later / "calitune/finetune/new.py").write_text("# A better loop\n")
    assert "calitune-training.txt: updated" in run(project, *CALITUNE, "upgrade")
    assert {"probe", "finetune", "report"} < stale(run, project)


def test_clutter_and_line_ends_change_no_pin(run, later):
    for name in ("Thumbs.db", ".DS_Store", "errors.py~", ".ipynb_checkpoints/errors.py"):
        (later / "calitune/core" / name).parent.mkdir(exist_ok=True)
        (later / "calitune/core" / name).write_text("left by another program")
    source = later / "calitune/core/errors.py"
    source.write_bytes(source.read_bytes().replace(b"\n", b"\r\n"))
    code = "from calitune.project.pin import pins; print(pins())"
    assert run(later, sys.executable, "-c", code) == f"{pin.pins()}\n"


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_text("0123456789abcdef\n")])
def test_a_wrong_pin_stops_every_stage_until_an_upgrade(project, monkeypatch, spoil):
    monkeypatch.chdir(project)
    spoil(project / pin.TRAINING_PIN)
    with pytest.raises(CalituneError, match=r"calitune-training.txt, .* `calitune upgrade`"):
        pin.check_pin()
    assert [change.name for change in upgrade_project(project).changes] == [pin.TRAINING_PIN]
    pin.check_pin()


def test_a_projects_pipeline_looks_like_ours():
    ours, theirs = (paths.TEMPLATE / "dvc.yaml").read_text(), template.pipeline()
    assert max(map(len, theirs.splitlines())) <= 100
    assert len(theirs.splitlines()) <= len(ours.splitlines())
    assert "calitune/" not in theirs and "stages/" not in theirs and "stages." not in theirs
