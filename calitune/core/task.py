"""The single-label (softmax) and multi-label (sigmoid) tasks: probabilities, losses and labels."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from calitune.core.errors import CalituneError

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")
TaskName = Literal["single", "multi"]

UNKNOWN = -1  # a multi-label cell that enters no loss, fit or score
JOINER = "|"  # between an image's labels, wherever calitune writes them as text
MAIN_SCORE = {"single": "accuracy", "multi": "mean average precision"}  # that compares models


@dataclass(frozen=True)
class SingleLabel:
    """Exactly one class per image. Logits are (N, K), and targets (N,) indices into `classes`."""

    name: ClassVar[TaskName] = "single"
    exclusive: ClassVar[bool] = True  # whether one class rules the others out
    classes: tuple[str, ...]

    def log_probabilities(self, logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        scaled = np.array(logits, dtype=np.float64)
        scaled -= scaled.max(axis=1, keepdims=True)  # before dividing, so that nothing overflows
        scaled /= temperature
        return scaled - np.log(np.exp(scaled).sum(axis=1, keepdims=True))

    def probabilities(self, logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        return np.exp(self.log_probabilities(logits, temperature))

    def nll(self, logits: np.ndarray, targets: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        """(N,) each row's negative log-likelihood."""
        of_targets = self.log_probabilities(logits, temperature)[np.arange(len(targets)), targets]
        return 0.0 - of_targets  # not -0.0

    def hits(self, logits: Array, targets: Array) -> Array:
        """(N,) whether each row is classified correctly."""
        return logits.argmax(1) == targets

    def most_probable(self, logits: np.ndarray) -> np.ndarray:
        return logits.argmax(1)

    def leading_class(self, labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """(N,) the class to show for each row where only one can be shown, as in a heatmap."""
        return labels

    def one_hot(self, targets: np.ndarray) -> np.ndarray:
        return (targets[:, None] == np.arange(len(self.classes))).astype(np.int8)

    def as_text(self, targets: np.ndarray) -> list[str]:
        return [self.classes[target] for target in targets]

    def leads(self, logits: "Tensor") -> "Tensor":
        """(N, K) the logits centred per row, since a softmax ignores their mean."""
        return logits - logits.mean(1, keepdim=True)

    def training_loss(self, logits: "Tensor", targets: "Tensor", smoothing: float) -> "Tensor":
        """The batch's summed loss."""
        from torch.nn.functional import cross_entropy  # whoever has tensors has imported torch

        return cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)


@dataclass(frozen=True)
class MultiLabel:
    """Any number of labels per image. Logits are (N, K), and targets (N, K) 1, 0 or UNKNOWN."""

    name: ClassVar[TaskName] = "multi"
    exclusive: ClassVar[bool] = False
    classes: tuple[str, ...]

    def log_probabilities(self, logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        return -np.logaddexp(0.0, -np.asarray(logits, dtype=np.float64) / temperature)

    def probabilities(self, logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        return np.exp(self.log_probabilities(logits, temperature))

    def cell_nll(
        self, logits: np.ndarray, targets: np.ndarray, temperature: float = 1.0
    ) -> np.ndarray:
        """(N, K) each cell's binary cross-entropy; 0 where its target is unknown."""
        for_target = np.where(targets == 1, logits, -logits)
        return np.where(targets == UNKNOWN, 0.0, -self.log_probabilities(for_target, temperature))

    def nll(self, logits: np.ndarray, targets: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        """(N,) each row's NLL, scaled so that the mean over rows is the mean over known cells."""
        known_per_row = max(1, int((targets != UNKNOWN).sum())) / len(targets)
        return self.cell_nll(logits, targets, temperature).sum(axis=1) / known_per_row

    def hits(self, logits: Array, targets: Array) -> Array:
        """(N,) exact match: whether all of a row's known labels are right at a threshold of 0.5."""
        return (((logits > 0) == (targets == 1)) | (targets == UNKNOWN)).all(1)

    def most_probable(self, logits: np.ndarray) -> np.ndarray:
        return (logits > 0).astype(np.int8)

    def leading_class(self, labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(1)

    def one_hot(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def as_text(self, targets: np.ndarray) -> list[str]:
        return [JOINER.join(self.classes[k] for k in np.flatnonzero(row == 1)) for row in targets]

    def leads(self, logits: "Tensor") -> "Tensor":
        return logits

    def training_loss(self, logits: "Tensor", targets: "Tensor", smoothing: float) -> "Tensor":
        """The batch's loss, summed over its known cells."""
        from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

        smoothed = (targets == 1) * (1 - smoothing) + smoothing / 2
        known = (targets != UNKNOWN).to(logits.dtype)
        return cross_entropy(logits, smoothed.to(logits.dtype), weight=known, reduction="sum")


Task = SingleLabel | MultiLabel
TASKS: dict[TaskName, type[Task]] = {"single": SingleLabel, "multi": MultiLabel}


def task_named(name: TaskName, classes: Iterable[str]) -> Task:
    return TASKS[name](tuple(classes))


def strata(targets: np.ndarray) -> np.ndarray:
    """(N,) what to stratify a sample by: the class, or the rarest of an image's labels."""
    if targets.ndim == 1:
        return targets
    present = targets == 1
    commonness = np.where(present, present.sum(axis=0), np.inf)
    return np.where(present.any(axis=1), commonness.argmin(axis=1), targets.shape[1])


def in_turns(rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """`rows` reordered: the first of each class, then the second of each, and so on."""
    by_class = np.argsort(classes, kind="stable")
    turns = np.empty(len(rows), int)
    turns[by_class] = np.arange(len(rows)) - classes[by_class].searchsorted(classes[by_class])
    return np.asarray(rows[np.argsort(turns, kind="stable")])


def as_flags(values: ArrayLike, name: str) -> np.ndarray:
    """Validate multi-label targets as a matrix of 1, 0 and UNKNOWN. NaN becomes UNKNOWN."""
    matrix = as_matrix(values, name)
    flags = np.where(np.isnan(matrix), UNKNOWN, matrix) if matrix.dtype.kind == "f" else matrix
    if len(faulty := np.argwhere(~np.isin(flags, (1, 0, UNKNOWN)))):
        row, column = faulty[0]
        raise CalituneError(
            f"row {row} (counting from 0) of {name} holds {matrix[row, column]}. A label's column "
            "holds 1 or 0, and -1 or NaN where it is unknown."
        )
    return flags.astype(np.int8)


def as_matrix(values: ArrayLike, name: str) -> np.ndarray:
    array = as_numbers(values, name)
    if array.ndim not in (1, 2):
        raise CalituneError(f"{name} have shape {array.shape}; they must be N×K, or N.")
    if array.size == 0:
        raise CalituneError(f"there are no rows of {name}.")
    return array.reshape(len(array), -1)


def as_numbers(values: ArrayLike, name: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise CalituneError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise CalituneError(f"{name} must be numbers, and these are of type {array.dtype}.")
    return array
