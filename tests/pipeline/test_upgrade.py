"""`calitune upgrade` on a project that each release made, and the pin that asks for it."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image
from sklearn.datasets import load_digits

from calitune import CalituneError
from calitune.core.params import dotted
from calitune.migrations.projects import OLD_BEHAVIOUR
from calitune.pipeline.stage import stage_names
from calitune.project import pin, template
from calitune.project.upgrade import upgrade_project

pytestmark = pytest.mark.slow

TORCHRUN = "torchrun --standalone --nproc-per-node 1 -m stages.finetune"
OWN_STAGE = """\
  # For the lab's wiki
  count:
    cmd: wc -l data/prepared/manifest.csv > count.txt
    deps: [data/prepared/manifest.csv]
    outs: [count.txt]
"""
# What does not depend on the release that the project comes from is tested once.
one_release = pytest.mark.parametrize("release", ["0.1.0"], indirect=True)


@pytest.fixture
def old(released, at, tmp_path):
    """A copy of the released project, under today's calitune."""
    return at(shutil.copytree(released.root, tmp_path / "old"))


def edit(project, name, before, after):
    text = (project.root / name).read_text()
    assert before in text
    (project.root / name).write_text(text.replace(before, after, 1))


def assert_asks_for_an_upgrade(project, *command):
    [line] = project.run(*command, fails=True).splitlines()
    assert line.startswith("error: ") and "`calitune upgrade`" in line


def splits_of(project):
    lines = project.bytes("data/prepared/manifest.csv").splitlines()
    return [line.split(b",")[:3] for line in lines]


def test_an_edited_project_upgrades_and_runs_to_the_same_probe(old, release, released):
    edit(old, "dvc.yaml", "python -m stages.finetune", f"{TORCHRUN}  # our two GPUs")
    if release == "0.3.0":
        edit(old, "dvc.yaml", " weights,", " weights, notes.txt,")
    else:
        edit(old, "dvc.yaml", "      - weights\n", "      - weights\n      - notes.txt\n")
    edit(old, "dvc.yaml", "\n  report:\n", f"\n{OWN_STAGE}\n  report:\n")
    edit(old, "params.yaml", "  coverage: 0.9 ", "  # As the clinic asked\n  coverage: 0.8 ")
    (old.root / "notes.txt").write_text("an input of ours")
    old.commit()
    before = old.bytes("params.yaml").decode().splitlines()

    said = old.run("calitune", "upgrade")
    assert said.count("warning") == 2 and "set data.group_by to none" in said
    now = dotted(yaml.safe_load(old.bytes("params.yaml")))
    keys = "data.keep_shape", "model.pooling", "decision.max_missed"
    assert [now[key] for key in keys] == [False, "mean", "auto"]
    assert ("data.folds: 0" in said) == (release == "0.1.0")
    after = old.bytes("params.yaml").decode().splitlines()
    assert [line for line in after if line in before] == before
    pipeline = old.bytes("dvc.yaml").decode()
    assert OWN_STAGE in pipeline and "# our two GPUs" in pipeline
    assert TORCHRUN.replace("stages.", "calitune.stage ") in pipeline
    assert "notes.txt" in yaml.safe_load(pipeline)["stages"]["probe"]["deps"]
    assert old.run("calitune", "upgrade") == "The project is up to date.\n"

    old.commit()
    ran, _ = old.dvc("repro")
    assert ran == {*stage_names(), "count"} == set(yaml.safe_load(old.bytes("dvc.lock"))["stages"])
    assert splits_of(old) == splits_of(released)
    assert len({each.bytes("data/prepared/train/images.npy") for each in (old, released)}) == 1
    then, now = (project.json("metrics/summary.json")["probe"] for project in (released, old))
    assert now["temperature"] == pytest.approx(then["temperature"], rel=0.02)
    assert now["test"]["accuracy"] == then["test"]["accuracy"]
    old.commit()
    compared = old.run("calitune", "compare", "HEAD~2")  # the release's run, on the same images
    assert "images that both validated" in compared and "not comparable" not in compared
    assert "up to date" in old.run("python", ".github/review.py", "HEAD~2")


@pytest.mark.parametrize("own", [[], ["val"]], ids=["no splits", "train and val"])
def test_splits_that_the_release_made_stay_until_the_user_changes_over(
    old, release, released, images, tmp_path, own
):
    source = shutil.copytree(images, tmp_path / "images")
    table = (source / "labels.csv").read_text().replace(",test", ",train")
    (source / "labels.csv").write_text(table if own else table.replace(",split", ",other"))
    old.set(f"data.source={source}")

    def prepared(project):
        project.dvc("repro", "--force", "prepare")
        with np.load(old.root / "data/prepared/train/rows.npz") as rows:
            return splits_of(old), list(rows.get("folds", []))

    manifest, folds = prepared(replace(old, bin=released.bin))
    old.commit()
    said = old.run("calitune", "upgrade")
    assert ('data.split_by: "name"' in said) == (release != "0.3.0") and "group_by" in said
    old.set("data.group_by=none", *["data.folds=5"] * (release != "0.1.0"))  # as `auto` was then
    manifest_now, folds_now = prepared(old)
    assert manifest_now == manifest and folds in ([], folds_now)  # 0.1.0 had no folds
    old.set("data.split_by=picture", "data.held_out=stable")
    assert prepared(old)[0] != manifest


