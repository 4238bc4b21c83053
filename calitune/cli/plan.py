"""`calitune plan`, run in a project's folder."""

import math
import shlex
import time
from collections.abc import Sequence
from dataclasses import asdict, astuple
from typing import Annotated, Literal

from tabulate import tabulate
from typer import Option

from calitune.cli.options import AsJson, Minutes, Overrides
from calitune.core import paths
from calitune.core.errors import CalituneError
from calitune.core.files import to_json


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
    show_plan(started, minutes, overrides, apply, candidate or [], max_ms, domain, as_json)


def show_plan(
    started: float,
    minutes: float | None,
    overrides: Sequence[str] | None,
    apply: bool,
    candidates: Sequence[str] = (),
    max_ms: float = math.inf,
    domain: str | None = None,
    as_json: bool = False,
) -> None:
    from calitune.planning.project import plan_project
    from calitune.project.parameters import write_values

    overrides = overrides or []
    result = plan_project(started, minutes, overrides, candidates, max_ms, domain)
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
