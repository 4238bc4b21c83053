"""Stored heatmaps, and drawing them over pictures. The report can show them without torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from calitune.core.files import atomic, reading
from calitune.core.shape import Shape

if TYPE_CHECKING:  # prediction does without pandas
    from calitune.core.outputs import Outputs
    from calitune.core.split import Pictures

MAPS_KEPT = 24  # more than the report shows, since the calibration and the rule pick those

SHOWN_SIDE = 224  # a smaller picture is enlarged to this
COMMONER = 1.5  # times as many images make a class the ordinary one of two
GLOW = (255, 40, 0)


@dataclass(frozen=True)
class Heatmaps:
    rows: np.ndarray  # (n,) of a split
    labels: np.ndarray  # (n,) the class whose evidence each map shows
    heat: np.ndarray  # (n, h, w) uint8

    def overlays(self, images: "Pictures") -> dict[int, tuple[np.ndarray, int]]:
        """By row, the overlay on `images[row]` and the class that it shows."""
        kept = zip(self.rows.tolist(), self.labels.tolist(), self.heat, strict=True)
        return {row: (overlay(images[row], heat), label) for row, label, heat in kept}

    def save(self, path: Path) -> None:
        with atomic(path) as scratch, scratch.open("wb") as file:
            np.savez_compressed(file, rows=self.rows, labels=self.labels, heat=self.heat)

    @classmethod
    def load(cls, path: Path) -> "Heatmaps":
        with reading(path), np.load(path) as arrays:
            return cls(arrays["rows"], arrays["labels"], arrays["heat"])


def classes_to_show(outputs: "Outputs") -> np.ndarray:
    """(N,) the class whose evidence explains each row, if it is a mistake: the one that was missed.

    For a false alarm it is the class that was given, since nothing shows where a part is good.
    """
    truth = outputs.task.one_hot(outputs.targets)
    given = np.where(truth == 0, outputs.logits, -np.inf).argmax(axis=1)
    if not outputs.task.exclusive:
        return np.asarray(given)
    counts = truth.sum(axis=0)
    return np.where(counts[outputs.targets] > COMMONER * counts[given], given, outputs.targets)


def hottest(heat: np.ndarray, stored: Shape, own: Shape, fit: str) -> tuple[int, int]:
    """The (x, y) of the strongest evidence, in the pixels of a file of the shape `own`."""
    place = (np.array(np.unravel_index(heat.argmax(), heat.shape)) + 0.5) / heat.shape - 0.5
    scales = np.divide(own, stored)
    scale = {"squash": scales, "pad": scales.max(), "crop": scales.min()}[fit]
    y, x = (place * stored * scale + np.divide(own, 2)).clip(0, np.subtract(own, 1)).astype(int)
    return int(x), int(y)


def overlay(pixels: np.ndarray, heat: np.ndarray, shape: Shape | None = None) -> np.ndarray:
    """The heat in red over the picture in grey, so that no colour of its own passes for heat.

    It has the proportions of `shape`, which undoes a squash.
    """
    stored = Shape.of(pixels.shape)
    shape = shape or stored
    size = shape.scaled(max(stored.side, SHOWN_SIDE) / shape.side)[::-1]
    smooth = Image.Resampling.BICUBIC
    grey = Image.fromarray(np.array(pixels)).convert("L").resize(size, smooth).convert("RGB")
    opacity = Image.fromarray((heat * 0.7).astype(np.uint8)).resize(size, smooth)
    return np.asarray(Image.composite(Image.new("RGB", size, GLOW), grey, opacity))
