"""What the benchmarks share: scratch projects, timing, and one way to show a figure."""

import csv
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from calitune.pipeline.params import apply_overrides

REPOSITORY = Path(__file__).parents[1]
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "DVC_NO_ANALYTICS": "1",
    **{
        f"GIT_{role}_{key}": value
        for role in ("AUTHOR", "COMMITTER")
        for key, value in {"NAME": "benchmark", "EMAIL": "benchmark@localhost"}.items()
    },
}


def show(what: str, figure: float, detail: str, least: float = -inf, most: float = inf) -> None:
    """A figure, its goal, and the measurements behind it. A miss is printed, not raised."""
    goal = f"at least {least:g}" if most == inf else f"at most {most:g}"
    verdict = "met" if least <= figure <= most else "not met"
    print(f"  {what}: {figure:.3g} ({goal}: {verdict}); {detail}", flush=True)


def fastest(*works: Callable[[], object], rounds: int = 3) -> list[float]:
    """Each function's best time in seconds. Rounds are interleaved, so a slow spell hits all."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        for own, work in zip(times, works, strict=True):
            start = time.perf_counter()
            work()
            own.append(time.perf_counter() - start)
    return [min(own) for own in times]


@dataclass(frozen=True)
class Finished:
    seconds: float
    cpu_seconds: float  # 0 on Windows
    stdout: str
    stderr: str


def run(*command: object, cwd: Path = REPOSITORY, **variables: str) -> Finished:
    start, before, words = time.perf_counter(), os.times(), list(map(str, command))
    done = subprocess.run(
        words, cwd=cwd, env=ENVIRONMENT | variables, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"`{' '.join(words)}` failed:\n{done.stdout}{done.stderr}")
    cpu_seconds = sum(os.times()[2:4]) - sum(before[2:4])  # the children's
    return Finished(time.perf_counter() - start, cpu_seconds, done.stdout, done.stderr)


@dataclass(frozen=True)
class Project:
    """A committed copy of this repository's pipeline, in which nothing has run or is cached."""

    root: Path
    code: Path | None = None  # of a user's project, which holds none

    @classmethod
    def init(cls, root: Path, source: Path, *overrides: str, code: Path = REPOSITORY) -> "Project":
        """A user's project instead, with the backbone and the size that `calitune init` takes."""
        options = [word for override in overrides for word in ("-S", override)]
        command = "from calitune.cli.main import main; main()"
        run("python", "-c", command, "init", root, "--data", source, *options, cwd=code)
        project = cls(root, code)
        project.run("dvc", "config", "--local", "core.site_cache_dir", root / ".dvc/tmp/site")
        return project

    @classmethod
    def create(
        cls, root: Path, source: Path, *overrides: str, code: Path = REPOSITORY
    ) -> "Project":
        for name in ("calitune", "stages", "weights"):
            shutil.copytree(code / name, root / name)
        (root / "data/unlabelled").mkdir(parents=True)
        for name in ("dvc.yaml", "params.yaml", "corrections.csv", ".gitignore", ".dvcignore"):
            if (code / name).exists():
                shutil.copy(code / name, root)
        # An installed package is compiled already, so that is no part of a run's time.
        run(sys.executable, "-m", "compileall", "calitune", cwd=root)
        pipeline = YAML().load(root / "dvc.yaml")
        del pipeline["stages"]["example"]  # as in a user's project
        YAML().dump(pipeline, root / "dvc.yaml")
        project = cls(root)
        project.set(f"data.source={json.dumps(str(source))}", *overrides)
        project.run("git", "init")
        project.run("dvc", "init")
        # DVC would remember the source's hashes from one project to the next.
        project.run("dvc", "config", "--local", "core.site_cache_dir", root / ".dvc/tmp/site")
        project.commit()
        return project

    def run(self, *command: object, **variables: str) -> Finished:
        return run(*command, cwd=self.root, PYTHONPATH=str(self.code or self.root), **variables)

    def set(self, *overrides: str) -> None:
        yaml, path = YAML(), self.root / "params.yaml"
        yaml.dump(apply_overrides(yaml.load(path), overrides), path)

    def commit(self) -> None:
        self.run("git", "add", "--all")
        self.run("git", "commit", "--message", "Benchmark")

    def json(self, name: str) -> Any:
        return json.loads((self.root / name).read_bytes())

    def held_out(self) -> dict[str, float]:
        """The held-out scores of the bundled regime."""
        regime = self.json("models/bundle/bundle.json")["provenance"]["regime"]
        return self.json("metrics/summary.json")[regime]["test"]


@dataclass(frozen=True)
class Options:
    """What the command line gave, for the benchmarks that run on a data set."""

    table: Path  # path,label,split, in a folder that has just its images
    loops: Sequence[float]
    unit: Path  # the table on which a loop is timed
    seeds: Sequence[int]
    rivals: Sequence[str]
    scales: Sequence[float]  # the sizes that a peer tries, as multiples of calitune's sides
    overrides: Sequence[str]  # for this checkout alone, and over a benchmark's own

    def project(
        self, root: Path, *overrides: str, code: Path = REPOSITORY, as_user: bool = False
    ) -> Project:
        table = f"data.table={self.table.name}"
        given = self.overrides if code == REPOSITORY else ()
        make = Project.init if as_user else Project.create
        return make(root, self.table.parent, table, *overrides, *given, code=code)


def last_release(folder: Path, commit: str = "fe702c3") -> Path:
    """The source of 0.3.0, or of an earlier `commit`, from git's history."""
    run("git", "archive", "--output", folder / "release.zip", commit)
    shutil.unpack_archive(folder / "release.zip", folder / "release")
    return folder / "release"


def peer(recipe: str, table: Path, *options: object) -> tuple[dict, float]:
    """The figures of benchmarks/peer.py, and its wall time."""
    done = run("python", "-m", "benchmarks.peer", recipe, table, *options)
    return json.loads(done.stdout.splitlines()[-1]), done.seconds


def read_rows(table: Path) -> list[dict[str, str]]:
    with table.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(table: Path, rows: Sequence[Sequence[object]]) -> None:
    with table.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("path", "label", "split"), *rows])
