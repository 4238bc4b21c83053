"""The report: one HTML file with no script, whose pictures and charts are inside it."""

import io
import platform
from base64 import b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from calitune.bundle import Provenance
from calitune.checks.stored import Audit, Diagnosis
from calitune.core.callers import as_typed
from calitune.core.card import Cost, Epoch
from calitune.core.facts import Facts
from calitune.core.shape import Shape
from calitune.core.split import Split
from calitune.dataset.census import Census
from calitune.dataset.entries import by_key
from calitune.evaluation.stored import Confusion, Evaluation
from calitune.reporting import charts, findings, tables, words
from calitune.reporting.answer import answer_of
from calitune.version import VERSION

PACKAGES = ("torch", "torchvision", "timm", "numpy", "dvc")
TABLE_CLASSES = 12  # with more, the confusion matrix is a picture
CONFUSIONS_LISTED = 10
GROUPS_SHOWN = 6
THUMBNAIL = 224


@dataclass(frozen=True)
class Contents:
    """What the page shows. It leaves out the sections whose optional parts are missing."""

    evaluation: Evaluation  # with held-out figures
    findings: Sequence[Facts]
    held_out: Split  # the pictures, in the order of the evaluated rows
    params: Mapping[str, object] = field(default_factory=dict)  # by dotted key
    census: Census | None = None
    history: Sequence[Epoch] = ()
    diagnosis: Diagnosis | None = None
    costs: Mapping[str, Cost] = field(default_factory=dict)  # by regime
    audit: Audit | None = None
    pool: Split | None = None  # the pictures that the audit's rows index
    # By row, a uint8 picture and the class whose evidence it shows.
    heatmaps: Mapping[int, tuple[np.ndarray, int]] = field(default_factory=dict)
    contact_sheet: bytes | None = None  # a JPEG
    commit: str = ""  # that the run started from
    provenance: Provenance | None = None  # the bundle's


@dataclass(frozen=True)
class Matrix:
    counts: np.ndarray  # (K, K), true by predicted
    proportions: np.ndarray  # of each row
    commonest: list[tuple[int, int, int]]  # mistakes, as true, predicted and count


def render(contents: Contents) -> str:
    environment = Environment(
        loader=PackageLoader("calitune.reporting"),
        autoescape=True,  # class and file names are users' text
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    classes = contents.evaluation.classes
    environment.filters |= {
        "percent": words.percent,
        "number": words.number,
        "count": "{:,}".format,
        "svg": lambda content: _data_url("image/svg+xml", content),
        "jpeg": lambda content: _data_url("image/jpeg", content),
        "picture": _picture,
        "matrix": lambda confusion: _matrix(confusion, len(classes)),
    }
    environment.globals |= {
        "run": contents,
        "answer": answer_of(contents.evaluation, contents.findings),
        "evaluation": contents.evaluation,
        "classes": classes,
        "task": contents.evaluation.task_name,
        "is_multi_label": contents.evaluation.task_name == "multi",
        "few_classes": len(classes) <= TABLE_CLASSES,
        "groups": _groups_to_show(contents.pool) if contents.pool else {},
        "today": datetime.now(UTC).date(),
        "words": words,
        "findings": findings,
        "tables": tables,
        "charts": charts,
        "zip": zip,
    }
    settings = {key: as_typed(value) for key, value in contents.params.items()}
    return environment.get_template("report.html").render(settings=settings, versions=_versions())


def _groups_to_show(pool: Split) -> dict[str, list[int]]:
    """The rows of a few groups, by name: from the largest to the smallest, at even steps."""
    every = by_key((str(name), row) for row, name in enumerate(pool.subjects)).items()
    groups = sorted((each for each in every if len(each[1]) > 1), key=lambda each: -len(each[1]))
    places = np.linspace(0, len(groups) - 1, min(GROUPS_SHOWN, len(groups))).astype(int)
    return dict(groups[place] for place in places)


def _matrix(confusion: Confusion, classes: int) -> Matrix:
    counts = np.zeros((classes, classes), int)
    counts[confusion.true, confusion.predicted] = confusion.count
    cells = zip(confusion.true, confusion.predicted, confusion.count, strict=True)
    wrong = [(true, predicted, count) for true, predicted, count in cells if true != predicted]
    return Matrix(
        counts=counts,
        proportions=counts / np.maximum(counts.sum(axis=1, keepdims=True), 1),
        commonest=sorted(wrong, key=lambda cell: -cell[2])[:CONFUSIONS_LISTED],
    )


def _picture(pixels: np.ndarray, side: int = THUMBNAIL) -> str:
    image = Image.fromarray(np.array(pixels))
    image.thumbnail(Shape(*image.size).scaled(side / Shape(*image.size).side))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=92)
    return _data_url("image/jpeg", file.getvalue())


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{b64encode(content).decode()}"


def _versions() -> dict[str, str]:
    found = {"Python": platform.python_version(), "calitune": VERSION}
    for name in PACKAGES:
        with suppress(PackageNotFoundError):  # an install for serving has few of them
            found[name] = version(name)
    return found
