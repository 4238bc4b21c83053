"""A site's images of classes that the bundle lacks: left out of the scores, and counted."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from calitune.core.facts import Facts
from calitune.core.split import Split
from calitune.core.task import Task
from calitune.dataset.classes import misspelt
from calitune.evaluation.facts import UnknownClasses
from calitune.evaluation.intervals import check_target, proportion
from calitune.evaluation.stored import Shipped


@dataclass(frozen=True)
class UnknownClass:
    rows: int
    referred: float  # the proportion of them, for any reason


def known_part(split: Split, task: Task) -> tuple[np.ndarray, Split]:
    """The rows that `task` can score, and the split of them. Later classes are unknown to it."""
    if task.exclusive:
        rows = np.flatnonzero(split.targets < len(task.classes))
        return rows, split.take(rows)
    return np.arange(len(split)), replace(split, targets=split.targets[:, : len(task.classes)])


def count_unknown(
    task: Task, known: int, targets: np.ndarray, referred: np.ndarray
) -> dict[str, UnknownClass]:
    """The rows and the referral rate of each of the task's classes after the first `known`."""
    counted = {}
    for label, name in enumerate(task.classes[known:], known):
        members = targets == label if task.exclusive else targets[:, label] == 1
        if members.any():  # its files may all be unreadable
            counted[name] = UnknownClass(int(members.sum()), float(referred[members].mean()))
    return counted


def about_unknown(unknown: Mapping[str, UnknownClass], classes: Sequence[str]) -> Iterator[Facts]:
    counts = {name: (round(c.rows * (1 - c.referred)), c.rows) for name, c in unknown.items()}
    if counts:
        yield UnknownClasses(counts=counts, misspelt=misspelt(list(unknown), classes))


def counting_unknown(shipped: Shipped, unknown: Mapping[str, UnknownClass]) -> Shipped:
    """`shipped`, in which each image of an unknown class that was decided is a wrong decision."""
    if not unknown or shipped.labels:  # an unknown label makes no answer wrong
        return shipped
    known, check = shipped.decided_accuracy, shipped.targets["accuracy"]
    escaped = sum(round(each.rows * (1 - each.referred)) for each in unknown.values())
    decided = proportion(np.arange(known.rows + escaped) < known.count, None) if escaped else known
    if escaped and check.verdict != "too few groups":
        check = check_target(check.target, 0.0, decided)
    return shipped.replace(
        unknown=sum(each.rows for each in unknown.values()),
        decided_accuracy=decided,
        targets=shipped.targets | {"accuracy": check},
    )
