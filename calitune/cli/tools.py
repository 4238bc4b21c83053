"""`inspect`, `lr-range` and `learning-curve`, run in a project's folder."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tabulate import tabulate
from typer import Option

from calitune.cli.options import AsJson, Overrides
from calitune.core import paths
from calitune.core.errors import CalituneError
from calitune.core.files import to_json

if TYPE_CHECKING:
    from calitune.core.dataset import DatasetInfo
    from calitune.core.split import Split
    from calitune.pipeline.params import Params

Chart = Annotated[Path, Option(help="The chart to write: .png, .svg or .pdf.")]


def inspect(overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show what the fine-tune's first step trains, at which rates, and each norm layer's mode."""
    params, info, train, val = open_project(overrides)
    from calitune.planning.inspector import first_step, inspect_training

    trainer, notes = first_step(params, info, train, val)
    result = inspect_training(trainer.model, trainer.optimizer)
    text = f"{notes}\n\n{result}".strip()
    print(to_json(asdict(result), exact=True) if as_json else text)


def lr_range(
    chart: Chart = Path("lr-range.png"), overrides: Overrides = None, as_json: AsJson = False
) -> None:
    """Find the rate at which each stage starts to diverge."""
    params, info, train, val = open_project(overrides, chart)
    from calitune.core.pool import Pool
    from calitune.finetune.augment import safe_flips
    from calitune.finetune.recipe import resolve
    from calitune.network.classifier import Classifier
    from calitune.planning.lr_range import RATES, draw_ranges, find_ranges
    from calitune.probe.probe import train_probe

    pool = Pool.of(train, val, cross_validate=info.folds > 0)
    quick = pool.cut_down()
    blank = Classifier.create(params.model, info, params.seed).place()
    probe = train_probe(blank, quick, params.model.features)
    images, flips = len(pool.training), safe_flips(probe, quick)
    recipe = resolve(params.finetune, probe.model, images, flips, pool.is_cross_validated)
    ranges = find_ranges(probe.model, recipe, quick, params.seed)
    draw_ranges(ranges, chart)
    if as_json:
        print(to_json({"stages": [asdict(r) for r in ranges], "chart": str(chart)}, exact=True))
        return
    rows = [[r.name, r.diverges_at, r.planned] for r in ranges]
    headers = ["stage", "diverges at", "your peak rate"]
    print(tabulate(rows, headers, floatfmt=".1e", missingval=f"above {RATES[-1]:g}"))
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
    params, info, train, val = open_project(overrides, chart)
    from calitune.evaluation.scores import MAIN_SCORE
    from calitune.planning.learning_curve import (
        catch_up_size,
        default_sizes,
        draw_learning_curve,
        trace,
    )

    sizes = size or default_sizes(len(train), len(info.classes))
    points, score = list(trace(params, info, train, val, sizes)), MAIN_SCORE[info.task_name]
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
        print(f"Scratch does not catch up within {max(sizes):,} images.")
    print(f"Chart: {chart}")


def open_project(
    overrides: list[str] | None, chart: Path | None = None
) -> tuple["Params", "DatasetInfo", "Split", "Split"]:
    """The parameters, and the prepared training and validation data. Checks come before torch."""
    from calitune.core.dataset import DatasetInfo
    from calitune.core.split import Split
    from calitune.pipeline.params import load_params
    from calitune.project.pin import check_pin

    check_pin()
    params = load_params(paths.PARAMS, overrides or [])
    if chart and chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise CalituneError(f"--chart is {chart}; it accepts a .png, .svg or .pdf file.")
    if any(item.startswith("data.") for item in overrides or []):
        raise CalituneError("set data.* in params.yaml, and run `dvc repro prepare` first.")
    if not paths.DATASET.exists():
        raise CalituneError("there is no prepared data here. Run `dvc repro prepare` first.")
    train, val = Split.load(paths.store("train")), Split.load(paths.store("val"))
    return params, DatasetInfo.load(paths.DATASET), train, val
