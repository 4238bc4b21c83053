"""A CSV of labels and logits: which columns are the classes, and which class each label means."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from calitune.calibration.logits import are_probabilities
from calitune.core import progress
from calitune.core.errors import CalituneError, abridge
from calitune.core.tables import column, read_table, title_of
from calitune.core.task import JOINER
from calitune.dataset.sources.label_cells import flags_in_columns, split_cell

ROW_NAMES = re.compile(r"|unnamed: \d+|index|id|path", re.IGNORECASE)  # pandas leaves the first 3
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
GROUPED_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
ENOUGH_ROWS = 20  # to judge a column by its values
NO_CLASS = re.compile(
    r"(.*[_ ])?(id|idx|index|fold|epoch|split|loss|entropy|conf|confidence|correct|target|label"
    r"|preds?|predictions?|predicted|argmax)",
    re.IGNORECASE,
)
NUMBERED = re.compile(r"(.*?)(\d+)", re.ASCII)


@dataclass(frozen=True)
class Form:
    """What the user has said about the files. None stands for the usual column or array."""

    logits: str | None = None  # for a CSV, the columns' names, separated by commas
    labels: str | None = None  # likewise, where each label has a column of 0 and 1
    groups: str | None = None
    probabilities: bool = False
    task: str = "auto"
    label_separator: str | None = None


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
    separator = form.label_separator or JOINER
    several = any(separator in cell and cell not in names for cell in cells)
    is_multi = len(names) > 1 and (form.task == "multi" or (form.task == "auto" and several))
    parts = [split_cell(cell, separator) if is_multi else (cell,) for cell in cells]
    labels = [label for part in parts for label in part]
    rows = [row for row, part in enumerate(parts) for _ in part]  # of each of `labels`

    values = _values(table, names)
    if not form.logits and len(names) > 1:
        _refuse_counters(table, names)
        _refuse_extras(where, names, values, labels)
    what = "the logit of label 1" if len(names) == 1 else f"{len(names):,} classes"
    progress.say(f"{where}: took {abridge(names, 20)} for {what}.")
    if len(names) == 1:
        names = ["0", "1"]
    elif known_order and known_order != names and sorted(known_order) == sorted(names):
        _require_named_labels(table, labels, names)

    targets = indices = _class_indices(table.iloc[rows], labels, names)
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
    spelt = {_as_spelt_in(names, label) for label in set(labels)}
    if spelt.isdisjoint(names) and all(label.isdecimal() for label in spelt):
        raise CalituneError(
            f"{table.attrs['name']} has its columns in another order than the validation file, "
            "so its numbered labels could follow either. Use one order, or names as labels."
        )


def _class_indices(table: pd.DataFrame, labels: list[str], names: list[str]) -> np.ndarray:
    """Each label's column, found by its name, a number or suffix in its name, or its position."""
    index = {name: place for place, name in enumerate(names)}
    for reading in (index, _by_number(table, labels, names), _by_ending(names), _by_place(names)):
        spelt = [_as_spelt_in(reading, label) for label in labels]
        if not reading.keys().isdisjoint(spelt):
            break
    for label, line in zip(spelt, table.index, strict=True):
        if label not in reading:
            raise CalituneError(
                f"{table.attrs['name']}, line {line}: the label {label!r} is no class. Labels are "
                f"all the classes' names ({abridge(names)}), or all numbers from 0 to "
                f"{len(names) - 1}."
            )
    return np.array([reading[label] for label in spelt], dtype=np.int64)


def _in_order(names: Sequence[str]) -> list[str]:
    """Numbered columns by their numbers, however a program sorted them: 1, 2, 10."""
    numbers = _numbers(names)
    is_bare = all(name.isdecimal() for name in names)  # labels name those, in any order
    return list(names) if is_bare or not numbers else sorted(names, key=numbers.__getitem__)


def _as_spelt_in(names: Collection[str], label: str) -> str:
    """`Cat` for `cat`, where only one class fits, and `1` for `1.0`."""
    if label in names:
        return label
    alike = [name for name in names if name.casefold() == label.casefold()]
    return alike[0] if len(alike) == 1 else re.sub(r"[.,]0+$", "", label)


