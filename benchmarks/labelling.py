"""From no labels: the accuracy after each round of `calitune next`, beside random labelling.

The table's images outside its test split are the unlabelled ones, and its labels are the answers.
The test split never enters the project.
"""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pandas as pd
import yaml
from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.harness import Options, read_rows, show
from benchmarks.self_training import DRAWS, SIZE, Images
from calitune.core import paths
from calitune.core.workspace import Workspace
from calitune.dataset.params import DataParams
from calitune.decisions.fitting import fit_calibration
from calitune.evaluation.forecasts import ece, equal_width_bins
from calitune.evaluation.scores import Predictions
from calitune.labelling.session import open_session
from calitune.network.inference import features_of, fuse_batchnorm
from calitune.network.params import RESNET_18
from calitune.pipeline.params import Params, load_params
from calitune.probe.probe import Trained
from calitune.reporting.charts import BLUE, GREY, ORANGE, SVG_SETTINGS
from stages import finetune, prepare, probe

BATCH = 50
ANSWERS, MORE_ANSWERS = (100, 200, 300), (600, 1200)
CHART = Path("labelling-curve.svg")  # in the working directory
PICKED, RANDOM, ALONE = "calitune next, self-trained", "random, self-trained", "random"


def on_table(scratch: Path, options: Options) -> None:
    project = scratch / "project"
    truth = _without_labels(options.table, project / paths.UNLABELLED)
    images = Images.of(options.table, scratch / "prepared", project / paths.FEATURE_CACHE)
    rows = []
    for draw in range(DRAWS):
        with contextlib.chdir(project):
            rows += [*_picked(images, truth, draw), _fine_tuned(images), *_random(images, draw)]
    _report(pd.DataFrame(rows))


def _report(figures: pd.DataFrame) -> None:
    means = figures.groupby(["model", "answers"]).mean()
    print(means.round(3).to_string())
    draw_chart(means["accuracy"], CHART)
    print(f"  The chart is {CHART}.")
    for model, name, goal in [(PICKED, "probe", 92), ("fine-tune", "fine-tune", 93)]:
        last = figures[(figures["model"] == model) & (figures["answers"] == ANSWERS[-1])]
        gap = last["validation"] - last["accuracy"]
        show(f"{name}, accuracy", last["accuracy"].mean(), _each(last["accuracy"]), least=goal)
        show(f"{name}, ECE", last["ECE"].mean(), _each(last["ECE"]), most=0.035)
        show(f"{name}, points from validation", gap.abs().mean(), _each(gap), most=4)


def _each(values: pd.Series) -> str:
    return "the draws gave " + ", ".join(f"{value:.3g}" for value in values)


def _without_labels(table: Path, folder: Path) -> dict[str, str]:
    """Copy the images that are not held out, and return their labels by file name."""
    folder.mkdir(parents=True)
    rows = [row for row in read_rows(table) if row["split"] != "test"]
    labels = {}
    for number, row in enumerate(rows):  # a file's own name may give its class away, or recur
        name = f"{number}{Path(row['path']).suffix}"
        shutil.copy(table.parent / row["path"], folder / name)
        labels[name] = row["label"]
    return labels


def _picked(images: Images, truth: dict[str, str], draw: int) -> Iterator[dict[str, object]]:
    data = {"source": paths.UNLABELLED.as_posix(), "image_size": SIZE, "split_seed": draw}
    paths.PARAMS.write_text(
        yaml.dump({"seed": draw, "data": data, "model": {"backbone": RESNET_18}})
    )
    paths.CORRECTIONS.write_text("id,new_label\n")
    shutil.rmtree(paths.LABELLING, ignore_errors=True)
    params, workspace = load_params(paths.PARAMS), Workspace()
    with open_session() as session:
        for answers in range(BATCH, ANSWERS[-1] + 1, BATCH):
            session.record({p.id: truth[Path(p.path).name] for p in session.next_batch(BATCH)})
            if answers in ANSWERS:
                shutil.rmtree(paths.PREPARED, ignore_errors=True)
                prepare.main(params, workspace)
                probe.main(params, workspace)
                yield {"model": PICKED, "answers": answers} | _scores("probe", images, params)


def _fine_tuned(images: Images) -> dict[str, object]:
    params = load_params(paths.PARAMS)
    finetune.main(params, Workspace())
    return {"model": "fine-tune", "answers": ANSWERS[-1]} | _scores("finetune", images, params)


def _scores(regime: str, images: Images, params: Params) -> dict[str, float]:
    trained = Trained.load(Workspace(), regime)
    model, val = trained.model, trained.val
    if model.card.classes != images.blank.card.classes:
        raise SystemExit("The answers lack a class of the test split, so it cannot judge them.")
    if regime == "finetune":
        features = features_of(fuse_batchnorm(model), images.held_out.images)
        images = replace(images, held_out_features=features)
    test = images.outputs(model)
    predictions = Predictions.of(test, fit_calibration(val, params.decision))
    bins = equal_width_bins(predictions.confidence, params.calibration.bins)
    return {
        "accuracy": 100 * test.hits().mean(),
        "validation": 100 * val.hits().mean(),
        "ECE": ece(predictions.confidence, predictions.correct, bins),
        "self-trained": float(model.card.training["self_training"] is True),
    }


def _random(images: Images, draw: int) -> Iterator[dict[str, object]]:
    """Accuracy from random labels, less as many as a project would hold out."""
    for answers in (*ANSWERS, *MORE_ANSWERS):
        labels = round(answers * (1 - DataParams().test_fraction))
        probes = images.probes(labels, draw, [False, "auto"] if answers in ANSWERS else [False])
        for name, each in zip((ALONE, RANDOM), probes, strict=False):
            accuracy = 100 * images.outputs(each.model).hits().mean()
            yield {"model": name, "answers": answers, "accuracy": accuracy}


def draw_chart(accuracy: pd.Series, path: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, colour, line in [(PICKED, BLUE, "o-"), (RANDOM, ORANGE, "s--"), (ALONE, GREY, "^:")]:
        axes.plot(accuracy[name], line, color=colour, label=name)
    axes.set(xscale="log", xlabel="Answers, held-out ones included", ylabel="Probe's accuracy (%)")
    axes.set_xticks(ticks := ANSWERS + MORE_ANSWERS, [f"{tick:,}" for tick in ticks])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with rc_context(SVG_SETTINGS):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
