"""Logits from any model, as .npz or CSV, for `calitune calibrate`."""

import zlib
from dataclasses import replace
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from calitune.calibration.logits import checked, checked_multi_label, logits_from_probabilities
from calitune.core import progress
from calitune.core.errors import CalituneError, abridge, reason
from calitune.core.outputs import Outputs
from calitune.core.split import numbered_rows
from calitune.core.task import UNKNOWN, as_flags, as_matrix, task_named
from calitune.evaluation.logit_table import Form, csv_arrays

MANY_ROWS = 20  # two small files may share a few by chance


def read_splits(
    val_path: Path, test_path: Path | None, form: Form
) -> tuple[Outputs, Outputs | None]:
    """Both splits, with the held-out classes in validation's order."""
    val = _read(val_path, form, None)
    if test_path is None:
        return val, None
    test = _read(test_path, replace(form, task=val.task.name), list(val.classes))
    if len(test.classes) != len(val.classes):
        raise CalituneError(
            f"{val_path} has {len(val.classes)} classes, and {test_path} has {len(test.classes)}."
        )
    found, wanted = list(test.classes), list(val.classes)
    if sorted(found) == sorted(wanted):
        order = np.array([found.index(name) for name in wanted])
        is_multi = val.task.name == "multi"
        targets = test.targets[:, order] if is_multi else np.argsort(order)[test.targets]
        test = replace(test, logits=test.logits[:, order], targets=targets)
    elif _numbered(len(found)) not in (found, wanted):
        odd = sorted(set(found) ^ set(wanted))[0]
        raise CalituneError(f"only one of {val_path} and {test_path} has the class {odd!r}.")
    return val, replace(test, task=val.task)


def require_apart(val: Outputs, test: Outputs) -> None:
    """Refuse held-out rows that are validation's, in any order, since the fit was made on those."""
    ours, theirs = (
        pd.util.hash_pandas_object(pd.DataFrame(split.logits.astype(np.float32)), index=False)
        for split in (val, test)
    )
    shared = int(theirs.isin(ours).sum())
    # Rounded scores repeat between files, but then they repeat within validation too.
    are_copies = shared > max(MANY_ROWS, len(test) / 2) and ours.duplicated().mean() < 0.01
    if are_copies or sorted(ours) == sorted(theirs):
        raise CalituneError(
            f"{shared:,} of the {len(test):,} rows of --test are validation's own, so they cannot "
            "show whether calibration helped. Give the logits of other images, or leave it out."
        )


def _read(path: Path, form: Form, known_order: list[str] | None) -> Outputs:
    if path.suffix.lower() in (".npz", ".npy"):
        arrays = _npz_arrays(path, form)
    else:
        arrays = csv_arrays(path, form, known_order)
    try:
        return _as_outputs(_with_two_names(arrays, form, known_order), form)
    except CalituneError as error:
        raise CalituneError(f"{path}: {error}") from None


def _with_two_names(
    arrays: dict[str, np.ndarray], form: Form, known: list[str] | None
) -> dict[str, np.ndarray]:
    """Add `classes` for a single logit, which is that of the second."""
    labels = arrays["labels"]
    if "classes" in arrays or as_matrix(arrays["logits"], "logits").shape[1] > 1:
        return arrays
    title = str(arrays.get("title", ""))
    is_text = labels.dtype.kind in "US"
    names = np.unique(labels.astype(str)).tolist() if is_text else []
    hint = ""
    if set(names) <= {"0", "1"}:
        classes = ["0", "1"]
    elif known:
        classes = known
    elif len(names) != 2:
        raise CalituneError(f"one logit is for two classes, and the labels are {abridge(names)}.")
    else:
        titled = [n for n in names if f"_{title}".casefold().endswith(f"_{n}".casefold())]
        own = max(titled, key=len, default=form.positive_class)
        classes = sorted(names, key=lambda name: name == own)  # else the later in the alphabet
        hint = "" if own else " If it is the other's, name that with --positive-class."
    if not known:
        progress.say(f"Took {title or 'each number'} for the logit of label {classes[1]}.{hint}")
    return arrays | {"classes": np.array(classes)}


