"""The commands that advise, on a finished run."""

import json
import shlex

import pytest
from typer.testing import CliRunner

from calitune.cli.main import app
from calitune.pipeline.params import load_params

pytestmark = pytest.mark.slow


@pytest.fixture
def calitune(finished, monkeypatch):
    monkeypatch.chdir(finished.root)
    return lambda *arguments: CliRunner().invoke(
        app, [*map(str, arguments)], catch_exceptions=False
    )


def test_inspect_shows_what_the_overrides_do(calitune):
    settings = ["base_lr=1", "decay=0.3", "freeze_stages=1", "bn_policy=frozen"]
    arguments = [part for s in settings for part in ("-S", f"finetune.{s}")]
    result = json.loads(calitune("inspect", "--json", *arguments).stdout)
    assert result["optimizer_matches"]
    assert [r for s in result["stages"] for r in s["rates"]] == pytest.approx(
        [0.0081, 0.027, 0.09, 0.3, 1]
    )
    modes = {mode for stage in result["stages"] for mode in stage["norms"].values()}
    assert modes == {"BatchNorm, statistics frozen, scale and shift frozen"}
    assert "0.0081" in calitune("inspect", *arguments).stdout


def test_plan_gives_a_line_that_the_schema_accepts(calitune, finished):
    plan = json.loads(calitune("plan", "--json").stdout)
    assert plan["strategy"] == "scratch" and plan["domain"] in ("near", "far")
    assert 0 < plan["training_seconds"] < plan["total_seconds"]
    words = shlex.split(plan["command"])
    assert words[:3] == ["dvc", "exp", "run"]
    assert load_params(finished.root / "params.yaml", words[4::2]).model.weights == "random"
    assert "-S finetune.epochs=0" in calitune("plan", "--minutes", 0.0001).stdout


def test_init_with_a_budget_commits_plain_values_and_keeps_the_comments(
    calitune, images, small, tmp_path, at
):
    kept = [word for setting in small[1::2] if "epochs" not in setting for word in ("-S", setting)]
    said = calitune("init", tmp_path, "--data", images, "--minutes", 60, *kept).stdout
    params = load_params(tmp_path / "params.yaml")
    assert params.finetune.epochs > 3 and f"finetune.epochs={params.finetune.epochs}" in said
    assert (params.model.backbone, params.data.image_size) == ("timm:test_resnet", 32)
    assert at(tmp_path).run("git", "status", "--porcelain") == ""
    assert "# passes over the training images" in (tmp_path / "params.yaml").read_text()


def test_lr_range_finds_where_training_breaks(calitune, tmp_path):
    result = json.loads(calitune("lr-range", "--json", "--chart", tmp_path / "a.png").stdout)
    assert [stage["name"] for stage in result["stages"]][::5] == ["stem", "head"]
    head = result["stages"][-1]
    assert head["diverges_at"] == head["rates"][-1] > 1e-3
    assert head["losses"][-1] > 1.5 * min(head["losses"])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_learning_curve_measures_three_regimes_at_each_size(calitune, tmp_path):
    model = ["-S", "model.backbone=timm:resnet18.a1_in1k", "-S", "model.weights=pretrained"]
    options = ["--size", 12, "--size", 48, "-S", "finetune.epochs=1", "--chart", tmp_path / "a.svg"]
    result = json.loads(calitune("learning-curve", "--json", *model, *options).stdout)
    measured = [(p["images"], p["regime"], p["cost"]["images_seen"]) for p in result["points"]]
    assert measured == [(n, r, n) for n in (12, 48) for r in ("probe", "finetune", "scratch")]
    assert result["scratch_catches_up_at"] is None
    assert "training images" in (tmp_path / "a.svg").read_text()
