"""`calitune init`, as someone without this repository meets it."""

import csv
import shutil
import sys

import pytest
import yaml

from calitune import CalituneError
from calitune.project import pin
from calitune.project.init import create_project


@pytest.mark.slow
def test_from_a_wheel_to_predictions_a_queue_and_a_shared_remote(
    at, checkout, images, install, small, tmp_path
):
    for name in ("calitune/core/errors.py", "dvc.yaml"):  # as git on Windows may check them out
        (checkout.root / name).write_bytes(checkout.bytes(name).replace(b"\n", b"\r\n"))
    checkout.run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path)
    user = install(tmp_path / "environment", *tmp_path.glob("*.whl"))
    shutil.rmtree(checkout.root)
    project = at(tmp_path / "my project", user.bin)
    shutil.copytree(images, project.root / "data/my images")
    user.run("calitune", "init", project.root, "--data", project.root / "data/my images", *small)
    assert project.run("git", "status", "--porcelain") == ""
    assert project.bytes("calitune-version.txt").decode() == pin.pins()[pin.VERSION_PIN] + "\n"

    ran, _ = project.dvc("repro")
    assert {"prepare", "report", "calibrate"} < ran and "example" not in ran
    project.commit()
    assert "report.html" not in project.run("git", "ls-files")
    project.dvc("exp", "run", "--queue", "-n", "bins", "-S", "calibration.bins=4")
    project.dvc("exp", "run", "--run-all")
    assert "ece_after" in project.run("dvc", "metrics", "diff", "HEAD", "bins")

    project.run("dvc", "remote", "add", "--default", "storage", tmp_path / "remote")
    project.commit()
    project.run("dvc", "push")
    user.run("git", "clone", project.root, "a clone")
    clone = at(tmp_path / "a clone", user.bin)
    clone.run("dvc", "pull")
    assert clone.dvc("repro")[0] == set()
    clone.run("calitune", "predict", "models/bundle", "data/my images", "--out", "out.csv")
    with (clone.root / "out.csv").open() as file:
        assert len(list(csv.DictReader(file))) == 150

    (clone.root / "calitune-version.txt").write_text("0.0.1\n")
    assert "Run `calitune upgrade`" in clone.dvc("repro", fails=True)[1]


@pytest.mark.slow
def test_from_a_git_url_into_an_existing_repository(at, checkout, images, install, small, tmp_path):
    user = install(tmp_path / "environment", f"git+{checkout.root.as_uri()}")
    outer = at(tmp_path / "outer", user.bin)
    user.run("git", "init", outer.root)
    (outer.root / "notes.txt").write_text("staged, and not ours to commit")
    outer.run("git", "add", "notes.txt")
    data = ["--data", images, "--table", "labels.csv"]
    outer.run("calitune", "init", "vision/a model", *data, *small)
    assert outer.run("git", "status", "--porcelain") == "A  notes.txt\n"

    project = at(outer.root / "vision/a model", user.bin)
    assert project.dvc("repro", "prepare")[0] == {"prepare"}
    assert sum(project.json("data/prepared/census.json")["counts"]["train"]) == 90
    assert project.bytes("calitune-version.txt").decode() == pin.pins()[pin.VERSION_PIN] + "\n"
    assert b"# seeds training" in project.bytes("params.yaml")
    assert [path.name for path in project.root.rglob("*.py")] == []


@pytest.mark.parametrize(
    ("existing", "arguments", "message"),
    [
        ("params.yaml", [], "never overwrites"),
        ("dvc.yaml", [], "never overwrites"),
        ("notes.txt", ["--table", "nothing.csv"], "nothing.csv"),
        ("notes.txt", ["--data", "nowhere"], "does not exist"),
        ("data/cat/1.png", ["--data", "data"], "would write into your images"),
        ("notes.txt", ["-S", "data.fitt=pad"], "Did you mean fit?"),
    ],
)
def test_a_refusal_leaves_the_folder_as_it_was(at, images, tmp_path, existing, arguments, message):
    (tmp_path / existing).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / existing).write_text("mine")
    assert message in at(tmp_path).run(
        "calitune", "init", ".", "--data", images, *arguments, fails=True
    )
    assert [p for p in tmp_path.rglob("*") if p.is_file()] == [tmp_path / existing]
    assert (tmp_path / existing).read_text() == "mine"


@pytest.mark.parametrize("config", ["config", "config.local"])
def test_a_remote_of_the_users_that_is_named_images_stays(images, tmp_path, config):
    mine = "['remote \"images\"']\n    url = /mnt/mine\n"
    (tmp_path / ".dvc").mkdir()
    (tmp_path / ".dvc" / config).write_text(mine)
    create_project(tmp_path, images, None, ["data.image_size=32", "model.weights=random"])
    assert mine in (tmp_path / ".dvc" / config).read_text()
    assert yaml.safe_load((tmp_path / "params.yaml").read_text())["data"]["source"] == str(images)


def test_a_broken_link_is_named_before_dvc_meets_it(tmp_path):
    (tmp_path / "images/cat").mkdir(parents=True)
    (tmp_path / "images/cat/1.png").symlink_to("gone.png")
    with pytest.raises(CalituneError, match=r"cat/1\.png -> gone\.png"):
        create_project(tmp_path / "project", tmp_path / "images", None, [])
    assert not (tmp_path / "project").exists()
