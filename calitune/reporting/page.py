"""The report: one HTML file with no script, whose pictures and charts are inside it."""

import io
import platform
from base64 import b64encode
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from calitune.dataset.store import Store
from calitune.reporting import charts, words
from calitune.reporting.results import Details

PACKAGES = ("calitune", "torch", "torchvision", "timm", "numpy", "dvc")
TABLE_CLASSES = 12  # with more, the confusion matrix is a picture
CONFUSIONS_LISTED = 10
THUMBNAIL = 224


@dataclass(frozen=True)
class Run:
    """What the pipeline's stages wrote, as read from their files."""

    details: Details
    findings: list[dict[str, Any]]
    census: dict[str, Any]
    history: list[dict[str, float]]
    diagnosis: dict[str, Any]
    costs: dict[str, dict[str, Any]]  # by regime
    params: dict[str, Any]


def render(run: Run, held_out: Store) -> str:
    environment = Environment(
        loader=PackageLoader("calitune.reporting"),
        autoescape=True,  # class and file names are users' text
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": words.percent,
        "number": words.number,
        "count": "{:,}".format,
        "svg": lambda content: _data_url("image/svg+xml", content),
    }
    regimes = run.details["regimes"]
    classes = run.details["classes"]
    return environment.get_template("report.html").render(
        **vars(run),
        words=words,
        charts=charts,
        regimes=regimes,
        classes=classes,
        confusions={r: _confusion(a["test"], len(classes)) for r, a in regimes.items()},
        mistakes={r: _mistakes(a["test"]["mistakes"], held_out) for r, a in regimes.items()},
        settings=_flattened(run.params),
        versions={"Python": platform.python_version()} | {name: version(name) for name in PACKAGES},
    )


def _confusion(test: dict[str, Any], classes: int) -> dict[str, Any]:
    true, predicted, count = (test["confusion"][key] for key in ("true", "predicted", "count"))
    counts = np.zeros((classes, classes), int)
    counts[true, predicted] = count
    wrong = [cell for cell in zip(true, predicted, count, strict=True) if cell[0] != cell[1]]
    return {
        "as_table": classes <= TABLE_CLASSES,
        "counts": counts,
        "shares": counts / np.maximum(counts.sum(axis=1, keepdims=True), 1),
        "commonest": sorted(wrong, key=lambda cell: -cell[2])[:CONFUSIONS_LISTED],
    }


def _mistakes(columns: dict[str, list[Any]], held_out: Store) -> list[dict[str, Any]]:
    return [
        {name: values[place] for name, values in columns.items()}
        | {"id": str(held_out.ids[row]), "picture": _picture(held_out.images[row])}
        for place, row in enumerate(columns["row"])
    ]


def _picture(pixels: np.ndarray) -> str:
    image = Image.fromarray(np.array(pixels))
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=92)
    return _data_url("image/jpeg", file.getvalue())


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{b64encode(content).decode()}"


def _flattened(values: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Dotted keys and YAML's words, as `dvc exp run -S` takes them."""
    flat: dict[str, str] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        elif value is None:
            flat[prefix + key] = "null"
        else:
            flat[prefix + key] = str(value).lower() if isinstance(value, bool) else str(value)
    return flat
