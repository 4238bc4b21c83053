"""A CSV of labels and logits, as arrays."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from calitune.core import progress
from calitune.core.errors import CalituneError, abridge
from calitune.core.tables import column, read_table, title_of
from calitune.core.task import JOINER
from calitune.dataset.sources.label_cells import flags_in_columns, split_cell
from calitune.evaluation.logit_columns import as_spelt_in, class_indices, in_order, refuse_strangers

ROW_NAMES = re.compile(r"|unnamed: \d+|index|id|path", re.IGNORECASE)  # pandas leaves the first 3
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
GROUPED_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Form:
    """What the user has said about the files. None stands for the usual column or array."""

    logits: str | None = None  # of a CSV's columns, several, between commas
    labels: str | None = None  # likewise, where each label has a column of 0 and 1
    groups: str | None = None
    probabilities: bool = False
    task: str = "auto"
    label_separator: str | None = None


def csv_arrays(path: Path, form: Form, known_order: list[str] | None) -> dict[str, np.ndarray]:
    """`known_order` holds the validation file's classes, when this is the held-out file."""
    labels, chosen = _listed(form.labels) or ["label"], _listed(form.logits)
    table = read_table(path, [*labels, *chosen, *filter(None, [form.groups])])
    if table.empty:
        raise CalituneError(f"{path} has no rows.")
    if labels[0].lower() == "label" and title_of(table, "confidence") and title_of(table, "refer"):
        raise CalituneError(
            f"{path} was written by `calitune predict`: its `label` is the prediction, not the "
            "truth. To score a bundle on labelled images, use `calitune evaluate`."
        )
    chosen = [name if name in table else str(title_of(table, name)) for name in chosen]
    group = title_of(table, form.groups or "group")
    if len(labels) > 1:
        arrays = _with_label_columns(table, labels, chosen)
    else:
        others = [title for title in table if title not in (title_of(table, labels[0]), group)]
        cells = column(table, labels[0])
        names = chosen or in_order([title for title in others if not _names_rows(title, cells)])
        arrays = _with_label_cells(table, cells, names, form, known_order)
    if group:
        # A row without a group is a group of its own.
        groups = zip(column(table, group), table.index, strict=True)
        arrays["groups"] = np.array([cell or f" {line}" for cell, line in groups])
    return arrays


def _listed(names: str | None) -> list[str]:
    return [name.strip() for name in names.split(",")] if names else []


def _with_label_columns(
    table: pd.DataFrame, labels: list[str], logits: list[str]
) -> dict[str, np.ndarray]:
    if len(logits) != len(labels) or len({*logits, *labels}) < 2 * len(labels):
        raise CalituneError(
            f"--labels names {len(labels)} columns, so --logits must name {len(labels)} others, "
            "in the same order."
        )
    pairs = (f"{logit} for {label}" for logit, label in zip(logits, labels, strict=True))
    progress.say(f"{table.attrs['name']}: took {abridge(pairs, 20)}.")
    flags = flags_in_columns(table, labels)
    return {"logits": _values(table, logits), "labels": flags, "classes": np.array(labels)}


def _with_label_cells(
    table: pd.DataFrame,
    cells: list[str],
    names: list[str],
    form: Form,
    known_order: list[str] | None,
) -> dict[str, np.ndarray]:
    where = table.attrs["name"]
    if not names:
        raise CalituneError(f"{where} needs a column of logits for each class beside its labels.")
    if len(set(names)) < len(names):
        raise CalituneError(f"{where} has two columns named {max(names, key=names.count)!r}.")
    separator = form.label_separator or JOINER
    several = any(separator in cell and cell not in names for cell in cells)
    is_multi = len(names) > 1 and (form.task == "multi" or (form.task == "auto" and several))
    parts = [split_cell(cell, separator) if is_multi else (cell,) for cell in cells]
    labels = [label for part in parts for label in part]
    rows = [row for row, part in enumerate(parts) for _ in part]  # of each of `labels`

    values = _values(table, names)
    if not form.logits and len(names) > 1:
        _refuse_counters(table, names)
        refuse_strangers(where, names, values, labels)
    what = "the logit of label 1" if len(names) == 1 else f"{len(names):,} classes"
    progress.say(f"{where}: took {abridge(names, 20)} for {what}.")
    if len(names) == 1:
        names = ["0", "1"]
    elif known_order and known_order != names and sorted(known_order) == sorted(names):
        _require_named_labels(table, labels, names)

    targets = indices = class_indices(table.iloc[rows], labels, names)
    if is_multi:
        targets = np.zeros(values.shape, np.int8)
        targets[rows, indices] = 1
    return {"logits": values, "labels": targets, "classes": np.array(names)}


def _names_rows(title: str, labels: list[str]) -> bool:
    return bool(ROW_NAMES.fullmatch(title)) and title not in labels


def _refuse_counters(table: pd.DataFrame, names: list[str]) -> None:
    counter = [str(number) for number in range(len(table) + 1)]
    for name in names:
        if len(table) >= 10 and table[name].tolist() in (counter[:-1], counter[1:]):
            raise CalituneError(
                f"{table.attrs['name']}: the column {name!r} counts rows. Remove it."
            )


def _values(table: pd.DataFrame, names: list[str]) -> np.ndarray:
    cells = [[cell.replace("−", "-") for cell in row] for row in table[names].to_numpy()]
    # 1,234 alone could be either; a cell such as 0,5 shows that commas are decimal.
    commas = [cell for row in cells for cell in row if "," in cell]
    mark = "," if not all(map(GROUPED_THOUSANDS.fullmatch, commas)) else "."
    values = np.empty((len(cells), len(names)))
    for row, texts in enumerate(cells):
        for place, text in enumerate(texts):
            number = text.replace(mark, ".").removesuffix("%").strip()
            if not NUMBER.fullmatch(number):
                raise CalituneError(
                    f"{table.attrs['name']}, line {table.index[row]}, column {names[place]!r}: "
                    f"{text!r} is not a finite number such as -1234.5. Every column but label, "
                    "group, id and path must hold logits, unless --logits A,B,C names them."
                )
            values[row, place] = float(number) / (100 if text.endswith("%") else 1)
    return values


def _require_named_labels(table: pd.DataFrame, labels: list[str], names: list[str]) -> None:
    spelt = {as_spelt_in(names, label) for label in set(labels)}
    if spelt.isdisjoint(names) and all(label.isdecimal() for label in spelt):
        raise CalituneError(
            f"{table.attrs['name']} has its columns in another order than the validation file, "
            "so its numbered labels could follow either. Use one order, or names as labels."
        )
