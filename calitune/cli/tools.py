"""`inspect`, `lr-range` and `learning-curve`, run in a project's folder."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tabulate import tabulate
from typer import Option

from calitune.cli.options import AsJson, Overrides
from calitune.core.files import to_json

if TYPE_CHECKING:
    from calitune.planning.project import Project

Chart = Annotated[Path, Option(help="The chart to write: .png, .svg or .pdf.")]


def inspect(overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show what the first step trains, at which learning rates, and each norm layer's mode."""
    project = _open(overrides)
    from calitune.planning.inspector import first_step, inspect_training

    trainer, notes = first_step(project)
    result = inspect_training(trainer.model, trainer.optimizer)
    text = f"{notes}\n\n{result}".strip()
    print(to_json(asdict(result), exact=True) if as_json else text)


def lr_range(
    chart: Chart = Path("lr-range.png"), overrides: Overrides = None, as_json: AsJson = False
) -> None:
    """Find the learning rate at which each backbone stage starts to diverge."""
    project = _open(overrides, chart)
    from calitune.planning.lr_range import LEARNING_RATES, draw_ranges, project_ranges

    ranges = project_ranges(project)
    draw_ranges(ranges, chart)
    if as_json:
        print(to_json({"stages": [asdict(r) for r in ranges], "chart": str(chart)}, exact=True))
        return
    rows = [[r.name, r.diverges_at, r.planned] for r in ranges]
    headers = ["backbone stage", "diverges at", "your peak learning rate"]
    print(tabulate(rows, headers, floatfmt=".1e", missingval=f"above {LEARNING_RATES[-1]:g}"))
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
    project = _open(overrides, chart)
    from calitune.evaluation.metrics import MAIN_SCORE
    from calitune.planning.learning_curve import catch_up_size, draw_learning_curve, trace

    points, score = list(trace(project, size)), MAIN_SCORE[project.info.task_name]
    draw_learning_curve(points, score, chart)
    level = catch_up_size(points)
    if as_json:
        plain = [asdict(point) | {"cost": point.cost.model_dump()} for point in points]
        result = {"points": plain, "score": score, "scratch_catches_up_at": level}
        print(to_json(result | {"chart": str(chart)}))
        return
    rows = [[p.images, p.regime, p.accuracy, p.balanced_accuracy, p.cost.seconds] for p in points]
    headers = ["images", "regime", score, "balanced", "seconds"]
    print(tabulate(rows, headers, floatfmt=["", "", ".1%", ".1%", ".0f"]))
    if level:
        print(f"Scratch catches up at {level:,} images.")
    else:
        print(f"Scratch does not catch up within {points[-1].images:,} images.")
    print(f"Chart: {chart}")


def _open(overrides: list[str] | None, chart: Path | None = None) -> "Project":
    from calitune.planning.project import Project, check_chart

    if chart:
        check_chart(chart)
    return Project.open(overrides or [])