def _refuse_extras(where: str, names: list[str], values: np.ndarray, labels: list[str]) -> None:
    """Refuse a column that cannot be one more logit of the model that gave the others."""
    endings = {ending: names[place] for ending, place in _by_ending(names).items()}
    distinct = set(labels)
    named = {_as_spelt_in(names, label) for label in distinct}.intersection(names)
    named |= {endings[label] for label in distinct if label in endings}
    numbers = [int(text) for label in distinct if (text := _as_spelt_in((), label)).isdecimal()]
    has_spare = bool(named) or len(names) > max(numbers, default=0) + 1

    doubts = {name: _doubt_about_name(name, names) for name in names if name not in named}
    if not any(doubts.values()):
        doubts = {
            name: _doubt_about_values(values, names.index(name), has_spare) for name in doubts
        }
    if found := [f"{name!r} ({doubt})" for name, doubt in doubts.items() if doubt]:
        raise CalituneError(
            f"{where}: the column {abridge(found, 5)} does not look like a class of the same "
            "model. Remove it, or name the classes' columns with --logits A,B,C."
        )


def _doubt_about_name(name: str, names: Sequence[str]) -> str | None:
    stems = [NUMBERED.sub(r"\1#", other) for other in names]
    stem = stems[names.index(name)]
    commonest = max(stems, key=stems.count)
    are_numbered = stems.count(commonest) > 1 and commonest.endswith("#")
    if are_numbered and stem != commonest:
        return f"the classes are numbered, as {names[stems.index(commonest)]} is"
    return "by its name" if NO_CLASS.fullmatch(name) else None


def _doubt_about_values(values: np.ndarray, place: int, has_spare: bool) -> str | None:
    """Why the column cannot hold logits, if so. With `has_spare`, the labels need one less."""
    if len(values) < ENOUGH_ROWS:
        return None
    own, others = values[:, place], np.delete(values, place, axis=1)
    is_whole = (values == np.rint(values)).all(axis=0)
    if is_whole[place] and own.any() and not is_whole.all() and not are_probabilities(values):
        return "it holds whole numbers"
    if not has_spare or are_probabilities(values):
        return None
    if np.ptp(own) == 0 and others.shape[1] > 1:
        return "it is constant, and no label names it"
    if others.shape[1] > 1 and are_probabilities(others):
        return "the others sum to 1 without it"
    if own.min() >= 0 and own.any() and (others < 0).mean() > 0.1:
        return "it is never negative, and no label names it"
    if (own >= others.max(axis=1)).mean() > 0.5:
        return "it is the largest in most rows, and no label names it"
    return None


def _numbers(names: Sequence[str]) -> dict[str, int]:
    """Each name's number, if they are `logit_0`, `logit_1` and so on."""
    found = [match for name in names if (match := NUMBERED.fullmatch(name))]
    if len(found) < len(names) or len({match[1] for match in found}) > 1:
        return {}
    return {match[0]: int(match[2]) for match in found}


def _by_number(table: pd.DataFrame, labels: list[str], names: list[str]) -> dict[str, int]:
    numbers = _numbers(names)
    used = {_as_spelt_in((), label) for label in set(labels)}
    if list(numbers.values()) == list(range(1, len(names) + 1)) and not used & set(names):
        if "0" in used:  # R and spreadsheets number columns from 1
            return _by_place(names)
        if str(len(names)) not in used:
            raise CalituneError(
                f"{table.attrs['name']} numbers its columns from 1, and no label shows whether "
                "the labels count from 0 or from 1. Use the columns' names as labels."
            )
    return {str(number): names.index(name) for name, number in numbers.items()}


def _by_ending(names: Sequence[str]) -> dict[str, int]:
    """`cat` for `logit_cat`, where nearly every column starts alike."""
    starts = [name.partition("_")[0] for name in names]
    start = max(starts, key=starts.count) + "_"
    endings = {n.removeprefix(start): place for place, n in enumerate(names) if n.startswith(start)}
    return endings if len(endings) > 1 else {}


def _by_place(names: Sequence[str]) -> dict[str, int]:
    return {str(place): place for place in range(len(names))}
