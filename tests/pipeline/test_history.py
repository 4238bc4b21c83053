"""The warning about images that a committed run had."""

import numpy as np
import pandas as pd
import pytest

from calitune.core import paths
from calitune.core.dataset import SPLITS
from calitune.core.split import Split
from calitune.core.tables import write_table
from calitune.core.workspace import Workspace
from calitune.pipeline.history import missing_images
from calitune.project.settings import with_attributes


@pytest.fixture
def project(at, tmp_path, monkeypatch):
    """A repository, in which the run that is being made has the pictures 0 to 4."""
    rows = pd.DataFrame({"id": list("01234"), "content": [f"p{n:012}" for n in range(5)]})
    split = Split(np.zeros((5, 1, 1, 3), np.uint8), np.zeros(5, int), rows)
    monkeypatch.setattr(
        Workspace, "split", lambda _, n: split if n == SPLITS[0] else split.take(np.arange(0))
    )
    monkeypatch.chdir(tmp_path)
    at(tmp_path).run("git", "init", "--initial-branch=main")
    (tmp_path / ".gitattributes").write_text(with_attributes(""))
    return at(tmp_path)


def commit(project, pictures, nll=0.5):
    table = pd.DataFrame({"picture": [f"p{n:012}" for n in pictures], "label": "cat", "nll": nll})
    write_table(project.root / paths.IMAGES, [table])
    project.commit()


def test_only_images_that_are_gone_are_counted(project):
    assert missing_images(Workspace()) == ""
    commit(project, range(3))
    assert missing_images(Workspace()) == ""
    commit(project, range(2, 8))
    assert "3 labelled images that the run of HEAD had" in missing_images(Workspace())
    assert missing_images(Workspace(is_project=False)) == ""


def test_a_merge_brings_the_other_sides_images_and_makes_evaluate_run_again(project):
    commit(project, range(5))
    project.run("git", "switch", "-c", "more")
    commit(project, range(7), nll=0.4)
    project.run("git", "switch", "main")
    commit(project, range(5), nll=0.3)
    ours = project.bytes(paths.IMAGES)
    project.run("git", "merge", "--no-commit", "more")
    assert project.bytes(paths.IMAGES) != ours
    assert "2 of 'cat'" in missing_images(Workspace())
    commit(project, range(5), nll=0.3)
    assert "2 of 'cat'" in missing_images(Workspace())
