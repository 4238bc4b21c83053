"""Logits from any model, as .npz or CSV, for `calitune calibrate`."""

import zlib
from dataclasses import replace
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from calitune.core.errors import CalituneError, reason
from calitune.dataset.logit_table import Names, csv_arrays
from calitune.records.checks import as_matrix, checked, logits_from_probabilities
from calitune.records.outputs import Outputs
from calitune.records.rows import numbered_rows
from calitune.records.task import SingleLabel


def read_splits(
    val_path: Path,
    test_path: Path | None,
    *,
    probabilities: bool = False,
    names: Names | None = None,
) -> tuple[Outputs, Outputs | None]:
    """Both splits, with the held-out classes in validation's order."""
    given = names or Names()
    val = _read(val_path, probabilities, given, None)
    if test_path is None:
        return val, None
    test = _read(test_path, probabilities, given, list(val.classes))
    if len(test.classes) != len(val.classes):
        raise CalituneError(
            f"{val_path} has {len(val.classes)} classes, and {test_path} has {len(test.classes)}."
        )
    found, wanted = list(test.classes), list(val.classes)
    if sorted(found) == sorted(wanted):
        order = np.array([found.index(name) for name in wanted])
        test = replace(test, logits=test.logits[:, order], targets=np.argsort(order)[test.targets])
    elif _numbered(len(found)) not in (found, wanted):
        odd = sorted(set(found) ^ set(wanted))[0]
        raise CalituneError(f"only one of {val_path} and {test_path} has the class {odd!r}.")
    return val, replace(test, task=val.task)


def _read(path: Path, probabilities: bool, given: Names, known_order: list[str] | None) -> Outputs:
    if path.suffix.lower() in (".npz", ".npy"):
        arrays = _npz_arrays(path, given)
    else:
        arrays = csv_arrays(path, given, known_order)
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


def _npz_arrays(path: Path, given: Names) -> dict[str, np.ndarray]:
    usual = ["logits", "labels", "classes", "groups"]
    wanted = {role: getattr(given, role, None) or role for role in usual}
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            held = archive.files
            arrays = {role: np.asarray(archive[n]) for role, n in wanted.items() if n in held}
    except (ValueError, BadZipFile, EOFError, zlib.error) as error:
        raise CalituneError(
            f"cannot read {path} ({reason(error)}). Write it with numpy.savez(path, logits=..., "
            "labels=...), from arrays of numbers or text, not of Python objects."
        ) from None
    required = [wanted["logits"], wanted["labels"], *filter(None, [given.groups])]
    if not set(required) <= set(held):
        names = " and ".join(f"`{name}`" for name in required)
        raise CalituneError(
            f"{path} must hold {names}; it holds {held}. --logits and --labels name other arrays."
        )
    return arrays
