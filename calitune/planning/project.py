"""What the planning commands read from a project and write there. Checks come before torch."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from calitune.core import paths
from calitune.core.dataset import DatasetInfo
from calitune.core.errors import CalituneError
from calitune.core.files import atomic
from calitune.core.pool import Pool
from calitune.core.split import Split
from calitune.pipeline.params import Params, load_params
from calitune.project.pin import check_pin

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from calitune.planning.plan import Plan

# A stage's start-up, in times that its imports take: DVC checks it, and it builds a network too.
STARTUP = 1.35
SECONDS_A_FILE = 3e-4  # for DVC to hash a small one


@dataclass(frozen=True)
class Project:
    """The parameters, and the prepared training and validation data."""

    params: Params
    info: DatasetInfo
    train: Split
    val: Split

    @classmethod
    def open(cls, overrides: Sequence[str]) -> "Project":
        params = _params(overrides)
        if any(item.startswith("data.") for item in overrides):
            raise CalituneError("set data.* in params.yaml, and run `dvc repro prepare` first.")
        if not paths.DATASET.exists():
            raise CalituneError("there is no prepared data here. Run `dvc repro prepare` first.")
        train, val = Split.load(paths.store("train")), Split.load(paths.store("val"))
        return cls(params, DatasetInfo.load(paths.DATASET), train, val)

    def pool(self) -> Pool:
        return Pool.of(self.train, self.val, cross_validate=self.info.folds > 0)


def plan_project(
    started: float,
    minutes: float | None,
    overrides: Sequence[str],
    candidates: Sequence[str] = (),
    most_milliseconds: float = math.inf,
    domain: str | None = None,
) -> "Plan":
    """A race prepares the images afresh. Without `minutes`, the project's prepared ones serve."""
    project = Project.open(overrides) if minutes is None else None
    params = project.params if project else _params(overrides)
    if minutes is not None and not math.isfinite(minutes):
        raise CalituneError(f"--minutes is {minutes}; it accepts a number from 0.")
    for name in candidates:  # a misspelt one is refused by the schema, before anything is timed
        _params([f"model.backbone={name}"])
    startup = _time_a_startup()
    from calitune.planning.plan import Budget, make_plan
    from calitune.planning.timing import Job

    given = [item.partition("=")[0] for item in overrides]
    limit = math.inf if minutes is None else minutes
    budget, job = Budget(limit, started, most_milliseconds, candidates, given, startup), None
    if project:
        job = Job(project.info, project.pool(), len(Split.load(paths.store("test"))), startup)
    else:
        files = sum(len(names) for _, _, names in os.walk(params.data.source))
        budget = replace(budget, hashing=SECONDS_A_FILE * files)
    return make_plan(params, budget, corrections=paths.CORRECTIONS, domain=domain, job=job)


def check_chart(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise CalituneError(f"--chart is {path}; it accepts a .png, .svg or .pdf file.")


def save_chart(figure: "Figure", path: Path) -> None:
    with atomic(path) as scratch:
        figure.savefig(scratch, dpi=120)


def _params(overrides: Sequence[str]) -> Params:
    check_pin()
    return load_params(paths.PARAMS, list(overrides))


def _time_a_startup() -> float:
    started = time.perf_counter()
    for module in ("calitune.probe.probe", "timm"):
        import_module(module)
    return STARTUP * (time.perf_counter() - started)
