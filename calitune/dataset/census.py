"""What `prepare` found, and how it is shown: the counts as text, and a contact sheet."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from pydantic import Field

from calitune.core.dataset import SPLITS, DatasetInfo
from calitune.core.errors import abridge
from calitune.core.facts import AnyFacts
from calitune.core.files import atomic
from calitune.core.records import Record
from calitune.core.shape import Size
from calitune.core.split import Split
from calitune.core.task import Task, TaskName
from calitune.dataset.entries import Entry, Relabelled, Skipped, by_key

CLASSES_SHOWN = 30  # in the terminal
SHEET_ROWS, SHEET_COLUMNS = 20, 8  # one row per class
SIDE, GAP, CAPTION = 112, 4, 22  # pixels on the sheet


class Census(Record):
    classes: list[str]
    counts: dict[str, list[int]]  # split -> images of each class
    image_size: Size  # that the network sees
    own_size: Size | None = None  # of a typical training image
    fit: str
    grouped: bool
    skipped: list[Skipped]
    findings: list[AnyFacts]
    relabelled: list[Relabelled] = Field(default=[])
    choices: list[str] = Field(default=[])  # what was decided for the user, in words
    task_name: TaskName = "single"
    images: dict[str, int]  # by split; for multi-label this is not the sum of `counts`
    seen: int = 0  # images that were set aside, since a bundle has learnt from them or their group


def count_images(entries: Sequence[Entry], info: DatasetInfo) -> Census:
    """A census with the counts per split and class. The caller adds findings and choices."""
    counts = Counter((entry.split, label) for entry in entries for label in entry.labels)
    sizes = Counter(entry.split for entry in entries)
    splits = [split for split in SPLITS if sizes[split]]
    return Census(
        classes=info.classes,
        task_name=info.task_name,
        counts={split: [counts[split, name] for name in info.classes] for split in splits},
        images={split: sizes[split] for split in splits},
        image_size=info.input_size,
        fit=info.preprocessing.fit,
        grouped=any(entry.group for entry in entries),
        skipped=[],
        findings=[],
    )


def describe(census: Census) -> str:
    """The counts and the choices as text for the terminal, without the findings."""
    lines = [*(_count_table(census) if census.counts else []), *census.choices]
    if changes := [f"{row.id} ({row.old} to {row.new})" for row in census.relabelled]:
        lines.append(f"Relabelled {len(changes):,}: {abridge(changes, 5)}")
    by_reason = by_key((file.reason, file.id) for file in census.skipped)
    lines += [f"Skipped {len(ids):,} ({why}): {abridge(ids, 5)}" for why, ids in by_reason.items()]
    return "\n".join(lines)


def _count_table(census: Census) -> list[str]:
    # The names come last, where neither their length nor their script can shift the columns.
    def line(cells: Sequence[object], name: str) -> str:
        return "".join(f"{cell:>8}" for cell in cells) + f"  {name}"

    columns = list(census.counts.values())
    rows = list(zip(zip(*columns, strict=True), census.classes, strict=True))
    if len(rows) <= CLASSES_SHOWN:
        body = [line(*row) for row in rows]
    else:
        rows.sort(key=lambda row: -sum(row[0]))
        gap = line(["..."] * len(columns), f"{len(rows) - 20:,} classes of sizes in between")
        body = [*(line(*row) for row in rows[:10]), gap, *(line(*row) for row in rows[-10:])]
    is_multi = census.task_name == "multi"
    in_all = f"images, with {len(rows):,} labels" if is_multi else f"in all {len(rows):,} classes"
    total = line([census.images[split] for split in census.counts], in_all)
    return [line(list(census.counts), "label" if is_multi else "class"), *body, total]


def write_contact_sheet(path: Path, pool: Split, task: Task) -> None:
    classes, flags = task.classes, task.one_hot(pool.targets)
    shown = _evenly_spaced(np.arange(len(classes)), SHEET_ROWS)
    row_height = CAPTION + SIDE + GAP
    sheet = Image.new(
        "RGB", (GAP + SHEET_COLUMNS * (SIDE + GAP), len(shown) * row_height), "#e8e8e8"
    )
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for row, label in enumerate(shown):
        name = classes[label][:80]
        # Pillow's own font has Latin letters only.
        caption = name if name.isascii() else f"class {label + 1} of {len(classes)}"
        pen.text((GAP, row * row_height + GAP), caption, "black", font)
        has_it = flags[:, label] == 1
        for place, index in enumerate(_evenly_spaced(np.flatnonzero(has_it), SHEET_COLUMNS)):
            picture = Image.fromarray(pool.images[index])
            picture = picture.resize(
                [max(1, side * SIDE // max(picture.size)) for side in picture.size]
            )
            sheet.paste(picture, (GAP + place * (SIDE + GAP), row * row_height + CAPTION))
    with atomic(path) as scratch:
        sheet.save(scratch, "JPEG", quality=88)


def _evenly_spaced(items: np.ndarray, most: int) -> np.ndarray:
    return items[np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)]
