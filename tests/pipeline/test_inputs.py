"""A stage whose inputs change while it runs fails, so that DVC records nothing."""

import os
from pathlib import Path

import pytest

from calitune.core import paths
from calitune.core.errors import CalituneError
from calitune.pipeline.inputs import unchanged_inputs
from calitune.pipeline.params import load_params
from calitune.project import parameters, template


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths.PIPELINE.write_text(template.pipeline())
    paths.PARAMS.write_text("data: {source: images}")
    for name in ("images/cat/1.png", "data/unlabelled/2.png", "weights/a.pt", "corrections.csv"):
        add(name)


def add(name, text="content"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def setting(override):
    return lambda: parameters.write_values(paths.PARAMS, [override])


def during(stage, change):
    with unchanged_inputs(stage, load_params(paths.PARAMS)):
        change()


@pytest.mark.parametrize(
    ("stage", "change", "named"),
    [
        ("prepare", lambda: add("images/dog/3.png"), "images"),
        ("prepare", lambda: add("images/cat/1.png", "another picture"), "images"),
        ("prepare", lambda: Path("data/unlabelled/2.png").unlink(), "data/unlabelled"),
        ("prepare", lambda: add("corrections.csv", "CONTENT"), "corrections.csv"),
        ("prepare", setting("data.fit=pad"), "data.fit"),
        ("probe", setting("model.features=last"), "model.features"),
        ("probe", lambda: add("weights/a.pt", "other weights"), "weights"),
        ("finetune", setting("seed=1"), "seed"),
        ("report", setting("decision.coverage=0.8"), "decision.coverage"),
    ],
)
def test_a_change_of_an_input_is_named(stage, change, named):
    with pytest.raises(CalituneError, match=f"^{named} changed while {stage} ran.* again"):
        during(stage, change)


def test_what_dvc_would_not_count_as_a_change_stops_nothing():
    def changes():
        setting("finetune.epochs=1")()
        add("images/cat/.DS_Store")
        add("corrections.csv")  # as git rewrites it when an experiment is queued
        os.utime("corrections.csv", ns=(0, 0))

    during("prepare", changes)
    assert load_params(paths.PARAMS).finetune.epochs == 1
