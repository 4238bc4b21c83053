"""Accuracy per minute, against an expert's own loop and against fastai."""

import json
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

from benchmarks.harness import Project, read_rows, run, show, write_rows
from calitune.dataset.public import write_digits

QUICK = ("finetune.epochs=2", "finetune.freeze_stages=2")
SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Result:
    accuracy: float  # held out, in percent
    training: float  # seconds
    wall: float

    def __str__(self) -> str:
        return f"{self.accuracy:.2f}%, {self.training:.0f} s of training, {self.wall:.0f} s in all"


def main(scratch: Path, tables: list[Path]) -> None:
    for number, table in enumerate(tables or [_digits(scratch / "digits")]):
        print(f" {table.parent.name}/{table.name}")
        folder = scratch / str(number)
        _compare(folder, _just_its_images(table, folder / "images"))


def _compare(folder: Path, table: Path) -> None:
    quick, tuned = [], []
    for seed in SEEDS:
        project, result = _calitune(folder / f"seed{seed}", table, f"seed={seed}", *QUICK)
        quick.append(result)
        tuned.append(_peer("tuned", table, project, seed))
    ours, theirs = _mean(quick), _mean(tuned)
    print(f"  mean of {len(SEEDS)} seeds: two epochs with two stages frozen {ours}; tuned {theirs}")
    each = ", ".join(
        f"{a.accuracy:.2f} to {b.accuracy:.2f}" for a, b in zip(quick, tuned, strict=True)
    )
    show("points ahead of tuned", ours.accuracy - theirs.accuracy, each, least=-0.5)
    show("training time", ours.training / theirs.training, "against tuned's", most=0.5)
    show("whole dvc repro", ours.wall / theirs.wall, "against tuned's script", most=1.25)

    project, default = _calitune(folder / "default", table)
    show("whole dvc repro with defaults", default.wall / theirs.wall, str(default), most=3)
    _recalibrate(project, default.wall)
    if find_spec("fastai"):
        print(f"  fastai: {_peer('fastai', table, project, seed=0)}")
    else:
        print("  fastai is not installed, so it was not run.")


def _calitune(root: Path, table: Path, *overrides: str) -> tuple[Project, Result]:
    project = Project.create(root, table.parent, f"data.table={table.name}", *overrides)
    wall = project.run("dvc", "repro").seconds
    accuracy = project.json("metrics/summary.json")["finetune"]["test"]["accuracy"]
    training = project.json("models/finetune/cost.json")["seconds"]
    return project, Result(100 * accuracy, training, wall)


def _peer(recipe: str, table: Path, project: Project, seed: int) -> Result:
    """An expert knows what size and flips suit the images, so the peer gets calitune's."""
    size = project.json("data/prepared/dataset.json")["preprocessing"]["size"]
    flips = project.json("models/probe/validation.json")["flips"]["safe"]
    options = ["--size", size, "--seed", seed, "--flips", *flips]
    done = run("python", "-m", "benchmarks.peer", recipe, table, *options)
    figures = json.loads(done.stdout.splitlines()[-1])
    return Result(100 * figures["accuracy"], figures["train_seconds"], done.seconds)


def _recalibrate(project: Project, whole_run: float) -> None:
    project.set("calibration.bins=10", "decision.target_accuracy=0.9")
    done = project.run("dvc", "repro", PYTHONPROFILEIMPORTTIME="1")
    torch = sum(line.endswith(" torch") for line in done.stderr.splitlines())
    detail = f"{done.seconds:.1f} s against the default run's {whole_run:.0f} s"
    show("changed calibration and decision settings", done.seconds / whole_run, detail, most=0.2)
    show("its imports of torch", torch, "by Python's import log", most=0)


def _mean(results: list[Result]) -> Result:
    return Result(
        *map(fmean, zip(*((r.accuracy, r.training, r.wall) for r in results), strict=True))
    )


def _just_its_images(table: Path, folder: Path) -> Path:
    """DVC hashes a whole folder, and the peer reads only what the table lists."""
    rows = []
    for number, row in enumerate(read_rows(table)):
        source = table.parent / row["path"]
        name = Path(str(number % 10), f"{number}{source.suffix}")
        (folder / name.parent).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)
        rows.append((name.as_posix(), row["label"], row["split"]))
    write_rows(folder / "table.csv", rows)
    return folder / "table.csv"


def _digits(folder: Path) -> Path:
    write_digits(folder)
    splits = ["train"] * 4 + ["val", "test"]
    files = [file.relative_to(folder) for file in sorted(folder.glob("*/*.png"))]
    rows = [(f.as_posix(), f.parent.name, splits[i % len(splits)]) for i, f in enumerate(files)]
    write_rows(folder / "table.csv", rows)
    return folder / "table.csv"
