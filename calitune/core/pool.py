"""The pool: every labelled row that is not held out, with its training and validation folds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calitune.core.outputs import Outputs
from calitune.core.split import NO_FOLD, Split
from calitune.core.task import Task, strata


@dataclass(frozen=True)
class Fold:
    """Indices into the pool."""

    training: np.ndarray
    validation: np.ndarray


@dataclass(frozen=True)
class Pool:
    """Rows and their folds. A single validation split is one fold, so one code path serves both."""

    split: Split  # the training rows, then the validation rows
    folds: list[Fold]

    @classmethod
    def of(cls, train: Split, val: Split, cross_validate: bool = False) -> "Pool":
        split = Split.join(train, val)
        pool = cls(split, [_fold(split, np.arange(len(split)) >= len(train))])
        return pool.cross_validated() if cross_validate else pool

    def cross_validated(self) -> "Pool":
        """The same rows, in the folds that `prepare` gave them. Chosen rows train in all."""
        return self._in_folds(self._fold_numbers())

    def audited(self) -> "Pool":
        """Folds in which chosen rows are validated too: for checking labels, not for scoring."""
        numbers = self._fold_numbers()
        round_robin = np.arange(len(numbers)) % max(2, numbers.max() + 1)
        return self._in_folds(np.where(self.chosen, round_robin, numbers))

    def _fold_numbers(self) -> np.ndarray:
        return np.where(self.chosen, NO_FOLD, self.split.rows["fold"])

    def _in_folds(self, numbers: np.ndarray) -> "Pool":
        folds = np.unique(numbers[numbers != NO_FOLD])
        return Pool(self.split, [_fold(self.split, numbers == number) for number in folds])

    @property
    def chosen(self) -> np.ndarray:
        """(N,) whether active learning picked a row. Such rows would bias validation."""
        return self.split.chosen

    def unrelated(self, others: Split, fold: Fold) -> np.ndarray:
        """The rows of `others` that share no group with the rows that validate `fold`."""
        return np.flatnonzero(~_in_groups_of(others, self.split, fold.validation))

    def only(self, fold: Fold) -> "Pool":
        return Pool(self.split, [fold])

    def cut_down(self) -> "Pool":
        """A stratified subsample of the first fold, just large enough for a rough probe."""
        train = self.split.take(self.folds[0].training)
        val = self.split.take(self.folds[0].validation)
        classes = len(np.unique(strata(train.targets)))
        return Pool.of(train.sample(max(1000, 2 * classes)), val.sample(300))

    @property
    def is_cross_validated(self) -> bool:
        return len(self.folds) > 1

    @property
    def training(self) -> np.ndarray:
        """The rows that the final model trains on."""
        return np.arange(len(self.split)) if self.is_cross_validated else self.folds[0].training

    @property
    def validation(self) -> np.ndarray:
        """The rows that have validation logits, in the order of `outputs`."""
        return np.sort(np.concatenate([fold.validation for fold in self.folds]))

    def validation_sample(self, count: int) -> np.ndarray:
        return self.validation[self.split.take(self.validation).sample_indices(count)]

    def outputs(self, logits: Sequence[np.ndarray], task: Task) -> Outputs:
        """Out-of-fold logits: each fold's on its own validation rows, in the pool's order."""
        order = np.argsort(np.concatenate([fold.validation for fold in self.folds]))
        val = self.split.take(self.validation)
        # The column tells later stages that these logits are out of fold.
        rows = (
            val.rows if self.is_cross_validated else val.rows.drop(columns="fold", errors="ignore")
        )
        return Outputs(np.concatenate(logits)[order], val.targets, rows, task)


def _fold(split: Split, validates: np.ndarray) -> Fold:
    """Train on the other rows, less any chosen row whose group is validated, which would leak."""
    validation = np.flatnonzero(validates)
    would_leak = split.chosen & _in_groups_of(split, split, validation)
    return Fold(np.flatnonzero(~validates & ~would_leak), validation)


def _in_groups_of(asked: Split, split: Split, rows: np.ndarray) -> np.ndarray:
    if "group" not in asked.rows or "group" not in split.rows:
        return np.zeros(len(asked), bool)
    return asked.rows["group"].isin(split.rows["group"].iloc[rows]).to_numpy()
