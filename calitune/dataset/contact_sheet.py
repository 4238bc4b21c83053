"""A sheet of prepared pictures, a row a class, so that a person sees what the model will."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from calitune.core.files import atomic
from calitune.records.split import Split

MOST_CLASSES, COLUMNS = 20, 8
SIDE, GAP, CAPTION = 112, 4, 22  # pixels


def write_contact_sheet(path: Path, pool: Split, classes: Sequence[str]) -> None:
    shown = _spread(np.arange(len(classes)), MOST_CLASSES)
    row_height = CAPTION + SIDE + GAP
    sheet = Image.new("RGB", (GAP + COLUMNS * (SIDE + GAP), len(shown) * row_height), "#e8e8e8")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for row, label in enumerate(shown):
        name = classes[label][:80]
        # Pillow's own font has Latin letters only.
        caption = name if name.isascii() else f"class {label + 1} of {len(classes)}"
        pen.text((GAP, row * row_height + GAP), caption, "black", font)
        has_it = pool.targets == label if pool.targets.ndim == 1 else pool.targets[:, label] == 1
        for place, index in enumerate(_spread(np.flatnonzero(has_it), COLUMNS)):
            picture = Image.fromarray(pool.images[index]).resize((SIDE, SIDE))
            sheet.paste(picture, (GAP + place * (SIDE + GAP), row * row_height + CAPTION))
    with atomic(path) as scratch:
        sheet.save(scratch, "JPEG", quality=88)


def _spread(items: np.ndarray, most: int) -> np.ndarray:
    return items[np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)]
