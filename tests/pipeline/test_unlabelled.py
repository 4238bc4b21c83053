"""Unlabelled images in a project, through the commands and real DVC."""

from pathlib import Path

import pandas as pd
import pytest
from PIL import Image, ImageOps

pytestmark = pytest.mark.slow


def test_images_in_the_projects_own_folder_reach_dvc_and_experiments_but_not_git(
    at, images, small, tmp_path
):
    at(tmp_path).run(
        "calitune", "init", "project", "--data", images, "--table", "labels.csv", *small
    )
    project = at(tmp_path / "project")
    project.dvc("repro", "prepare")  # the run cache now holds the result without them
    project.commit()
    at(tmp_path).run("git", "clone", "project", "clone")

    for folder in (project, at(tmp_path / "clone")):
        for path in sorted(images.glob("one/*.png"))[:7]:
            ImageOps.invert(Image.open(path)).save(folder.root / "data/unlabelled" / path.name)
        assert folder.run("git", "status", "--porcelain") == ""
        assert "7 images may be learnt from" in folder.dvc("repro", "prepare")[1]
    assert project.dvc("repro", "prepare")[0] == set()
    assert "7 images may be learnt from" in project.dvc("exp", "run", "--temp", "prepare")[1]


def test_from_no_labels_to_a_bundle(at, images, small, tmp_path):
    at(tmp_path).run("calitune", "init", "project", "--unlabelled", images, *small)
    project = at(tmp_path / "project")
    assert "`calitune label`" in project.dvc("repro", fails=True)[1]

    project.run("calitune", "next", "--count", "50", "--out", "batch.csv")
    table = pd.read_csv(project.root / "batch.csv")
    table["new_label"] = [Path(path).parent.name for path in table["path"]]
    table.loc[0, "new_label"] = "seen once"  # a chosen image
    table.to_csv(project.root / "batch.csv", index=False)
    project.run("calitune", "label", "--from", "batch.csv")
    project.dvc("repro")

    assert project.json("models/bundle/bundle.json")["classes"] == [
        "=two",
        "one",
        "seen once",
        "zero",
    ]
    held_out = project.json("metrics/summary.json")["held_out"]["images"]
    judged = pd.read_csv(project.root / "data/predictions.csv")
    assert (judged["split"] == "val").sum() == 20 - held_out
    assert len(pd.read_csv(project.root / "data/audit/suspects.csv")) == 50 - held_out
