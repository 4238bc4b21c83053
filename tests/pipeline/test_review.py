"""The review workflow's own commands, on the fresh clone of a merge that GitHub would give them."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from markdown_it import MarkdownIt

from tests.evaluation.simulated import softmax_model, two_classes
from tests.evaluation.test_ranking import judge, judged, known, run_on

GITHUB = Path(__file__).parents[2] / ".github"
WORKFLOW = GITHUB / "workflows/review.yml"
STEPS = yaml.safe_load(WORKFLOW.read_text())["jobs"]["metrics"]["steps"]
NOTE = "<img src=x> [a](b) @all $(touch ran) a|b _c_ #12 https://example.com ``d`"
PIPELINE = """
stages:
  train:
    cmd: grep rate params.yaml > model.txt
    deps: [weights]
    params: [rate, note]
    outs: [model.txt]
  score:
    cmd: sh score.sh
    deps: [model.txt, score.sh]
    metrics:
      - summary.yaml: {cache: false}
"""


def shell(folder, commands, **variables):
    environment = os.environ | variables
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    environment["DVC_NO_ANALYTICS"] = "1"
    for role in ("AUTHOR", "COMMITTER"):
        environment |= {f"GIT_{role}_NAME": "Test", f"GIT_{role}_EMAIL": "test@example.com"}
    done = subprocess.run(
        ["bash", "-ec", commands], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("origin")
    shutil.copytree(GITHUB, folder / ".github")
    (folder / "dvc.yaml").write_text(PIPELINE)
    (folder / "params.yaml").write_text("rate: 0.25\nnote: plain\n")
    (folder / "score.sh").write_text("sed s/rate/accuracy/ model.txt > summary.yaml\n")
    shell(
        folder,
        r"""
        git init -qb main; dvc init -q; dvc config core.check_update false
        mkdir weights; echo one > weights/mine.bin; dvc add -q weights/mine.bin
        dvc repro -q; git add .; git commit -qm base

        git checkout -qb edited main
        echo '# edited' >> score.sh
        printf 'rate: 0.25\nnote: "%s"\n' "$NOTE" > params.yaml
        git commit -qam edits

        git checkout -qb half-run main
        printf 'rate: 0.75\nnote: plain\n' > params.yaml; dvc repro -q train; git commit -qam half

        git checkout -qb rerun
        dvc repro -q; git commit -qam rerun

        git checkout -qb new-weights main; dvc checkout -q
        echo two > weights/mine.bin; dvc add -q weights/mine.bin; git commit -qam weights

        git checkout -qb new-weights-rerun
        dvc repro -q; git commit -qam rerun
        git checkout -q main
        """,
        NOTE=NOTE,
    )
    return folder


def review(origin, branch, tmp_path):
    shell(tmp_path, f"git clone -q '{origin}' clone; git -C clone merge -q --no-ff origin/{branch}")
    (step,) = (step for step in STEPS if step.get("name") == "Compare with the base branch")
    summary = tmp_path / "summary.md"
    clone = tmp_path / "clone"
    shell(clone, step["run"], RUNNER_TEMP=str(tmp_path), GITHUB_STEP_SUMMARY=str(summary))
    assert not (clone / "model.txt").exists() and not (clone / "ran").exists()
    assert summary.read_text() == (tmp_path / "review.md").read_text()
    return summary.read_text()


@pytest.mark.slow
def test_a_branch_that_reran_shows_both_diffs(origin, tmp_path):
    text = review(origin, "rerun", tmp_path)
    assert text.startswith("**No verdict:**") and "The committed metrics are up to date." in text
    assert "| accuracy | 0.25 | 0.75 | 0.5 |" in text
    assert "| rate | 0.25 | 0.75 |" in text


@pytest.mark.slow
def test_changed_parameters_and_code_are_stale_and_stay_text(origin, tmp_path):
    text = review(origin, "edited", tmp_path)
    assert "metrics are stale.**" in text and "- train: note\n- score: `score.sh`" in text
    assert "### Metrics\n\nNo change." in text
    # GitHub makes no link, mention or reference inside a code span.
    tokens = MarkdownIt().enable("table").parse(text)
    pieces = [piece for token in tokens for piece in token.children or []]
    assert [piece.type for piece in pieces if piece.content == NOTE] == ["code_inline"]


@pytest.mark.slow
def test_absent_weights_are_stale_only_when_replaced_without_a_run(origin, tmp_path_factory):
    replaced = review(origin, "new-weights", tmp_path_factory.mktemp("replaced"))
    assert "- train: weights" in replaced
    rerun = review(origin, "new-weights-rerun", tmp_path_factory.mktemp("rerun"))
    assert "The committed metrics are up to date." in rerun


@pytest.mark.slow
def test_the_review_says_when_the_sides_were_judged_on_different_images(tmp_path):
    def write(accuracy, *held_out):
        recorded = dict(zip(("images", "digest"), held_out, strict=False))
        shipped = {"val": {"nll_after": round(1 - accuracy, 1)}}
        summary = {"accuracy": accuracy, "held_out": recorded, "shipped": shipped}
        (tmp_path / "metrics/summary.json").write_text(json.dumps(summary))

    def said():
        shell(tmp_path, f"python '{GITHUB}/review.py' main > review.md")
        return (tmp_path / "review.md").read_text()

    (tmp_path / "metrics").mkdir()
    (tmp_path / "dvc.yaml").write_text("metrics: [metrics/summary.json]")
    write(0.8, 20, "content-1e5")
    shell(tmp_path, "git init -qb main; dvc init -q; git add .; git commit -qm base")
    write(0.9, 20, "content-1e5")
    text = said()
    assert "judged" not in text
    assert text.index("shipped.val.nll_after") < text.index("accuracy")
    write(0.9, 41, "content-2e5")
    assert "on different held-out images or labels (20 before, 41 after).**" in said()
    for held_out in ([], [20, "pictures-1e5"]):
        write(0.9, *held_out)
        assert "One side does not record its held-out images" in said()


@pytest.mark.slow
def test_a_pipeline_that_ran_halfway_is_stale(origin, tmp_path):
    text = review(origin, "half-run", tmp_path)
    assert (
        "metrics are stale.**" in text and "- score: `model.txt`" in text and "- train" not in text
    )


@pytest.mark.skipif(not shutil.which("jq"), reason="the stand-in for gh needs jq")
@pytest.mark.parametrize(
    ("posted", "request_line"),
    [(0, "POST repos/a/b/issues/7/comments"), (2, "PATCH repos/a/b/issues/comments/3")],
)
def test_only_our_own_comment_is_edited(tmp_path, posted, request_line):
    (step,) = (step for step in STEPS if step.get("name") == "Post the comparison")
    bot, mark = "github-actions[bot]", step["env"]["MARK"]
    written = [(bot, "Coverage"), ("someone", mark), *[(bot, f"{mark}\nOld")] * posted, (bot, "")]
    comments = [
        {"id": number, "user": {"login": login}, "body": body}
        for number, (login, body) in enumerate(written, start=1)
    ]
    (tmp_path / "comments.json").write_text(json.dumps(comments))
    (tmp_path / "review.md").write_text("New\n")
    gh = 'gh() { if [ "$4" = --jq ]; then jq "$5" comments.json; else echo "$4 $5" >> sent; fi; }'
    variables = {"GITHUB_REPOSITORY": "a/b", "NUMBER": "7", "RUNNER_TEMP": str(tmp_path)}
    shell(tmp_path, f"{gh}\n{step['run']}", MARK=mark, **variables)
    assert (tmp_path / "sent").read_text() == f"{request_line}\n"
    assert (tmp_path / "comment.md").read_text() == f"{mark}\nNew\n"


@pytest.mark.slow
def test_the_documented_ranking_fits_88_columns(tmp_path):
    """On this repository's own parameters and metrics, of which it shows too many by default."""
    docs = (GITHUB.parent / "docs/guides/experiments.md").read_text()
    [ranking] = re.findall(r"^dvc exp show (?:.*\\\n)*.*", docs, re.MULTILINE)
    shutil.copy(GITHUB.parent / "params.yaml", tmp_path)
    summary = json.loads((GITHUB.parent / "metrics/summary.json").read_bytes())
    summary["shipped"] = {"val": {"nll_after": 0.123456}, "test": {"nll_after": 0.2}}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    stage = {"cmd": "true", "params": ["finetune"]}
    pipeline = {"stages": {"train": stage}, "metrics": ["summary.json"]}
    (tmp_path / "dvc.yaml").write_text(yaml.safe_dump(pipeline))
    shell(
        tmp_path,
        f"""
        git init -qb main; dvc init -q; git add .; git commit -qm base
        dvc exp run -q -n longer-named -S finetune.base_lr=0.0003
        {ranking} > table.txt
        """,
    )
    table = (tmp_path / "table.txt").read_text()
    assert "longer-named" in table and "0.0003" in table and "shipped.val.nll_after" in table
    assert max(len(line.rstrip()) for line in table.splitlines()) <= 88 and "test." not in table


