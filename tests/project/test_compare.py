"""`calitune compare` on real git and DVC, with simulated logits in place of training."""

import json
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

from calitune.cli.main import app
from calitune.core import paths
from calitune.core.card import Cost
from calitune.core.errors import CalituneError
from calitune.core.files import write_json, write_text
from calitune.core.tables import write_table
from calitune.evaluation.run import evaluate_run
from calitune.project.standings_text import WIDTH
from calitune.reporting import metric_files
from tests.evaluation.simulated import QUICK, fitted, softmax_model
from tests.evaluation.test_ranking import judged, known
from tests.pipeline.conftest import Project

pytestmark = pytest.mark.slow

HOSTILE = "[red]\x1b[2J" + "long " * 40
OUTS = [
    path.as_posix()
    for regime in paths.REGIMES
    for path in (paths.logits(regime, "val"), paths.calibration(regime), paths.cost(regime))
]
STAGE = {
    "cmd": "exit 1",
    "params": ["finetune", "note"],
    "outs": [
        *OUTS,
        *({f"metrics/{name}": {"cache": False}} for name in ("details.json", "images.csv")),
    ],
    "metrics": [{"metrics/summary.json": {"cache": False}}],
}


def simulate(root, epochs, noise, rows=200, note="plain", probe_seconds=1):
    """What a run leaves. The probe's logits have a noise of 2, and an epoch takes a second."""
    rng, noises = np.random.default_rng(1), {"probe": 2, "finetune": noise}
    errors = rng.normal(size=(rows, 4))
    val, test = (
        {name: replace(split, logits=split.logits + n * errors) for name, n in noises.items()}
        for split in (known(softmax_model(seed, 300)).take(np.arange(rows)) for seed in (0, 1))
    )
    calibrations = {name: fitted(split, name) for name, split in val.items()}
    evaluation, _ = evaluate_run(calibrations, val, test, QUICK)
    for name, seconds in {"probe": probe_seconds, "finetune": epochs}.items():
        val[name].save(root / paths.logits(name, "val"))
        calibrations[name].save(root / paths.calibration(name))
        Cost(seconds=seconds).save(root / paths.cost(name))
    write_table(root / paths.IMAGES, [judged(val[evaluation.bundled])])
    write_json(root / paths.SUMMARY, metric_files.summary(evaluation))
    write_text(root / paths.DETAILS, metric_files.details_json(evaluation))
    write_text(root / paths.PARAMS, yaml.dump({"finetune": {"epochs": epochs}, "note": note}))


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """In a repository's subfolder: a commit that has not run, one that has, and experiments."""
    top = tmp_path_factory.mktemp("swept")
    project = Project(top / "my model")
    write_text(project.root / "dvc.yaml", yaml.dump({"stages": {"train": STAGE}}))
    write_text(project.root / paths.PARAMS, yaml.dump({"finetune": {"epochs": 3}, "note": "plain"}))
    Project(top).run("git", "init")
    project.run("dvc", "init", "--subdir")
    project.commit()
    simulate(project.root, epochs=3, noise=5)
    project.run("dvc", "commit", "--force")
    project.commit()
    experiments = {
        "none": {"epochs": 0, "noise": 2, "probe_seconds": 30},  # on a busy machine
        "short": {"epochs": 5, "noise": 0.5, "note": HOSTILE},
        "long": {"epochs": 50, "noise": 0},
        "more": {"epochs": 3, "noise": 0.5, "rows": 300},
    }
    for name, settings in experiments.items():
        simulate(project.root, **settings)
        project.run("dvc", "exp", "save", "--name", name)
    project.run("dvc", "exp", "run", "--queue", "--name", "waiting", "-S", "finetune.epochs=7")
    return project


@pytest.fixture
def project(swept, tmp_path):
    """A copy of `swept` to change."""
    return Project(shutil.copytree(swept.root.parent, tmp_path / "top") / swept.root.name)


@pytest.fixture
def compare(monkeypatch):
    def compare(project, *arguments):
        monkeypatch.chdir(project.root)
        printed = CliRunner().invoke(app, ["compare", *arguments], catch_exceptions=False).stdout
        if "--json" in arguments:
            return {run["name"]: run for run in json.loads(printed)}
        return printed

    return compare


