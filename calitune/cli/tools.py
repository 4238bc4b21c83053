"""`plan`, `inspect`, `lr-range` and `learning-curve`, run in a project's folder.

Each checks its arguments before it imports torch, so that a refusal comes at once.
"""

import math
import shlex
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from importlib import import_module
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from calitune.cli.options import AsJson, Minutes, Overrides
from calitune.core import paths
from calitune.core.callers import as_typed
from calitune.core.errors import CalituneError
from calitune.core.files import to_json
from calitune.core.user_files import output_file

if TYPE_CHECKING:
    from calitune.core.workspace import Workspace
    from calitune.pipeline.params import Params

# A stage's start-up as a multiple of its import time: DVC checks it, and it builds a network too.
STARTUP = 1.35

Chart = Annotated[Path, Option(help="The chart to write: .png, .svg or .pdf.")]


def plan(
    minutes: Minutes = None,
    apply: Annotated[bool, Option("--apply", help="Write the choice into params.yaml.")] = False,
    max_ms: Annotated[
        float, Option(min=0, show_default=False, help="Most milliseconds per image to allow.")
    ] = math.inf,
    domain: Annotated[
        Literal["near", "far"] | None,
        Option(help="Near means photographs of objects. Measured if left out."),
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Choose what to run, with reasons, a time estimate and the command."""
    if minutes is None and max_ms != math.inf:
        raise CalituneError("--max-ms bounds the size that a time buys: give --minutes too.")
    started = time.perf_counter()
    show_plan(started, minutes, overrides, apply, max_ms, domain, as_json)


def show_plan(
    started: float,
    minutes: float | None,
    overrides: Sequence[str] | None,
    apply: bool,
    max_ms: float = math.inf,
    domain: str | None = None,
    as_json: bool = False,
) -> None:
    overrides = overrides or []
    params, workspace = _open(overrides, needs_data=minutes is None)
    if minutes is not None and not math.isfinite(minutes):
        raise CalituneError(f"--minutes is {minutes}; it accepts a number from 0.")
    startup = _time_a_startup()
    from calitune.planning.plan import Budget, make_plan
    from calitune.project.parameters import write_values

    given = dict(item.split("=", 1) for item in overrides)
    limit = math.inf if minutes is None else minutes
    budget = Budget(limit, started, max_ms, given, startup)
    result = make_plan(params, budget, workspace, domain)
    planned = {key: as_typed(value) for key, value in result.overrides.items()}
    assignments = [f"{key}={value}" for key, value in (given | planned).items()]
    command = " ".join(["dvc exp run", *(f"-S {shlex.quote(each)}" for each in assignments)])
    if apply:
        write_values(paths.PARAMS, assignments)
    if as_json:
        print(to_json(asdict(result) | {"command": "dvc repro" if apply else command}))
        return
    print(f"Recommended: {result.strategy}", *(f"- {why}" for why in result.reasons), sep="\n")
    print(
        f"The run takes about {result.total_seconds / 60:.1f} minutes, of which "
        f"{result.training_seconds / 60:.1f} are fine-tuning.\n"
    )
    print(f"{paths.PARAMS} now has {', '.join(assignments)}." if apply else command)


def inspect(overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show what the first step trains, at which learning rates, and each norm layer's mode."""
    params, workspace = _open(overrides)
    from calitune.planning.inspector import first_step, inspect_training

    trainer, notes = first_step(params, workspace)
    result = inspect_training(trainer.model, trainer.optimizer)
    text = f"{notes}\n\n{result}".strip()
    print(to_json(asdict(result), exact=True) if as_json else text)


def lr_range(
    chart: Chart = Path("lr-range.png"), overrides: Overrides = None, as_json: AsJson = False
) -> None:
    """Find the learning rate at which each backbone stage starts to diverge."""
    params, workspace = _open(overrides, chart)
    from calitune.planning.lr_range import LEARNING_RATES, draw_ranges, project_ranges

    with output_file(chart) as file:
        ranges = project_ranges(params, workspace)
        draw_ranges(ranges).savefig(file, dpi=120)
    if as_json:
        print(to_json({"stages": [asdict(r) for r in ranges], "chart": str(chart)}, exact=True))
        return
    rows = [[r.name, r.diverges_at or f"above {LEARNING_RATES[-1]:g}", r.planned] for r in ranges]
    headers = ["backbone stage", "diverges at", "your peak learning rate"]
    print(_table(headers, rows, ["", ".1e", ".1e"]))
    print(f"Chart: {chart}")


def learning_curve(
    size: Annotated[
        list[int] | None,
        Option(help="A number of training images; repeat it. Default: 1/16, 1/4 and all."),
    ] = None,
    chart: Chart = Path("learning-curve.png"),
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Compare probe, fine-tune and scratch on validation, against training-set size."""
    params, workspace = _open(overrides, chart)
    from calitune.core.task import MAIN_SCORE
    from calitune.planning.learning_curve import catch_up_size, draw_learning_curve, trace

    score = MAIN_SCORE[workspace.dataset().task_name]
    with output_file(chart) as file:
        points = list(trace(params, workspace, size))
        draw_learning_curve(points, score).savefig(file, dpi=120)
    level = catch_up_size(points)
    if as_json:
        plain = [asdict(point) | {"cost": point.cost.model_dump()} for point in points]
        result = {"points": plain, "score": score, "scratch_catches_up_at": level}
        print(to_json(result | {"chart": str(chart)}))
        return
    rows = [[p.images, p.regime, p.accuracy, p.balanced_accuracy, p.cost.seconds] for p in points]
    headers = ["images", "regime", score, "balanced", "seconds"]
    print(_table(headers, rows, ["", "", ".1%", ".1%", ".0f"]))
    if level:
        print(f"Scratch catches up at {level:,} images.")
    else:
        print(f"Scratch does not catch up within {points[-1].images:,} images.")
    print(f"Chart: {chart}")


def _open(
    overrides: Sequence[str] | None, chart: Path | None = None, needs_data: bool = True
) -> tuple["Params", "Workspace"]:
    from calitune.core.workspace import Workspace
    from calitune.pipeline.params import load_params
    from calitune.project.pin import check_pin

    if chart and chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise CalituneError(f"--chart is {chart}; it accepts a .png, .svg or .pdf file.")
    check_pin()
    params = load_params(paths.PARAMS, overrides or [])
    if needs_data and any(item.startswith("data.") for item in overrides or []):
        raise CalituneError("set data.* in params.yaml, and run `dvc repro prepare` first.")
    if needs_data and not paths.DATASET.exists():
        raise CalituneError("there is no prepared data here. Run `dvc repro prepare` first.")
    return params, Workspace()


def _table(headers: list[str], rows: Iterable[Sequence[object]], formats: list[str]) -> str:
    """`formats` has one for each column, which is used for its floats."""
    from calitune.reporting.terminal import draw_table

    def text(value: object, style: str) -> str:
        return "" if value is None else format(value, style if isinstance(value, float) else "")

    cells = [list(map(text, row, formats)) for row in rows]
    return draw_table(headers, cells, numeric=list(compress(headers, formats)), width=120)


def _time_a_startup() -> float:
    started = time.perf_counter()
    for module in ("calitune.probe.probe", "timm"):
        import_module(module)
    return STARTUP * (time.perf_counter() - started)
