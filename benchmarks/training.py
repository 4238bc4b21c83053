"""Accuracy per minute, against an expert's own loop, fastai, and calitune 0.1.0."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

from benchmarks.harness import REPOSITORY, Options, Project, first_release, peer, show

SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Result:
    accuracy: float  # held out, in percent
    wall: float  # seconds

    def __str__(self) -> str:
        return f"{self.accuracy:.2f}% in {self.wall:.0f} s"


def on_table(scratch: Path, options: Options) -> None:
    runs = [_calitune(scratch / f"seed{seed}", options, f"seed={seed}") for seed in SEEDS]
    project, results = runs[0][0], [result for _, result in runs]
    default = Result(fmean(r.accuracy for r in results), fmean(r.wall for r in results))
    print(f"  defaults, mean of {len(SEEDS)} seeds: {default} ({', '.join(map(str, results))})")

    _, released = _calitune(scratch / "released", options, code=first_release(scratch))
    show("time of the default run", default.wall / released.wall, f"0.1.0: {released}", most=0.6)
    tuned = _peer("tuned", options, project)
    show("in loops", default.wall / tuned.wall, f"tuned: {tuned}", most=3)
    _, probe = _calitune(scratch / "probe", options, "finetune.epochs=0")
    show("the probe alone, in loops", probe.wall / tuned.wall, str(probe), most=0.6)
    _recalibrate(project, default.wall)
    if find_spec("fastai"):
        print(f"  fastai: {_peer('fastai', options, project)}")
    else:
        print("  fastai is not installed, so it was not run.")


def _calitune(
    root: Path, options: Options, *overrides: str, code: Path = REPOSITORY
) -> tuple[Project, Result]:
    project = options.project(root, *overrides, code=code)
    wall = project.run("dvc", "repro").seconds
    return project, Result(100 * project.held_out()["accuracy"], wall)


def _peer(recipe: str, options: Options, project: Project) -> Result:
    """An expert knows what size and flips suit the images, so the peer gets calitune's."""
    size = project.json("data/prepared/dataset.json")["preprocessing"]["size"]
    flips = project.json("models/finetune/model/model.json")["training"]["flips"]
    figures, wall = peer(recipe, options.table, "--size", size, "--flips", *flips)
    return Result(100 * figures["accuracy"], wall)


def _recalibrate(project: Project, whole_run: float) -> None:
    project.set("calibration.bins=10", "decision.target_accuracy=0.9")
    done = project.run("dvc", "repro", PYTHONPROFILEIMPORTTIME="1")
    torch = sum(line.endswith(" torch") for line in done.stderr.splitlines())
    detail = f"{done.seconds:.1f} s against the default run's {whole_run:.0f} s"
    show("changed calibration and decision settings", done.seconds / whole_run, detail, most=0.2)
    show("its imports of torch", torch, "by Python's import log", most=0)
