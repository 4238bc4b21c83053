"""`dvc repro` of this repository's example with one epoch, against 0.3.0's: much is starting up."""

import shutil
from pathlib import Path

import numpy as np

from benchmarks.harness import REPOSITORY, Project, last_release, show
from calitune.dataset.public import write_digits

ROUNDS = 2


def main(scratch: Path) -> None:
    write_digits(source := scratch / "digits")
    codes, rounds = (last_release(scratch), REPOSITORY), []
    for code in codes * ROUNDS:
        project = Project.create(scratch / "project", source, "finetune.epochs=1", code=code)
        rounds.append(project.run("dvc", "repro").seconds)
        shutil.rmtree(project.root)
    before, after = np.reshape(rounds, (ROUNDS, 2)).min(axis=0)
    show("time, of 0.3.0's", after / before, f"{after:.0f} s against {before:.0f} s", most=0.75)
