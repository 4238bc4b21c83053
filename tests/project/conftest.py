"""Projects that `init` made and in which no stage has run, so that they cost a second each."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from calitune.project.init import create_project

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@localhost")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))


@pytest.fixture(scope="session")
def run():
    def run(folder, *command):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="session")
def write_pictures():
    def write_pictures(folder):
        for shade in range(8):
            (folder / "ab"[shade % 2]).mkdir(parents=True, exist_ok=True)
            Image.new("L", (8, 8), 30 * shade).save(folder / "ab"[shade % 2] / f"{shade}.png")
        return folder

    return write_pictures


@pytest.fixture(scope="session")
def _project(tmp_path_factory, write_pictures):
    folder = tmp_path_factory.mktemp("project")
    create_project(folder, write_pictures(folder / "data/images"), None, [])
    return folder


@pytest.fixture
def project(_project, tmp_path):
    """A project with its images inside it, to change."""
    return Path(shutil.copytree(_project, tmp_path / "project"))
