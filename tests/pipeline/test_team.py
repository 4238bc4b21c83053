"""Two people with a shared remote, through two weeks. docs/guides/teams.md tells the same story.

For the guide's output: pytest -s tests/pipeline/test_team.py
"""

import json
import re
import shutil
import subprocess
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from calitune.project.standings import compare_runs
from calitune.project.standings_text import standings_text

pytestmark = pytest.mark.slow

SETTINGS = (
    "-S model.backbone=timm:resnet18.a1_in1k -S data.image_size=32 -S finetune.epochs=3 "
    "-S data.folds=0 -S data.val_fraction=0.4 -S calibration.resamples=100"
)
SETTLE = "dvc repro && git add . && git commit"
MISLABELLED = (10, 20, 30, 40)


def write_digits(folder, rows):
    """Threes, fives and eights, of which a few are filed under the next class."""
    digits, names = load_digits(), {3: "three", 5: "five", 8: "eight"}
    chosen = np.flatnonzero(np.isin(digits.target, list(names)))
    order, truths = list(names.values()), {}
    for row in rows:
        truth = names[digits.target[chosen[row]]]
        label = order[(order.index(truth) + (row in MISLABELLED)) % 3]
        (folder / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(digits.images[chosen[row]] * 15)).save(
            folder / label / f"{row}.png"
        )
        truths[f"{label}/{row}.png"] = truth
    return truths


def do(person, line, **options):
    said = person.run("bash", "-ec", line, **options)
    print(f"\n{person.root.parent.name}$ {line}\n{said}", end="")
    return said


@contextmanager
def on_another_machine(folder):
    away = folder.rename(folder.with_name("away"))
    yield
    away.rename(folder)


def standings(person, *names):
    """`calitune compare`, in this process."""
    runs = compare_runs(person.root, names)
    print(f"\n$ calitune compare {' '.join(names)}\n{standings_text(runs, held_out=False)}")
    return runs


def answer(person, labels):
    table = pd.DataFrame({"id": list(labels), "new_label": list(labels.values())})
    table.to_csv(person.root.parent / "answers.csv", index=False)
    do(person, "calitune label --from ../answers.csv")


def review(at, folder, origin, branch):
    """The comment on a pull request, from a fresh clone that has neither images nor DVC's cache."""
    at(folder.parent).run("git", "clone", origin, folder)
    at(folder).run("git", "merge", "--no-ff", "--no-edit", f"origin/{branch}")
    return do(at(folder), "python .github/review.py HEAD^1")


def health(person):
    command = ["calitune", "serve", "models/bundle", "--port", "0"]
    options = {"cwd": person.root, "env": person.environment(), "text": True}
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, **options) as server,
        ExitStack() as stack,
    ):
        stack.callback(server.terminate)
        port = int(re.search(r"http://127\.0\.0\.1:(\d+)", server.stdout.readline())[1])
        connection = stack.enter_context(closing(HTTPConnection("127.0.0.1", port, timeout=120)))
        connection.request("GET", "/health")
        print(text := connection.getresponse().read().decode())
        return json.loads(text)


