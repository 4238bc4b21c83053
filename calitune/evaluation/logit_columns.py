"""Which of a CSV's columns are the classes, and which class each label means."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from calitune.calibration.logits import are_probabilities
from calitune.core.errors import CalituneError, abridge

ENOUGH_ROWS = 20  # to judge a column by its values
_NO_CLASS = re.compile(
    r"(.*[_ ])?(id|idx|index|fold|epoch|split|loss|entropy|conf|confidence|correct|target|label"
    r"|preds?|predictions?|predicted|argmax)",
    re.IGNORECASE,
)
_NUMBERED = re.compile(r"(.*?)(\d+)", re.ASCII)


def class_indices(table: pd.DataFrame, labels: list[str], names: list[str]) -> np.ndarray:
    """Labels name a class's column, or else its number: in its name, or counting from 0."""
    index = {name: place for place, name in enumerate(names)}
    for reading in (index, _by_number(table, labels, names), _by_ending(names), _by_place(names)):
        spelt = [as_spelt_in(reading, label) for label in labels]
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


def in_order(names: Sequence[str]) -> list[str]:
    """Numbered columns by their numbers, however a program sorted them: 1, 2, 10."""
    numbers = _numbers(names)
    is_bare = all(name.isdecimal() for name in names)  # labels name those, in any order
    return list(names) if is_bare or not numbers else sorted(names, key=numbers.__getitem__)


def as_spelt_in(names: Collection[str], label: str) -> str:
    """`Cat` for `cat`, where only one class fits, and `1` for `1.0`."""
    if label in names:
        return label
    alike = [name for name in names if name.casefold() == label.casefold()]
    return alike[0] if len(alike) == 1 else re.sub(r"[.,]0+$", "", label)


def refuse_strangers(where: str, names: list[str], values: np.ndarray, labels: list[str]) -> None:
    """Refuse a column that cannot be one more logit of the model that gave the others."""
    endings = {ending: names[place] for ending, place in _by_ending(names).items()}
    distinct = set(labels)
    named = {as_spelt_in(names, label) for label in distinct}.intersection(names)
    named |= {endings[label] for label in distinct if label in endings}
    numbers = [int(text) for label in distinct if (text := as_spelt_in((), label)).isdecimal()]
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
    stems = [_NUMBERED.sub(r"\1#", other) for other in names]
    stem = stems[names.index(name)]
    commonest = max(stems, key=stems.count)
    are_numbered = stems.count(commonest) > 1 and commonest.endswith("#")
    if are_numbered and stem != commonest:
        return f"the classes are numbered, as {names[stems.index(commonest)]} is"
    return "by its name" if _NO_CLASS.fullmatch(name) else None


def _doubt_about_values(values: np.ndarray, place: int, has_spare: bool) -> str | None:
    """`has_spare` says that the labels would do with a column less."""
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
    found = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if len(found) < len(names) or len({match[1] for match in found}) > 1:
        return {}
    return {match[0]: int(match[2]) for match in found}


def _by_number(table: pd.DataFrame, labels: list[str], names: list[str]) -> dict[str, int]:
    numbers = _numbers(names)
    used = {as_spelt_in((), label) for label in set(labels)}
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
