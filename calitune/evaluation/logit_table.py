"""A CSV of labels and logits: which columns are the classes, and which class each label means."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from calitune.core import progress
from calitune.core.errors import CalituneError, abridge
from calitune.core.tables import column, read_table, title_of
from calitune.core.task import JOINER
from calitune.dataset.sources.label_cells import flags_in_columns, split_cell

ROW_NAMES = re.compile(r"|unnamed: \d+|index|id|path", re.IGNORECASE)  # pandas leaves the first 3
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
GROUPED_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
ENOUGH_ROWS = 20  # to judge a column by its values
MOST_STRAYS = 10  # with more columns that no label names, they are classes without rows
NO_CLASS = re.compile(
    r"(.*[_ ])?(id|idx|index|fold|epoch|split|loss|entropy|conf|confidence|correct|target|label"
    r"|preds?|predictions?|predicted|argmax)",
    re.IGNORECASE,
)
ENDING = re.compile(r"(?:\D*(?=\d+$)|[^_]*_)?(.*)", re.ASCII | re.DOTALL)  # of z10, or logit_cat


@dataclass(frozen=True)
class Form:
    """What the user has said about the files. None stands for the usual column or array."""

    logits: str | None = None  # for a CSV, the columns' names, separated by commas
    labels: str | None = None  # likewise, where each label has a column of 0 and 1
    groups: str | None = None
    probabilities: bool = False
    task: str = "auto"
    label_separator: str | None = None
    positive_class: str | None = None


def csv_arrays(path: Path, form: Form, known_order: list[str] | None) -> dict[str, np.ndarray]:
    """The arrays that an .npz would hold. For a held-out file, `known_order` is validation's."""
    labels, logits = _listed(form.labels) or ["label"], _listed(form.logits)
    table = read_table(path, [*labels, *logits, *filter(None, [form.groups])])
    if table.empty:
        raise CalituneError(f"{path} has no rows.")
    if labels[0].lower() == "label" and title_of(table, "confidence") and title_of(table, "refer"):
        raise CalituneError(
            f"{path} was written by `calitune predict`: its `label` is the prediction, not the "
            "truth. To score a bundle on labelled images, use `calitune evaluate`."
        )
    logits = [name if name in table else str(title_of(table, name)) for name in logits]
    group = title_of(table, form.groups or "group")
    if len(labels) > 1:
        arrays = _with_label_columns(table, labels, logits)
    else:
        others = [title for title in table if title not in (title_of(table, labels[0]), group)]
        cells = column(table, labels[0])
        names = logits or _in_order([title for title in others if not _names_rows(title, cells)])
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
    values = _values(table, names)
    if len(names) == 1:
        labels = np.array([_as_spelt_in((), cell) for cell in cells])
        return {"logits": values, "labels": labels, "title": np.array(names[0])}
    separator = form.label_separator or JOINER
    several = any(separator in cell and cell not in names for cell in cells)
    is_multi = form.task == "multi" or (form.task == "auto" and several)
    parts = [split_cell(cell, separator) if is_multi else (cell,) for cell in cells]
    rows = [row for row, part in enumerate(parts) for _ in part]  # of each label
    indices, by_place = _class_indices(table.iloc[rows], [*chain(*parts)], names)
    if by_place and known_order and known_order != names and set(known_order) == set(names):
        raise CalituneError(
            f"{where} has its columns in another order than the validation file, so its numbered "
            "labels could follow either. Use one order, or names as labels."
        )
    if not form.logits:
        _refuse_strays(where, names, values, set(indices), by_place)
    progress.say(f"{where}: took {abridge(names, 20)} for {len(names):,} classes.")
    targets = indices
    if is_multi:
        targets = np.zeros(values.shape, np.int8)
        targets[rows, indices] = 1
    return {"logits": values, "labels": targets, "classes": np.array(names)}


def _names_rows(title: str, labels: list[str]) -> bool:
    return bool(ROW_NAMES.fullmatch(title)) and title not in labels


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


def _class_indices(
    table: pd.DataFrame, labels: list[str], names: list[str]
) -> tuple[np.ndarray, bool]:
    """Each label's column, by its name, its ending or its place; and whether it was the place."""
    places = [str(place) for place in range(len(names))]
    found = []
    for keys in (names, _endings(names), places):
        counts = Counter(keys)
        index = {key: place for place, key in enumerate(keys) if counts[key] == 1}
        of_label = {label: index.get(_as_spelt_in(index, label), -1) for label in set(labels)}
        found.append(np.array([of_label[label] for label in labels], np.int64))
    _, by_ending, by_place = found
    best = min(found, key=lambda indices: np.count_nonzero(indices < 0))
    if (best < 0).any():
        raise CalituneError(
            f"{table.attrs['name']}, line {table.index[best.argmin()]}: the label "
            f"{labels[best.argmin()]!r} is no class. Labels are all the classes' names "
            f"({abridge(names)}), or all numbers from 0 to {len(names) - 1}."
        )
    from_one = _endings(names) == [*places[1:], str(len(names))]
    if best is by_ending and from_one and (by_place >= 0).all():
        raise CalituneError(
            f"{table.attrs['name']} numbers its columns from 1, and no label shows whether "
            "the labels count from 0 or from 1. Use the columns' names as labels."
        )
    return best, best is by_place


def _endings(names: Sequence[str]) -> list[str]:
    return [ENDING.sub(r"\1", name) for name in names]


def _in_order(names: list[str]) -> list[str]:
    """Columns such as logit_2 and logit_10 by their numbers, however a program sorted them."""
    stems = {name.rstrip("0123456789") for name in names}
    if len(stems) != 1 or stems & {"", *names}:  # labels name bare numbers, in any order
        return names
    return sorted(names, key=lambda name: int(name.removeprefix(*stems)))


def _as_spelt_in(names: Collection[str], label: str) -> str:
    """`Cat` for `cat`, where only one class fits, and `1` for `1.0`."""
    if label in names:
        return label
    alike = [name for name in names if name.casefold() == label.casefold()]
    return alike[0] if len(alike) == 1 else re.sub(r"[.,]0+$", "", label)


def _refuse_strays(
    where: str, names: list[str], values: np.ndarray, labelled: set[int], by_place: bool
) -> None:
    """Refuse a column that no label names, if its name or its values are not a class's.

    Its values are then whole numbers among fractions, or hardly ever low, as a confidence is.
    """
    is_whole = (values == np.rint(values)).all(axis=0) & values.any(axis=0)
    is_odd = is_whole & ~is_whole.all()
    if labelled and 0 < len(names) - len(labelled) <= MOST_STRAYS:
        is_odd |= np.quantile(values, 0.02, axis=0) > np.quantile(values[:, sorted(labelled)], 0.25)
    strays = [
        repr(name)
        for place, name in enumerate(names)
        if (by_place or place not in labelled)
        and (NO_CLASS.fullmatch(name) or (is_odd[place] and len(values) >= ENOUGH_ROWS))
    ]
    if strays:
        raise CalituneError(
            f"{where}: the column {abridge(strays, 5)} does not look like a class. The columns are "
            f"{abridge(names, 20)}. Name those of the classes with --logits A,B,C."
        )