def test_two_people_add_sweep_review_merge_and_serve(at, tmp_path):
    origin, ana_images, ben_images = (tmp_path / n for n in ("digits.git", "ana/scans", "ben/copy"))
    ana, ben = at(tmp_path / "ana/digits"), at(tmp_path / "ben/digits")
    truths = write_digits(ana_images, range(150))
    shutil.copytree(ana_images, ben_images)
    at(tmp_path).run("git", "init", "--bare", "--initial-branch=main", origin)

    # Ana starts the project.
    do(at(ana.root.parent), f"calitune init digits --data {ana_images} {SETTINGS}")
    do(ana, f"dvc remote add --default storage {tmp_path / 'storage'}")
    do(ana, 'dvc repro && git add . && git commit -qm "Record the first run"')
    do(
        ana,
        f"git branch -M main; git remote add origin {origin}; dvc push; git push -qu origin main",
    )
    ana.run("git", "grep", "-l", ana_images, "--", ":!.dvc/config", fails=True)

    # Ben's clone finds his own copy of the images, with no change in git.
    with on_another_machine(ana_images):
        at(tmp_path).run("git", "clone", origin, ben.root)
        readme = ben.bytes("README.md").decode()
        [pointing] = re.findall(r"^dvc remote .*", readme, re.MULTILINE)
        assert "pip install" in readme and SETTLE in readme
        do(ben, pointing.replace("FOLDER", str(ben_images)) + " && dvc pull")
        assert json.loads(do(ben, "dvc status --json")) == {}
        do(ben, "dvc repro --force prepare")
        assert ben.run("git", "status", "--porcelain") == ""

        # He sweeps decay, takes the best, and answers the suspects.
        do(ben, "git switch -qc decay && dvc exp run --queue -S finetune.decay=0.3,0.9")
        do(ben, "dvc exp run --run-all")
        runs = standings(ben)
        assert len({run.finetune.nll_after for run in runs}) == 3
        assert all(isinstance(run.params["finetune.decay"], float) for run in runs)
        best = min(runs[1:], key=lambda run: run.finetune.nll_after)
        ben.set(f"finetune.decay={best.params['finetune.decay']}")
        suspects = pd.read_csv(ben.root / "data/audit/suspects.csv")[:10]
        wrong = {id: truths[id] for id in suspects["id"] if not id.startswith(truths[id])}
        anas_answer = dict([wrong.popitem()])
        assert wrong
        answer(ben, wrong)
        do(ben, 'dvc repro && git add . && git commit -qm "Set decay, and mend labels"')
        do(ben, "dvc push && git push -qu origin decay")

    # Meanwhile, Ana adds images and an answer.
    write_digits(ana_images, range(150, 210))
    answer(ana, anas_answer)
    do(ana, 'git switch -qc more && dvc repro && git add . && git commit -qm "Add 60 images"')
    do(ana, "dvc push && git push -qu origin more")
    _, before = standings(ana, "main")
    assert before.verdict in ("better", "worse", "cannot tell")
    assert (before.added, before.removed) == (0, 60) and before.images >= 40
    assert before.recommended == (before.verdict == "better")

    with on_another_machine(ana_images):
        (tmp_path / "ci").mkdir()
        more, decay = (
            review(at, tmp_path / "ci" / name, origin, name) for name in ("more", "decay")
        )
        assert f"On the {before.images} images" in more and "60 labelled images were added" in more
        assert "its own validation images" in more
        assert " 0 labelled images were added" in decay and "finetune.decay" in decay
        assert all("The committed metrics are up to date." in text for text in (more, decay))

    # Ana's is merged first. Ben merges it into his, before he has her images.
    do(ana, "git switch -q main && git merge -q more && git push -q")
    with on_another_machine(ana_images):
        do(ben, "git fetch -q && git merge origin/main", fails=True)
        conflicts = ben.run("git", "diff", "--name-only", "--diff-filter=U").split()
        assert conflicts and all(n == "dvc.lock" or n.startswith("metrics/") for n in conflicts)
        answers = pd.read_csv(ben.root / "corrections.csv")
        assert sorted(answers["id"]) == sorted(wrong | anas_answer)
        ben.run("dvc", "fetch", "--all-branches", "--all-commits")
        warned = do(ben, "dvc repro prepare")
        assert re.search(r"warning: 60 labelled images .* missing here: .*\d\.png", warned)
    shutil.copytree(ana_images, ben_images, dirs_exist_ok=True)
    with on_another_machine(ana_images):
        assert "missing here" not in do(ben, f"{SETTLE} -qm 'Merge the new images'")
        assert len(pd.read_csv(ben.root / "data/prepared/manifest.csv")) == 210
        do(ben, "dvc push && git push -q origin decay:main")
        merged = ben.run("git", "rev-parse", "--short", "HEAD").strip()

    # Ana serves the result, and finds the commit that made it.
    do(ana, "git pull -q && dvc pull")
    assert json.loads(do(ana, "dvc status --json")) == {}
    model = health(ana)["model"]
    assert model == ana.json("metrics/summary.json")["model"]
    assert model.encode() in ana.bytes("metrics/report.html")
    found = do(ana, f"git log -m --reverse --oneline -S {model} -- metrics/summary.json")
    assert found.startswith(merged)
    plots = json.loads(ana.run("dvc", "plots", "show", "--json"))
    assert {"metrics/plots/confusion.csv", "metrics/plots/coverage.csv"} <= set(plots["data"])
