"""Logits from any model, as .npz or CSV, for `calitune calibrate`."""

import re
import zlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from calitune.core.errors import CalituneError
from calitune.core.tables import column, read_table, title_of
from calitune.records.checks import as_matrix, checked, logits_from_probabilities
from calitune.records.outputs import Outputs
from calitune.records.rows import numbered_rows
from calitune.records.task import SingleLabel

ROW_NAMES = re.compile(r"|unnamed: \d+|index|id|path", re.IGNORECASE)  # pandas leaves the first 3
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
GROUPED_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def read_splits(
    val_path: Path, test_path: Path | None, *, probabilities: bool = False
) -> tuple[Outputs, Outputs | None]:
    """Both splits, with the held-out classes in validation's order."""
    val = _read(val_path, probabilities, None)
    if test_path is None:
        return val, None
    test = _read(test_path, probabilities, list(val.classes))
    if len(test.classes) != len(val.classes):
        raise CalituneError(
            f"{val_path} has {len(val.classes)} classes, and {test_path} has {len(test.classes)}."
        )
    names, wanted = list(test.classes), list(val.classes)
    if sorted(names) == sorted(wanted):
        order = np.array([names.index(name) for name in wanted])
        test = replace(test, logits=test.logits[:, order], targets=np.argsort(order)[test.targets])
    elif _numbered(len(names)) not in (names, wanted):
        odd = sorted(set(names) ^ set(wanted))[0]
        raise CalituneError(f"only one of {val_path} and {test_path} has the class {odd!r}.")
    return val, replace(test, task=val.task)


def _read(path: Path, probabilities: bool, known_order: list[str] | None) -> Outputs:
    if path.suffix.lower() in (".npz", ".npy"):
        arrays = _npz_arrays(path)
    else:
        arrays = _csv_arrays(read_table(path, required=["label"]), known_order)
    try:
        return _as_logits(arrays, probabilities)
    except CalituneError as error:
        raise CalituneError(f"{path}: {error}") from None


def _as_logits(arrays: dict[str, np.ndarray], probabilities: bool) -> Outputs:
    values = as_matrix(arrays["logits"], "logits")
    count = max(values.shape[1], 2)
    classes = np.ravel(arrays.get("classes", _numbered(count))).astype(str)
    if len(classes) != count or len(set(classes)) != count:
        raise CalituneError(f"`classes` must hold {count} different names, one a column.")
    labels = arrays["labels"]
    if labels.dtype.kind in "US" and labels.ndim == 1:
        labels = _indices(labels.astype(str).tolist(), classes.tolist())
    logits, labels = checked(logits_from_probabilities(values) if probabilities else values, labels)
    groups = arrays.get("groups")
    if groups is not None and groups.shape != labels.shape:
        raise CalituneError(f"`groups` has shape {groups.shape}; it must hold one value a row.")
    rows = numbered_rows(len(labels))
    if groups is not None:
        rows["group"] = np.char.zfill(np.unique(groups, return_inverse=True)[1].astype(str), 9)
    return Outputs(logits, labels, rows, SingleLabel(tuple(classes.tolist())))


def _indices(labels: list[str], classes: list[str]) -> np.ndarray:
    index = {name: number for number, name in enumerate(classes)}
    for row, label in enumerate(labels):
        if label not in index:
            raise CalituneError(
                f"row {row} (counting from 0) has the label {label!r}, which is not in `classes`."
            )
    return np.array([index[label] for label in labels])


