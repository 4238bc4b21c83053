"""`calitune plan`, run in a project's folder."""

import math
import os
import shlex
import time
from collections.abc import Sequence
from dataclasses import asdict, astuple
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Literal

from tabulate import tabulate
from typer import Option

from calitune.cli.options import AsJson, Minutes, Overrides
from calitune.cli.tools import open_project
from calitune.core import paths
from calitune.core.errors import CalituneError
from calitune.core.files import to_json

if TYPE_CHECKING:
    from calitune.planning.plan import Plan

# A stage's start-up, in times that its imports take: DVC checks it, and it builds a network too.
STARTUP = 1.35
SECONDS_A_FILE = 3e-4  # for DVC to hash a small one


def plan(
    minutes: Minutes = None,
    apply: Annotated[bool, Option("--apply", help="Write the choice into params.yaml.")] = False,
    candidate: Annotated[
        list[str] | None, Option(help="One more backbone to race, such as timm:convnext_tiny.")
    ] = None,
    max_ms: Annotated[
        float, Option(min=0, show_default=False, help="The model's most milliseconds an image.")
    ] = math.inf,
    domain: Annotated[
        Literal["near", "far"] | None,
        Option(help="Near means photographs of objects. Measured if left out."),
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Choose what to run, with reasons, a time estimate and the command."""
    if minutes is None and (candidate or max_ms != math.inf):
        raise CalituneError("--candidate and --max-ms belong to a race: give --minutes too.")
    started = time.perf_counter()
    plan_project(started, minutes, overrides, apply, candidate or [], max_ms, domain, as_json)


def plan_project(
    started: float,
    minutes: float | None,
    overrides: Sequence[str] | None,
    apply: bool,
    candidates: Sequence[str] = (),
    max_ms: float = math.inf,
    domain: str | None = None,
    as_json: bool = False,
) -> None:
    from calitune.project.parameters import write_values

    overrides = list(overrides or [])
    if minutes is None:
        result = _by_rules(overrides, domain)
    else:
        result = _by_race(started, minutes, overrides, candidates, max_ms, domain)
    chosen = {key: "null" if value is None else value for key, value in result.overrides.items()}
    settings = dict(item.split("=", 1) for item in overrides) | chosen
    assignments = [f"{key}={value}" for key, value in settings.items()]
    command = " ".join(["dvc exp run", *(f"-S {shlex.quote(each)}" for each in assignments)])
    if apply:
        write_values(paths.PARAMS, assignments)
    if as_json:
        print(to_json(asdict(result) | {"command": "dvc repro" if apply else command}))
        return
    if minutes is not None:
        headers = ["backbone", "px", "images", "score", "NLL", "ms", "epochs", "seconds"]
        formats = ["", "", "", ".1%", ".3f", ".1f", "", ".0f"]
        print(tabulate(map(astuple, result.candidates), headers, floatfmt=formats), end="\n\n")
    print(f"Recommended: {result.strategy}", *(f"- {why}" for why in result.reasons), sep="\n")
    print(
        f"The run takes about {result.total_seconds / 60:.1f} minutes, of which "
        f"{result.training_seconds / 60:.1f} are fine-tuning.\n"
    )
    print(f"{paths.PARAMS} now has {', '.join(assignments)}." if apply else command)


def _by_rules(overrides: list[str], domain: str | None) -> "Plan":
    params, info, train, val = open_project(overrides)
    startup = _time_a_startup()
    from calitune.core.pool import Pool
    from calitune.core.split import Split
    from calitune.planning.plan import Planner
    from calitune.planning.timing import Job

    pool = Pool.of(train, val, cross_validate=info.folds > 0)
    job = Job(pool, len(Split.load(paths.store("test"))), startup)
    return Planner(params, info, job, domain).by_rules()


def _by_race(
    started: float,
    minutes: float,
    overrides: list[str],
    candidates: Sequence[str],
    max_ms: float,
    domain: str | None,
) -> "Plan":
    from calitune.pipeline.params import load_params
    from calitune.project.pin import check_pin

    check_pin()
    params = load_params(paths.PARAMS, overrides)
    if not math.isfinite(minutes):
        raise CalituneError(f"--minutes is {minutes}; it accepts a number from 0.")
    for name in candidates:  # a misspelt one is refused by the schema, before anything is timed
        load_params(paths.PARAMS, [f"model.backbone={name}"])
    startup = _time_a_startup()
    from calitune.planning.budget import Budget, plan_within

    given = [item.partition("=")[0] for item in overrides]
    files = sum(len(names) for _, _, names in os.walk(params.data.source))
    budget = Budget(minutes, started, max_ms, candidates, given, startup, SECONDS_A_FILE * files)
    return plan_within(budget, params, corrections=paths.CORRECTIONS, domain=domain)


def _time_a_startup() -> float:
    started = time.perf_counter()
    for module in ("calitune.probe.probe", "timm"):
        import_module(module)

    return STARTUP * (time.perf_counter() - started)