@pytest.mark.parametrize(
    "split", [softmax_model(0, 260), two_classes(0, 260, apart=3, group_size=4)]
)
@pytest.mark.parametrize(
    ("noises", "verdict", "words"),
    [
        ((9, 0), "better", "is better."),
        ((0, 9), "worse", "is worse."),
        ((0.2, 0.2), "cannot tell", "cannot tell"),
    ],
)
def test_the_comment_gives_the_verdict_of_compare(split, noises, verdict, words):
    script, rng = runpy.run_path(str(GITHUB / "review.py")), np.random.default_rng(1)
    old, new = (judged(run_on(known(split), rng, noise)) for noise in noises)
    old, new = old[:200], new[8:]

    def said(*tables):
        return script["verdict"](*(script["images_of"](t.to_csv(index=False)) for t in tables))

    text, (found, comparison) = said(old, new), judge(new, old)
    assert found == verdict and words in text.split("**")[1]
    assert "On the 192 images" in text and "60 labelled images were added, and 8 removed" in text
    low, high = map(float, re.search(r"probably from (\S+) to (\S+)\.", text).groups())
    assert (low, high) == pytest.approx(comparison.interval, abs=0.1 * (high - low))
    assert said(old, old).startswith("**The model is the same.**")
    assert said(old[:12], new).startswith("**No verdict:** the two sides share 4 ")


def test_no_expression_is_pasted_into_a_shell_command():
    assert not any("${{" in step.get("run", "") for step in STEPS)
