"""A CSV of labels and logits, as arrays."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from calitune.core import progress
from calitune.core.errors import CalituneError
from calitune.core.tables import column, read_table, title_of
from calitune.core.text import some
from calitune.dataset.logit_columns import as_spelt_in, class_indices, in_order, refuse_strangers

ROW_NAMES = re.compile(r"|unnamed: \d+|index|id|path", re.IGNORECASE)  # pandas leaves the first 3
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
GROUPED_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Names:
    """The columns or arrays that the user has named, in place of the usual ones."""

    logits: str | None = None  # of a CSV's columns, several, between commas
    labels: str | None = None
    groups: str | None = None


def csv_arrays(path: Path, given: Names, known_order: list[str] | None) -> dict[str, np.ndarray]:
    """`known_order` holds the validation file's classes, when this is the held-out file."""
    label, group = given.labels or "label", given.groups or "group"
    chosen = [name.strip() for name in given.logits.split(",")] if given.logits else []
    table = read_table(path, [label, *chosen, *filter(None, [given.groups])])
    if table.empty:
        raise CalituneError(f"{path} has no rows.")
    if label.lower() == "label" and title_of(table, "confidence") and title_of(table, "refer"):
        raise CalituneError(
            f"{path} was written by `calitune predict`: its `label` is the prediction, not the "
            "truth. To score a bundle on labelled images, use `calitune evaluate`."
        )
    labels = column(table, label)
    if chosen:
        names = [name if name in table else str(title_of(table, name)) for name in chosen]
    else:
        special = title_of(table, label), title_of(table, group)
        names = in_order([t for t in table if t not in special and not _names_rows(t, labels)])
    if not names:
        raise CalituneError(f"{path} needs a column of logits for each class beside `{label}`.")
    if len(set(names)) < len(names):
        raise CalituneError(f"{path} has two columns named {max(names, key=names.count)!r}.")

    values = _values(table, names)
    if not chosen and len(names) > 1:
        _refuse_counters(table, names)
        refuse_strangers(str(path), names, values, labels)
    what = "the logit of label 1" if len(names) == 1 else f"{len(names):,} classes"
    progress.say(f"{path}: took {some(names, 20)} for {what}.")
    if len(names) == 1:
        names = ["0", "1"]
    elif known_order and known_order != names and sorted(known_order) == sorted(names):
        _require_named_labels(table, labels, names)

    arrays = {"logits": values, "classes": np.array(names)}
    arrays["labels"] = class_indices(table, labels, names)
    if title_of(table, group):
        # A row without a group is a group of its own.
        cells = zip(column(table, group), table.index, strict=True)
        arrays["groups"] = np.array([cell or f" {line}" for cell, line in cells])
    return arrays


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
