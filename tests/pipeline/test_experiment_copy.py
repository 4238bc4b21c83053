"""A stage in the copy of a project in which DVC runs a temporary or queued experiment."""

import pytest
from PIL import Image

from calitune.core import paths
from calitune.dataset.sources.unlabelled import complete_own_folder
from calitune.pipeline.stage import run_stage


def test_a_stage_stops_rather_than_go_on_without_the_unlabelled_images(tmp_path, monkeypatch):
    project, copy, calls = tmp_path / "project", tmp_path / "copy", []
    for root in (project, copy):
        (root / paths.UNLABELLED).mkdir(parents=True)
    (copy / paths.PARAMS).write_text("seed: 0")
    monkeypatch.chdir(copy)
    monkeypatch.setenv("DVC_ROOT", str(project))

    def run():
        run_stage(lambda *given: calls.append(given))

    run()
    Image.new("RGB", (8, 8)).save(project / paths.UNLABELLED / "1.png")
    with pytest.raises(SystemExit, match="dvc repro prepare"):
        run()
    complete_own_folder(project)
    run()
    assert len(calls) == 2
