"""`predict` and `export`: from a bundle to answers."""

import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from calitune.core import progress
from calitune.core.errors import CalituneError
from calitune.core.paths import PARAMS
from calitune.core.user_files import new_folder, output_file

BundleFolder = Annotated[Path, Argument(help="A bundle, such as models/bundle.")]
BundleOrGraph = Annotated[
    Path, Argument(help="A bundle, such as models/bundle, or an .onnx file exported from one.")
]


def predict(
    bundle: BundleOrGraph,
    paths: Annotated[
        list[str], Argument(metavar="PATH...", help="Images, folders of them, or .npz files.")
    ],
    out: Annotated[Path, Option(help="The CSV file to write.")],
    details: Annotated[
        bool, Option("--details", help="Add each referral's reason, and the prediction set.")
    ] = False,
    heatmaps: Annotated[
        Path | None, Option(metavar="DIR", help="Save a heatmap per image, in a new folder.")
    ] = None,
) -> None:
    """Write calibrated predictions. Exits with 1 if some images were unreadable."""
    from calitune.prediction.batch import Tally, saving_heatmaps, write_csv
    from calitune.prediction.inputs import count_images, gather
    from calitune.prediction.predictor import load_engine, predictions_of
    from calitune.reporting.findings import message_of

    in_folder = new_folder(heatmaps) if heatmaps else nullcontext()
    with progress.shown(sys.stderr):
        with output_file(out) as table, in_folder as drawn:
            if not (count := count_images(paths)):
                raise CalituneError(f"there are no images in {', '.join(paths)}.")
            engine = load_engine(bundle)
            tally = Tally(engine.bundle)
            predictions = predictions_of(engine, gather(paths), heatmaps is not None)
            predictions = tally.counting(progress.track(predictions, "predicting", count))
            predictions = saving_heatmaps(drawn, predictions) if drawn else predictions
            write_csv(table, engine.bundle.classes, predictions, details)
            if not tally.predicted:
                raise CalituneError(f"no image could be read, so {out} was not written.")
        print(f"{out}: {tally.predicted} predicted, {tally.unreadable} unreadable.")
        print(tally.referrals(), flush=True)
        if heatmaps and engine.bundle.task_name == "multi":
            progress.say("Each heatmap is of the image's most probable label.")
        for caveat in engine.bundle.calibration.caveats:
            progress.say(message_of(caveat))
        progress.say(tally.warnings())
    raise Exit(bool(tally.unreadable))


def export(
    bundle: BundleFolder,
    target: Annotated[Path, Argument(metavar="FILE.onnx", help="The file to write.")],
    details: Annotated[
        bool, Option("--details", help="Add the label, the referral and the set as outputs.")
    ] = False,
    int8: Annotated[
        bool, Option("--int8", help="In the bundle's project: a faster graph, quantised to int8.")
    ] = False,
) -> None:
    """Export a bundle to ONNX: uint8 images in, calibrated probabilities out."""
    from calitune.bundle import open_bundle

    described = open_bundle(bundle)
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise CalituneError("export needs ONNX: install calitune's `onnx` extra.")
    from calitune.deployment.export import DETAILS, export_onnx

    with output_file(target) as file:
        if int8:
            _export_int8(bundle, file, details)
        else:
            export_onnx(bundle, file, details)
    print(f"{target}: uint8 images (N, size, size, 3) to calibrated probabilities (N, classes).")
    if details:
        print(f"Its other outputs are {', '.join(DETAILS)}.")
    elif described.task_name == "multi":
        print("A label is given where its probability reaches the metadata's label_thresholds.")
    elif not (rule := described.calibration.rule).picks_most_probable:
        print(
            f"The rule is {rule.name}, so the label is not always the most probable class. Get "
            "it from `Predictor`, from a graph exported with --details, or by the metadata's "
            "label_weights."
        )


def _export_int8(bundle: Path, target: Path, details: bool) -> None:
    from calitune.deployment.int8 import Training, comparison, export_int8
    from calitune.pipeline.params import load_params

    training = Training.of_project(bundle)
    bins = load_params(PARAMS).calibration.bins
    print(comparison(*export_int8(bundle, training, target, details), bins))
