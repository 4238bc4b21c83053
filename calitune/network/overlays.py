"""Stored heatmaps, and drawing them over pictures. The report can show them without torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from calitune.core.files import atomic, reading

if TYPE_CHECKING:  # prediction does without pandas
    from calitune.core.split import Pictures

MAPS_KEPT = 36  # three times what the report shows, since the calibration and the rule pick those

SHOWN_SIDE = 224  # a smaller picture is enlarged to this
GLOW = (255, 40, 0)


@dataclass(frozen=True)
class Heatmaps:
    rows: np.ndarray  # (n,) of a split
    labels: np.ndarray  # (n,) the class whose evidence each map shows
    heat: np.ndarray  # (n, side, side) uint8

    def overlays(
        self, images: "Pictures", rows: list[int], labels: list[int]
    ) -> dict[int, np.ndarray]:
        """The overlay on `images[row]`, by row, for each pair of row and label that has a map."""
        wanted = set(zip(rows, labels, strict=True))
        kept = zip(self.rows.tolist(), self.labels.tolist(), self.heat, strict=True)
        return {
            row: overlay(images[row], heat) for row, label, heat in kept if (row, label) in wanted
        }

    def save(self, path: Path) -> None:
        with atomic(path) as scratch, scratch.open("wb") as file:
            np.savez_compressed(file, rows=self.rows, labels=self.labels, heat=self.heat)

    @classmethod
    def load(cls, path: Path) -> "Heatmaps":
        with reading(path), np.load(path) as arrays:
            return cls(arrays["rows"], arrays["labels"], arrays["heat"])


def overlay(pixels: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """The heat in red over the picture in grey, so that no colour of its own passes for heat."""
    size = (max(len(pixels), SHOWN_SIDE),) * 2
    smooth = Image.Resampling.BICUBIC
    grey = Image.fromarray(np.array(pixels)).convert("L").resize(size, smooth).convert("RGB")
    opacity = Image.fromarray((heat * 0.7).astype(np.uint8)).resize(size, smooth)
    return np.asarray(Image.composite(Image.new("RGB", size, GLOW), grey, opacity))
