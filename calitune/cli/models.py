"""`init`, `predict` and `export`: from images to a project, and from a bundle to answers."""

import sys
from collections.abc import Iterator
from pathlib import Path
from shlex import quote
from typing import Annotated

from typer import Argument, Exit, Option

from calitune.cli.options import Overrides
from calitune.core.errors import CalituneError

BundleFolder = Annotated[Path, Argument(help="A bundle, such as models/bundle.")]


def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where the project goes.")],
    data: Annotated[Path, Option(help="Your images: a folder or an .npz file.")],
    table: Annotated[str | None, Option(help="A label table inside that folder.")] = None,
    overrides: Overrides = None,
) -> None:
    """Make a git and DVC project for your own images."""
    from calitune.project import create_project

    create_project(folder, data, table, overrides or [])
    print(f"The project is committed. Next:\n  cd {quote(str(folder))}\n  dvc repro")


def predict(
    bundle: BundleFolder,
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Images, or folders of them.")],
    out: Annotated[Path, Option(help="The CSV file to write.")],
) -> None:
    """Write calibrated predictions. Exits with 1 if some images were unreadable."""
    from tqdm import tqdm

    from calitune.network.device import tune_process
    from calitune.serving.predictor import Prediction, Predictor, expand, write_csv

    _check_target(out, ".csv")
    if not (files := list(expand(paths))):
        raise CalituneError(f"there are no images in {', '.join(paths)}.")
    tune_process()
    predictor = Predictor(bundle)
    unreadable = []

    def readable() -> Iterator[Prediction]:
        for prediction in tqdm(predictor.predict(files), total=len(files), unit=" images", delay=1):
            if prediction.error:
                unreadable.append(prediction.path)
                tqdm.write(f"unreadable: {prediction.path}: {prediction.error}", file=sys.stderr)
            else:
                yield prediction

    write_csv(out, predictor.classes, readable())
    print(f"{out}: {len(files) - len(unreadable)} predicted, {len(unreadable)} unreadable.")
    raise Exit(bool(unreadable))


def export(
    bundle: BundleFolder,
    target: Annotated[Path, Argument(metavar="FILE.onnx", help="The file to write.")],
) -> None:
    """Export a bundle to ONNX: uint8 images in, calibrated probabilities out."""
    from calitune.serving.export import export_onnx

    _check_target(target, ".onnx")
    export_onnx(bundle, target)
    print(f"{target}: uint8 images (N, size, size, 3) to calibrated probabilities (N, classes).")


def _check_target(path: Path, suffix: str) -> None:
    """A slip in the order of arguments must not cost an image or a folder."""
    if path.exists() and not (path.is_file() and path.suffix.lower() == suffix):
        raise CalituneError(f"{path} exists and is no {suffix} file, so it is not overwritten.")