@pytest.mark.parametrize("release", ["0.3.0"], indirect=True)
def test_answers_and_an_open_batch_of_the_release_mean_the_same_after_an_upgrade(old, released):
    digits = load_digits(n_class=3)
    for row in range(150, 230):
        picture = Image.fromarray(np.uint8(digits.images[row] * 15))
        picture.save(old.root / f"data/unlabelled/{digits.target[row]}-{row}.png")
    then = replace(old, bin=released.bin)

    def filled_batch():
        then.run("calitune", "next", "--count", 20)
        batch = pd.read_csv(old.root / "next.csv")
        batch["new_label"] = [["zero", "one", "'=two"][int(id[11])] for id in batch["id"]]
        batch.to_csv(old.root / "next.csv", index=False)
        return batch

    filled_batch()
    then.run("calitune", "label", "--from", "next.csv")
    then.dvc("repro", "prepare")
    manifest = pd.read_csv(old.root / "data/prepared/manifest.csv")
    assert manifest["id"].str.startswith("unlabelled/").sum() == 20
    still_open = filled_batch()
    old.commit()

    old.run("calitune", "upgrade")
    old.set("data.group_by=none")  # or a digit would follow a held-out one that looks like it
    old.dvc("repro", "--force", "prepare")
    now = pd.read_csv(old.root / "data/prepared/manifest.csv")
    pd.testing.assert_frame_equal(now[manifest.columns], manifest)
    old.run("calitune", "label", "--from", "next.csv")
    answers = pd.read_csv(old.root / "corrections.csv").set_index("id")
    assert len(answers) == 40 and set(still_open["picked"]) == {"random", "chosen"}
    assert answers["picked"][still_open["id"]].tolist() == still_open["picked"].tolist()


def test_an_unedited_project_becomes_what_init_writes_even_from_windows(old):
    (old.root / ".gitattributes").unlink()
    old.commit()
    for name in ("dvc.yaml", "params.yaml", "stages/probe.py"):
        (old.root / name).write_bytes(old.bytes(name).replace(b"\n", b"\r\n"))
    old.commit()
    upgrade_project(old.root)
    assert not (old.root / "stages").exists() and not (old.root / "pins").exists()
    ours, theirs = (
        text.partition("\n\nplots")[0].partition("\n\nartifacts")[0]
        for text in (template.pipeline(), (old.root / "dvc.yaml").read_text())
    )
    assert theirs == ours
    assert (
        yaml.safe_load(old.bytes("dvc.yaml")).keys() == yaml.safe_load(template.pipeline()).keys()
    )
    expected = template.extras()
    assert {name: (old.root / name).read_text() for name in expected} == expected
    assert b"*.csv -text" in old.bytes(".gitattributes")
    assert old.run("git", "diff", "--name-only") == ""


def test_old_scripts_ask_for_an_upgrade_even_with_the_pin_moved_by_hand(old):
    for script in old.root.glob("stages/[!_]*.py"):
        assert_asks_for_an_upgrade(old, "python", "-m", f"stages.{script.stem}")
    for value in ("0.1.0", "0.2.0", pin.pins()[pin.VERSION_PIN]):
        (old.root / "calitune-version.txt").write_text(value)
        assert_asks_for_an_upgrade(old, "python", "-m", "stages.probe")
    assert_asks_for_an_upgrade(old, "calitune", "plan")
    assert "stages/probe.py" in {change.name for change in upgrade_project(old.root).changes}


def test_the_values_that_keep_old_results_are_the_releases_own_or_for_parameters_that_it_lacked(
    release, released
):
    had = dotted(yaml.safe_load(released.bytes("params.yaml")))
    for added_in, values in OLD_BEHAVIOUR.items():
        for key, value in values.items():
            assert key in had if added_in <= release else had.get(key, value) == value, key


def test_an_edited_script_is_set_aside_and_named(old):
    edited = old.bytes("stages/probe.py") + b"# mine\n"
    (old.root / "stages/probe.py").write_bytes(edited)
    said = old.run("calitune", "upgrade")
    assert "warning: you edited stages/probe.py" in said
    assert [path.read_bytes() for path in (old.root / "edited-scripts").iterdir()] == [edited]
    assert not (old.root / "stages").exists()
    assert old.run("git", "ls-files", "--others", "--modified", "--exclude-standard") == ""


@one_release
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("params.yaml", "uncommitted work in params.yaml"),
        ("dvc.yaml", "uncommitted work in dvc.yaml"),
    ],
)
def test_a_refused_upgrade_changes_nothing(old, name, message):
    (old.root / name).write_bytes(old.bytes(name) + b"# mine\n")
    before = old.run("git", "diff", "HEAD") + old.run("git", "status", "--porcelain")
    with pytest.raises(CalituneError, match=message):
        upgrade_project(old.root)
    assert old.run("git", "diff", "HEAD") + old.run("git", "status", "--porcelain") == before


@one_release
def test_upgrade_warns_of_leaks_and_of_what_it_leaves_alone(old):
    edit(old, ".github/review.py", "import json", "import json  # mine")
    old.run("git", "mv", "stages/probe.py", "stages/my_probe.py")
    old.run("git", "add", "--force", "data/prepared/val/images.npy")
    old.commit()
    review, _splits, _referrals, script, leak = upgrade_project(old.root).warnings
    assert ".github/review.py was edited" in review and b"# mine" in old.bytes(".github/review.py")
    assert "stages/my_probe.py imports" in script and (old.root / "stages/.gitignore").exists()
    assert "data/prepared/val/images.npy" in leak and "git rm" in leak


@one_release
def test_upgrade_refuses_a_newer_project_and_a_folder_that_is_none(old, checkout):
    upgrade_project(old.root)
    edit(old, "calitune-version.txt", pin.pins()[pin.VERSION_PIN], "10.0.0+0123")
    with pytest.raises(CalituneError, match="newer than the installed"):
        upgrade_project(old.root)
    with pytest.raises(CalituneError, match="`calitune init` made"):
        upgrade_project(checkout.root)