def _as_outputs(arrays: dict[str, np.ndarray], form: Form) -> Outputs:
    values = as_matrix(arrays["logits"], "logits")
    count = max(values.shape[1], 2)
    classes = np.ravel(arrays.get("classes", _numbered(count))).astype(str).tolist()
    if len(classes) != count or len(set(classes)) != count:
        raise CalituneError(f"`classes` must hold {count} different names, one per column.")
    labels = _as_targets(arrays["labels"], classes, form.task)
    task = task_named("multi" if labels.ndim == 2 else "single", classes)
    if task.name == "multi":
        logits = checked_multi_label(values, labels, form.probabilities)
    else:
        values = logits_from_probabilities(values) if form.probabilities else values
        logits, labels = checked(values, labels)
    rows = numbered_rows(len(labels))
    if (groups := arrays.get("groups")) is not None:
        if groups.shape != (len(labels),):
            raise CalituneError(f"`groups` has shape {groups.shape}; it needs one value per row.")
        rows["group"] = np.char.zfill(np.unique(groups, return_inverse=True)[1].astype(str), 9)
    return Outputs(logits, labels, rows, task)


def _as_targets(labels: np.ndarray, classes: list[str], task: str) -> np.ndarray:
    """Targets: (N,) class indices for single-label, and (N, K) flags for multi-label."""
    if labels.ndim != 2 or labels.shape[1] == 1:
        if task == "multi":
            raise CalituneError("multi-label logits need labels of 0 and 1 of their own shape.")
        labels = labels[:, 0] if labels.ndim == 2 else labels
        is_text = labels.dtype.kind in "US" and labels.ndim == 1
        return _indices(labels.astype(str).tolist(), classes) if is_text else labels
    flags = as_flags(labels, "labels")
    if flags.shape[1] != len(classes):
        raise CalituneError(f"there are {len(classes)} classes and {flags.shape[1]} label columns.")
    is_one_hot = ((flags == 1).sum(axis=1) == 1) & (flags != UNKNOWN).all(axis=1)
    if task == "single" and not is_one_hot.all():
        raise CalituneError(
            f"row {is_one_hot.argmin()} (counting from 0) has not exactly one label, as the task "
            "single needs. For multi-label data, give --task multi."
        )
    if task == "auto" and is_one_hot.all():
        raise CalituneError(
            "the labels are one-hot. Give --task single if the model ends in a softmax, or "
            "--task multi if it has a sigmoid for each label."
        )
    return flags.argmax(axis=1) if task == "single" else flags


def _indices(labels: list[str], classes: list[str]) -> np.ndarray:
    index = {name: number for number, name in enumerate(classes)}
    for row, label in enumerate(labels):
        if label not in index:
            raise CalituneError(
                f"row {row} (counting from 0) has the label {label!r}, which is none of the "
                f"`classes` {abridge(classes)}."
            )
    return np.array([index[label] for label in labels])


def _numbered(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def _npz_arrays(path: Path, form: Form) -> dict[str, np.ndarray]:
    usual = ["logits", "labels", "classes", "groups"]
    wanted = {role: getattr(form, role, None) or role for role in usual}
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            held = archive.files
            arrays = {role: np.asarray(archive[n]) for role, n in wanted.items() if n in held}
    except (ValueError, BadZipFile, EOFError, zlib.error) as error:
        raise CalituneError(
            f"cannot read {path} ({reason(error)}). Write it with numpy.savez(path, logits=..., "
            "labels=...), from arrays of numbers or text, not of Python objects."
        ) from None
    required = [wanted["logits"], wanted["labels"], *filter(None, [form.groups])]
    if not set(required) <= set(held):
        names = " and ".join(f"`{name}`" for name in required)
        raise CalituneError(
            f"{path} must hold {names}; it holds {held}. --logits and --labels name other arrays."
        )
    return arrays
