"""Calibrated predictions from a bundle, on any number of files."""

import csv
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, tee
from pathlib import Path

import numpy as np

from calitune.core.errors import CalituneError
from calitune.core.files import DECIMALS, atomic
from calitune.core.tables import spreadsheet_text
from calitune.dataset.images import find_images, load_images
from calitune.network.classifier import Classifier
from calitune.network.device import place
from calitune.network.inference import accelerated, batch_size, logits_of
from calitune.serving.bundle import Bundle

AnyPath = str | os.PathLike[str]
COLUMNS = ["path", "label", "confidence", "refer"]


@dataclass(frozen=True)
class Prediction:
    """For an unreadable image, `error` says why, there is no label, and `refer` is true."""

    path: str
    label: str | None = None
    confidence: float | None = None
    refer: bool = True  # whether a person should decide
    probabilities: dict[str, float] = field(default_factory=dict)
    error: str | None = None


class Predictor:
    """A bundle, loaded. It needs no network and no project."""

    def __init__(self, bundle: AnyPath) -> None:
        self._bundle = Bundle.open(Path(bundle))
        self._model = accelerated(place(Classifier.load(Path(bundle))))
        self.classes = self._bundle.classes

    def predict(self, paths: AnyPath | Iterable[AnyPath]) -> Iterator[Prediction]:
        """A prediction for each file, and each image below each folder, in order, as they come."""
        names, files = tee(expand(paths))
        pictures = load_images(map(Path, files), self._bundle.preprocessing)
        loaded = zip(names, pictures, strict=True)
        step = batch_size(self._bundle.preprocessing.size, self._model.device)
        while batch := list(islice(loaded, step)):
            results = self._results([p for _, p in batch if isinstance(p, np.ndarray)])
            for name, picture in batch:
                if isinstance(picture, CalituneError):
                    yield Prediction(name, error=str(picture))
                    continue
                row, refer = next(results)
                probabilities = dict(zip(self.classes, row.tolist(), strict=True))
                label = self.classes[row.argmax()]
                yield Prediction(name, label, probabilities[label], bool(refer), probabilities)

    def _results(self, pictures: list[np.ndarray]) -> Iterator[tuple[np.ndarray, np.bool]]:
        calibration = self._bundle.calibration
        probabilities = calibration.probabilities(logits_of(self._model, np.stack(pictures)))
        yield from zip(probabilities, calibration.refer(probabilities), strict=True)


def expand(paths: AnyPath | Iterable[AnyPath]) -> Iterator[str]:
    """Files as they were given, and a folder's images behind the folder as it was given."""
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        given = os.fspath(path)
        if Path(given).is_dir():
            for image in find_images(Path(given)):
                yield os.path.join(given, image.relative_to(given))  # noqa: PTH118
        else:
            yield given


def write_csv(path: Path, classes: list[str], predictions: Iterable[Prediction]) -> None:
    if {name.casefold() for name in classes} & set(COLUMNS):
        classes = [f"p_{name}" for name in classes]  # or two columns would have one name
    with (
        atomic(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*COLUMNS, *map(spreadsheet_text, classes)])
        for p in predictions:
            confidence, *rest = (
                f"{v:.{DECIMALS}f}" for v in (p.confidence, *p.probabilities.values())
            )
            text = [spreadsheet_text(p.path), spreadsheet_text(p.label or "")]
            writer.writerow([*text, confidence, str(p.refer).lower(), *rest])