def test_each_experiment_gets_a_verdict_and_the_best_is_named(swept, compare):
    before = swept.run("git", "status", "--porcelain"), swept.run("git", "for-each-ref")
    runs = compare(swept, "--json")
    assert {name: run["verdict"] for name, run in runs.items()} == {
        "HEAD": None,
        "none": "the same",
        "short": "better",
        "long": "better",
        "more": "better",
        "waiting": "not comparable",
    }
    exact = softmax_model(0, 300).take(np.arange(200))
    assert runs["long"]["nll"] == pytest.approx(fitted(exact).val_nll, abs=1e-5)
    assert runs["none"]["nll"] == runs["HEAD"]["nll"] and runs["HEAD"]["ships"] == "probe"
    assert [runs["more"][key] for key in ("images", "added", "removed")] == [200, 100, 0]
    assert "queued" in runs["waiting"]["reason"]
    assert runs["waiting"]["params"] == {"finetune.epochs": 7, "note": "plain"}
    chosen = [run["command"] for run in runs.values() if run["recommended"]]
    assert shlex.split(*chosen)[:5] == ["dvc", "exp", "run", "-S", "finetune.epochs=50"]
    assert runs["long"]["nll"] < runs["short"]["nll"]
    assert "test" not in runs["HEAD"]
    assert (swept.run("git", "status", "--porcelain"), swept.run("git", "for-each-ref")) == before


def test_the_table_fits_and_users_text_stays_text(swept, compare):
    printed = compare(swept, "short", "--held-out")
    assert max(map(len, printed.splitlines()[:-1])) <= WIDTH  # a command must stay on one line
    assert "[red]\\u001b[2J" in printed and "\x1b" not in printed
    assert "held out" in printed and printed.splitlines()[-1].startswith("  dvc exp run -S ")


def test_the_verdict_comes_first_and_one_model_is_the_same(swept):
    printed = swept.run("calitune", "compare", "none", PYTHONPROFILEIMPORTTIME="1")
    first = next(line for line in printed.splitlines() if not line.startswith("import time"))
    assert first == "none against HEAD: the same, on the 200 images that both validated."
    assert "the probe ships" in printed and "Recommended: HEAD" in printed
    assert "held out" not in printed
    assert "torch" not in {line.split()[-1] for line in printed.splitlines() if "|" in line}


def test_commits_the_workspace_and_unknown_names(swept, compare, tmp_path):
    runs = compare(swept, "HEAD~1", "workspace", "--json")
    assert runs["HEAD~1"]["reason"] == "it has no results" and runs["HEAD~1"]["nll"] is None
    assert (runs["workspace"]["images"], runs["workspace"]["added"]) == (200, 100)
    with pytest.raises(CalituneError, match="'nothing' is no experiment or commit"):
        compare(swept, "nothing")
    with pytest.raises(CalituneError, match="no project here"):
        compare(Project(tmp_path))


def test_without_a_baseline_the_experiments_of_any_commit_are_still_ranked(project, compare):
    project.run("git", "checkout", "--force", "HEAD~1")
    assert "no experiments" in project.run("calitune", "compare")
    runs = compare(project, "none", "long", "--json")
    assert "dvc repro" in runs["HEAD"]["reason"]
    assert runs["long"]["verdict"] == "not comparable" and runs["long"]["recommended"]


def test_an_edit_that_has_not_run_is_not_credited(project, compare):
    simulate(project.root, epochs=3, noise=5)
    project.set("finetune.epochs=99")
    run = compare(project, "workspace", "--json")["workspace"]
    assert run["stale"] and 99 not in run["params"].values()
    write_table(project.root / paths.IMAGES, [judged(known(softmax_model(0, 200)))])
    assert "dvc repro" in compare(project, "workspace", "--json")["workspace"]["reason"]


def test_a_verdict_needs_only_git_and_nothing_is_fetched(project, compare, tmp_path):
    (project.root / ".dvc/cache").rename(tmp_path / "remote")
    project.run("dvc", "remote", "add", "--default", "--local", "store", tmp_path / "remote")
    run = compare(project, "long", "--json")["long"]
    assert (run["verdict"], run["images"], run["seconds"]) == ("better", 200, None)

    project.run("git", "checkout", "--force", "HEAD")
    project.run("git", "rm", paths.IMAGES)  # which no earlier release wrote
    project.run("git", "commit", "-m", "As an earlier release")
    runs = compare(project, "long", "--json")
    assert "`dvc pull`" in runs["HEAD"]["reason"] and runs["long"]["nll"] < runs["HEAD"]["nll"]
