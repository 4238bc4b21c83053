"""Commands under a locale that is not UTF-8, as on Windows, where file names are still Unicode."""

import json
import shutil

import numpy as np
import pytest
import yaml

pytestmark = pytest.mark.slow


@pytest.fixture
def windows(at, tmp_path):
    """Variables under which text files and pipes default to ASCII, and output to Windows-1252."""
    (tmp_path / "hook").mkdir()
    (tmp_path / "hook/sitecustomize.py").write_text(
        "import locale\nlocale.setlocale(locale.LC_CTYPE, 'C')\n"
    )
    path = f"{tmp_path / 'hook'}:{at(tmp_path).environment()['PYTHONPATH']}"
    return {
        "PYTHONPATH": path,
        "LC_ALL": "C.UTF-8",
        "PYTHONUTF8": "0",
        "PYTHONIOENCODING": "cp1252",
    }


@pytest.mark.parametrize("folder", ["p/Prüfbilder", "Prüfbilder"], ids=["inside", "outside"])
def test_images_may_have_any_name(at, images, small, windows, tmp_path, folder):
    source = shutil.copytree(images, tmp_path / folder, ignore=shutil.ignore_patterns("*.csv"))
    (source / "one").rename(source / "傷")
    files = [path.relative_to(source) for path in source.glob("*/*")]
    rows = "".join(f"{file},{file.parent}\n" for file in files)
    (source / "Prüfung.csv").write_text(f"path,label\n{rows}", encoding="utf-8")
    options = [*small, "--table", "Prüfung.csv", "-S", "data.label_separator=|"]
    at(tmp_path).run("calitune", "init", "p", "--data", folder, *options, **windows)
    project = at(tmp_path / "p")
    assert yaml.safe_load(project.bytes("params.yaml"))["data"]["label_separator"] == "|"
    assert "傷" in project.dvc("repro", "--quiet", "prepare", **windows)[1]


def test_json_in_a_file_is_utf_8(at, windows, tmp_path):
    labels, classes = np.arange(60) % 2, ["geprüft", "傷"]
    logits = np.random.default_rng(0).normal(size=(60, 2)) + np.eye(2)[labels]
    np.savez(tmp_path / "val.npz", logits=logits, labels=labels, classes=classes)
    at(tmp_path).run("sh", "-c", "calitune calibrate val.npz --json > out.json", **windows)
    assert json.loads((tmp_path / "out.json").read_text(encoding="utf-8"))["classes"] == classes
