"""A stage in the copy of a project in which DVC runs a temporary or queued experiment."""

import pytest
from PIL import Image

from calitune.core import paths
from calitune.core.errors import CalituneError
from calitune.core.workspace import Workspace
from calitune.dataset.sources.unlabelled import complete_own_folder
from calitune.pipeline.params import Params
from calitune.pipeline.stage import call_stage


def test_it_stops_rather_than_go_on_without_the_unlabelled_images(tmp_path, monkeypatch):
    project, copy, calls = tmp_path / "project", tmp_path / "copy", []
    for root in (project, copy):
        (root / paths.UNLABELLED).mkdir(parents=True)
    monkeypatch.chdir(copy)
    monkeypatch.setenv("DVC_ROOT", str(project))

    def run():
        call_stage(lambda *given: calls.append(given), Params(), Workspace(), [])

    run()
    Image.new("RGB", (8, 8)).save(project / paths.UNLABELLED / "1.png")
    with pytest.raises(CalituneError, match="dvc repro prepare"):
        run()
    complete_own_folder(project)
    run()
    assert len(calls) == 2
