"""Real git and DVC projects, on a few images and a tiny backbone."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from ruamel.yaml import YAML
from sklearn.datasets import load_digits

from calitune.params import apply_overrides

REPOSITORY = Path(__file__).parents[2]
SMALL = [
    "data.image_size=32",
    "model.backbone=timm:test_resnet",
    "model.weights=random",
    "finetune.epochs=3",
    "finetune.batch_size=16",
    "calibration.resamples=100",
]


@dataclass
class Project:
    root: Path
    bin: Path = Path(sys.executable).parent

    def environment(self):
        identity = {
            f"GIT_{role}_{key}": value
            for role in ("AUTHOR", "COMMITTER")
            for key, value in {"NAME": "test", "EMAIL": "test@localhost"}.items()
        }
        path = os.pathsep.join(
            map(str, [self.bin, Path(sys.executable).parent, os.environ["PATH"]])
        )
        return os.environ | identity | {"PATH": path, "COLUMNS": "200"}

    def run(self, *command, fails=False, **variables):
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.root,
            env=self.environment() | variables,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=600,
        )
        assert bool(done.returncode) == fails, done.stdout
        assert "Traceback" not in done.stdout, done.stdout
        return done.stdout

    def dvc(self, *arguments, **options):
        """The names of the stages that ran, and the output."""
        output = self.run("dvc", *arguments, **options)
        ran = [line.split("'")[1] for line in output.splitlines() if "Running stage '" in line]
        return set(ran), output

    def set(self, *overrides):
        yaml, path = YAML(), self.root / "params.yaml"
        yaml.dump(apply_overrides(yaml.load(path), overrides), path)

    def json(self, name):
        return json.loads((self.root / name).read_bytes())

    def bytes(self, name):
        return (self.root / name).read_bytes()

    def commit(self):
        self.run("git", "add", "-A")
        self.run("git", "commit", "-m", "Record a run")


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Three digits as class folders, with a table that splits them."""
    folder = tmp_path_factory.mktemp("images") / "my images"
    digits = load_digits(n_class=3)
    table = ["path,label,split"]
    for row in range(150):
        label = ["zero", "one", "=two"][digits.target[row]]
        (folder / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(digits.images[row] * 15)).save(folder / label / f"{row}.png")
        table.append(f"{label}/{row}.png,{label},{['train', 'val', 'test'][max(0, row // 30 - 2)]}")
    (folder / "labels.csv").write_text("\n".join(table))
    return folder


def copy_source(target):
    for name in ("calitune", "stages", "weights", ".github"):
        ignore = shutil.ignore_patterns("__pycache__", "*.safetensors", "*.pth")
        shutil.copytree(REPOSITORY / name, target / name, ignore=ignore)
    names = ["dvc.yaml", "params.yaml", "pyproject.toml", "README.md", "LICENSE"]
    for name in [*names, ".gitignore", ".gitattributes", ".dvcignore"]:
        shutil.copy(REPOSITORY / name, target)
    project = Project(target)
    project.run("git", "init")
    return project


@pytest.fixture
def checkout(tmp_path):
    """A committed copy of this repository's source, in which nothing has run."""
    project = copy_source(tmp_path / "checkout")
    project.commit()
    return project


@pytest.fixture(scope="session")
def finished(tmp_path_factory, images):
    """This repository's own pipeline, run once and committed. Tests must not change it."""
    project = copy_source(tmp_path_factory.mktemp("finished"))
    project.run("dvc", "init")
    project.set(*SMALL, f"data.source={images}", "data.table=labels.csv")
    project.ran, project.output = project.dvc("repro")
    project.commit()
    return project


@pytest.fixture
def project(finished, tmp_path):
    """A copy of `finished` to change."""
    return Project(Path(shutil.copytree(finished.root, tmp_path / "project")))


@pytest.fixture
def at():
    """Run commands in any folder."""
    return Project


@pytest.fixture
def small():
    return [part for override in SMALL for part in ("-S", override)]
