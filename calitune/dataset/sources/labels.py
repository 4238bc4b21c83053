"""Each image's labels and the task that they make, whether a table or an array gives them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from calitune.core.errors import CalituneError, abridge
from calitune.core.task import UNKNOWN, TaskName
from calitune.dataset.params import DataParams


@dataclass(frozen=True, slots=True)
class Labels:
    present: tuple[str, ...]
    unknown: tuple[str, ...] = ()


def labels_in_flags(flags: np.ndarray, names: Sequence[str], params: DataParams) -> list[Labels]:
    meaning = {"absent": 0, "present": 1, "left_out": UNKNOWN}[params.unknown_labels]

    def having(value: int, row: list[int]) -> tuple[str, ...]:
        return tuple(sorted(name for name, cell in zip(names, row, strict=True) if cell == value))

    rows = np.where(flags == UNKNOWN, meaning, flags).tolist()
    return [Labels(having(1, row), having(UNKNOWN, row)) for row in rows]


def choose_task(rows: Sequence[Labels], places: Iterable[str], params: DataParams) -> TaskName:
    """`places` says where each row is, for a message."""
    several = [
        f"{place} ({' and '.join(row.present)})"
        for place, row in zip(places, rows, strict=True)
        if len(row.present) > 1
    ]
    if several and params.task == "single":
        raise CalituneError(
            f"data.task is single, and the source is multi-label: {abridge(several, 3)}. Set "
            "data.task to auto, or keep one label an image."
        )
    return "multi" if several or params.task == "multi" else "single"


def why_unusable(row: Labels, task: TaskName, columns: Sequence[str] | None) -> str | None:
    if task == "multi":
        return "every label is unknown" if columns and len(row.unknown) == len(columns) else None
    if row.present:
        return None
    return "no label; data.task: multi keeps such images" if columns else "no label in the table"