def _numbered(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def _npz_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            names = archive.files
            wanted = {"logits", "labels", "classes", "groups"}.intersection(names)
            arrays = {name: np.asarray(archive[name]) for name in wanted}
    except (ValueError, BadZipFile, EOFError, zlib.error) as error:
        raise CalituneError(
            f"cannot read {path} ({error}). Write it with numpy.savez(path, logits=..., "
            "labels=...), from arrays of numbers or text, not of Python objects."
        ) from None
    if not {"logits", "labels"} <= wanted:
        raise CalituneError(f"{path} must hold `logits` and `labels`; it holds {names}.")
    return arrays


def _csv_arrays(table: pd.DataFrame, known_order: list[str] | None) -> dict[str, np.ndarray]:
    if table.empty:
        raise CalituneError(f"{table.attrs['name']} has no rows.")
    labels = column(table, "label")
    special = title_of(table, "label"), title_of(table, "group")
    columns = [
        place
        for place, title in enumerate(table.columns)
        if title not in special and not _names_rows(table, place, title in labels)
    ]
    names = [table.columns[place] for place in columns]
    if not names:
        raise CalituneError(
            f"{table.attrs['name']} needs a column of logits for each class beside `label`."
        )
    if len(set(names)) < len(names):
        raise CalituneError(
            f"{table.attrs['name']} has two columns named {max(names, key=names.count)!r}."
        )
    arrays = {"logits": _values(table, columns)}
    if len(names) == 1:
        names = ["0", "1"]
    elif known_order and known_order != names and sorted(known_order) == sorted(names):
        _require_named_labels(table, labels, names)
    arrays |= {"classes": np.array(names), "labels": _csv_labels(table, labels, names)}
    if title_of(table, "group") is not None:
        # A row without a group is a group of its own.
        cells = zip(column(table, "group"), table.index, strict=True)
        arrays["groups"] = np.array([group or f" {line}" for group, line in cells])
    return arrays


def _names_rows(table: pd.DataFrame, place: int, is_a_label: bool) -> bool:
    """Whether a column is an id or a row counter, which would pass for one more class."""
    title = table.columns[place]
    if ROW_NAMES.fullmatch(title) and not is_a_label:
        return True
    cells = [row[place] for row in table.to_numpy()]
    counter = _numbered(len(cells) + 1)
    if len(cells) >= 10 and cells in (counter[:-1], counter[1:]):
        raise CalituneError(f"{table.attrs['name']}: the column {title!r} counts rows. Remove it.")
    return False


def _values(table: pd.DataFrame, columns: list[int]) -> np.ndarray:
    cells = [[row[place].replace("−", "-") for place in columns] for row in table.to_numpy()]
    # 1,234 alone could be either; a cell such as 0,5 shows that commas are decimal.
    commas = [cell for row in cells for cell in row if "," in cell]
    mark = "," if not all(map(GROUPED_THOUSANDS.fullmatch, commas)) else "."
    values = np.empty((len(cells), len(columns)))
    for row, texts in enumerate(cells):
        for place, text in enumerate(texts):
            number = text.replace(mark, ".")
            if not NUMBER.fullmatch(number):
                raise CalituneError(
                    f"{table.attrs['name']}, line {table.index[row]}, column "
                    f"{table.columns[columns[place]]!r}: {text!r} is not a finite number such as "
                    "-1234.5. Every column but label, group, id and path must hold logits."
                )
            values[row, place] = float(number)
    return values


def _csv_labels(table: pd.DataFrame, labels: list[str], names: list[str]) -> np.ndarray:
    """Labels name a class's column. If none does, they number the columns from 0."""
    index = {name: number for number, name in enumerate(names)}
    labels = [_as_spelt_in(index, label) for label in labels]
    if index.keys().isdisjoint(labels):
        index = {name: number for number, name in enumerate(_numbered(len(names)))}
    for label, line in zip(labels, table.index, strict=True):
        if label not in index:
            shown = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
            raise CalituneError(
                f"{table.attrs['name']}, line {line}: the label {label!r} is no class. Labels are "
                f"all the classes' names ({shown}), or all numbers from 0 to {len(names) - 1}."
            )
    return np.array([index[label] for label in labels])


def _as_spelt_in(names: Collection[str], label: str) -> str:
    """`Cat` for `cat`, where only one class fits, and `1` for `1.0`."""
    if label in names:
        return label
    alike = [name for name in names if name.casefold() == label.casefold()]
    return alike[0] if len(alike) == 1 else re.sub(r"[.,]0+$", "", label)


def _require_named_labels(table: pd.DataFrame, labels: list[str], names: list[str]) -> None:
    if not any(_as_spelt_in(names, label) in names for label in labels):
        raise CalituneError(
            f"{table.attrs['name']} has its columns in another order than the validation file, "
            "so its numbered labels could follow either. Use one order, or names as labels."
        )
