"""Whenever a run stops, `git add .` takes nothing that holds images or weights."""

import shutil
from pathlib import Path

import pytest
import yaml

from calitune.project import settings
from calitune.project.init import create_project

REPOSITORY = Path(__file__).parents[2]
UNDECLARED = [
    "data/features/probe/train.npy",
    "data/audit/suspects.csv",
    "data/.partial-example/0/1.png",
    "metrics/.partial-report.html",
    ".checkpoints/1a2b.safetensors",
    ".decoded/1a2b",
    ".features/1a2b",
    "model.onnx",
    "data/unlabelled/a folder/1.png",
    ".labelling/catalogue.npz",
    "next.csv",
    "tasks.json",
    "weights/mine.safetensors",
    "weights/a folder/model.safetensors",
]


def cached_outputs(folder):
    """A file in, or for, each output that dvc.yaml leaves to DVC's cache."""
    for entry in yaml.safe_load((folder / "dvc.yaml").read_text())["stages"].values():
        for out in entry.get("do", entry).get("outs", []):
            if isinstance(out, str):
                yield out if Path(out).suffix else f"{out}/images.npy"


def scatter(folder):
    names = [*cached_outputs(folder), *UNDECLARED]
    assert "data/prepared/train/images.npy" in names
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("private")


def addable(run, folder):
    run(folder, "git", "add", ".")
    return run(folder, "git", "diff", "--cached", "--name-only", "--relative").splitlines()


def test_git_takes_no_output_in_this_repository(run, tmp_path):
    run(tmp_path, "git", "init")
    for name in (".gitignore", "dvc.yaml"):
        shutil.copy(REPOSITORY / name, tmp_path)
    scatter(tmp_path)
    assert addable(run, tmp_path) == [".gitignore", "dvc.yaml"]


@pytest.mark.parametrize("own_rules", [None, "!*.npy\r\ndata/\r\nweights\r\n*.txt\r\n*.log"])
def test_in_a_project_where_dvc_add_still_works(run, write_pictures, tmp_path, own_rules):
    folder = tmp_path / "vision/a [model]"
    images = write_pictures(folder / "data/images")
    if own_rules:
        run(tmp_path, "git", "init")
        for place in (tmp_path, folder):
            (place / ".gitignore").write_text(own_rules)
            run(place, "git", "add", ".gitignore")
        run(tmp_path, "git", "commit", "-m", "Ignore")
        (folder / "mine.log").write_text("still ignored")
    create_project(folder, images, None, [])
    scatter(folder)
    assert addable(run, folder) == [] == settings.leaks(folder)
    assert {"data/images.dvc", "calitune-version.txt"} < {*run(folder, "git", "ls-files").split()}

    run(folder, "dvc", "add", "weights/mine.safetensors", "weights/a folder", "data/images")
    pointers = [name for name in addable(run, folder) if not name.endswith(".gitignore")]
    assert pointers == ["weights/a folder.dvc", "weights/mine.safetensors.dvc"]

    leaked = ["data/prepared/train/images.npy", "model.onnx"]
    run(folder, "git", "add", "--force", *leaked)
    assert settings.leaks(folder) == leaked


def test_uncommitted_rules_of_the_user_stay_uncommitted(run, write_pictures, tmp_path):
    folder = tmp_path / "project"
    run(tmp_path, "git", "init", folder)
    (folder / ".gitignore").write_text("*.log\n")
    run(folder, "git", "add", ".")
    run(folder, "git", "commit", "-m", "Ignore")
    (folder / ".gitignore").write_text("*.log\n*.bak")
    *_, note = create_project(folder, write_pictures(tmp_path / "images"), None, [])
    assert "uncommitted" in note and run(folder, "git", "show", "HEAD:.gitignore") == "*.log\n"
    assert (folder / ".gitignore").read_text().startswith("*.log\n*.bak\n")
    scatter(folder)
    assert addable(run, folder) == [".gitignore"]
