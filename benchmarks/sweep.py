"""A queued sweep with two workers that share the cores out, against one worker with them all."""

import sys
from pathlib import Path

from benchmarks.harness import Project, show
from calitune.dataset.pixels.images import thread_count
from calitune.dataset.public import write_digits


def main(scratch: Path) -> None:
    write_digits(scratch / "digits")
    project = Project.create(scratch / "project", scratch / "digits", "finetune.epochs=2")
    project.run("dvc", "repro")
    project.commit()
    # Other values each time, or DVC's run cache would answer.
    one = _sweep(project, "0.3,0.4", workers=1)
    two = _sweep(project, "0.6,0.7", workers=2)
    show("time with two workers", two / one, f"{two:.0f} s against one's {one:.0f} s", most=1)


def _sweep(project: Project, decays: str, workers: int) -> float:
    project.run("dvc", "exp", "run", "--queue", "-S", f"finetune.decay={decays}")
    threads = str(max(1, thread_count() // workers))
    done = project.run("dvc", "exp", "run", "--run-all", "--jobs", workers, OMP_NUM_THREADS=threads)
    # `--run-all` exits with 0 even when experiments failed.
    if "Failed" in (status := project.run("dvc", "queue", "status").stdout):
        sys.exit(status)
    project.run("dvc", "queue", "stop")
    return done.seconds
