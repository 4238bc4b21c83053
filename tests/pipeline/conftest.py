"""Real git and DVC projects, on a few images and a tiny backbone."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock
from PIL import Image
from ruamel.yaml import YAML
from sklearn.datasets import load_digits

from calitune.pipeline.params import apply_overrides

REPOSITORY = Path(__file__).parents[2]
RELEASES = {"0.1.0": "d86056b", "0.2.0": "4ab5d0c", "0.3.0": "fe702c3"}
SMALL = [
    "data.image_size=32",
    "model.backbone=timm:test_resnet",
    "model.weights=random",
    "finetune.epochs=3",
    "finetune.batch_size=16",
    "calibration.resamples=100",
]


def stages_in(output):
    return {line.split("'")[1] for line in output.splitlines() if "Running stage '" in line}


@dataclass
class Project:
    root: Path
    bin: Path | None = None  # another installation of calitune than the one under test

    def environment(self):
        identity = {
            f"GIT_{role}_{key}": value
            for role in ("AUTHOR", "COMMITTER")
            for key, value in {"NAME": "test", "EMAIL": "test@localhost"}.items()
        }
        folders = filter(None, [self.bin, Path(sys.executable).parent, os.environ["PATH"]])
        return {
            **os.environ,
            **identity,
            "PATH": os.pathsep.join(map(str, folders)),
            "PYTHONPATH": "" if self.bin else str(REPOSITORY),
            "COLUMNS": "200",
        }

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
        return stages_in(output), output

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
def once(tmp_path_factory):
    """`once(name, build)` is a folder that `build` filled, once for all of xdist's workers."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def once(name, build):
        folder, done = shared / name, shared / f"{name}.done"
        with FileLock(shared / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                build(folder)
                done.touch()
        return folder

    return once


@pytest.fixture(scope="session")
def images(once):
    """Three digits as class folders, with a table that splits them."""
    return once("my images", write_images)


def write_images(folder):
    digits = load_digits(n_class=3)
    table = ["path,label,split"]
    for row in range(150):
        label = ["zero", "one", "=two"][digits.target[row]]
        (folder / label).mkdir(parents=True, exist_ok=True)
        # At the size that they train at, since releases enlarge small images in different ways.
        picture = Image.fromarray(np.uint8(digits.images[row] * 15))
        picture.resize((32, 32), Image.Resampling.BICUBIC).save(folder / label / f"{row}.png")
        table.append(f"{label}/{row}.png,{label},{['train', 'val', 'test'][max(0, row // 30 - 2)]}")
    (folder / "labels.csv").write_text("\n".join(table))


def copy_source(target):
    for name in ("calitune", "stages", "weights", "data/unlabelled", ".github"):
        ignore = shutil.ignore_patterns("__pycache__", "*.safetensors", "*.pth")
        shutil.copytree(REPOSITORY / name, target / name, ignore=ignore)
    names = ["dvc.yaml", "params.yaml", "corrections.csv", "pyproject.toml", "README.md", "LICENSE"]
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
def finished(once, images):
    """This repository's own pipeline, run once and committed. Tests must not change it."""

    def build(folder):
        project = copy_source(folder / "project")
        project.run("dvc", "init")
        project.set(*SMALL, f"data.source={images}", "data.table=labels.csv")
        (folder / "output.txt").write_text(project.run("dvc", "repro"))
        project.commit()

    folder = once("finished", build)
    project = Project(folder / "project")
    project.output = (folder / "output.txt").read_text()
    project.ran = stages_in(project.output)
    return project


@pytest.fixture
def project(finished, tmp_path):
    """A copy of `finished` to change."""
    return Project(Path(shutil.copytree(finished.root, tmp_path / "project")))


@pytest.fixture
def at():
    """Run commands in any folder."""
    return Project


@pytest.fixture(scope="session")
def small():
    return [part for override in SMALL for part in ("-S", override)]


@pytest.fixture(scope="session")
def install():
    """Put calitune into a new environment. The large dependencies are lent, not reinstalled."""

    def install(folder, requirement):
        venv.create(folder)
        user = Project(folder.parent, folder / "bin")
        [packages] = folder.glob("lib/*/site-packages")
        (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
        options = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
        user.run(*pip, "install", *options, requirement)
        found = user.run("python", "-c", "import calitune; print(calitune.__file__)")
        assert str(packages) in found
        return user

    return install


@pytest.fixture(scope="session", params=RELEASES)
def release(request):
    """The version of each release. A test narrows it by parametrizing it indirectly."""
    return request.param


@pytest.fixture(scope="session")
def released(once, release, images, install, small):
    """A project that the release made, ran and committed. Tests must not change it.

    Its commands run that release.
    """
    from tests.pipeline.uses import with_wrong_labels  # it imports torch

    commit = RELEASES[release]
    history = subprocess.run(["git", "cat-file", "-e", commit], cwd=REPOSITORY)
    if history.returncode:
        give_up = pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip
        give_up(f"git's history lacks the release {commit}. Run `git fetch --unshallow`.")

    def build(folder):
        Project(REPOSITORY).run("git", "archive", "--output", folder / "source.tar", commit)
        with tarfile.open(folder / "source.tar") as archive:
            archive.extractall(folder / "source", filter="data")
        user = install(folder / "environment", folder / "source")
        assert user.run("calitune", "--version") == f"{release}\n"
        source = shutil.copytree(images, folder / "images")
        with_wrong_labels(pd.read_csv(source / "labels.csv")).to_csv(
            source / "labels.csv", index=False
        )
        user.run("calitune", "init", "project", "--data", source, "--table", "labels.csv", *small)
        project = Project(folder / "project", user.bin)
        project.run("dvc", "repro")
        project.commit()

    folder = once(f"release-{release}", build)
    return Project(folder / "project", folder / "environment/bin")
