"""Input validation for logits and labels, and the conversion of probabilities to logits."""

import numpy as np
from numpy.typing import ArrayLike

from calitune.core import progress
from calitune.core.errors import CalituneError
from calitune.core.task import UNKNOWN, as_matrix, as_numbers

LARGEST_LOGIT = 1e20  # beyond this a value stands for infinity, and products overflow float32
SUM_TOLERANCE = 0.02  # probabilities in half precision still sum to 1
LARGEST_ADDED = 1e-3  # published files often have 1e-5 added to every value, to avoid log(0)


def checked(logits: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Logits as (N, K), not copied, and labels as (N,) integers. One logit z becomes (0, z)."""
    matrix = as_matrix(logits, "logits")
    _require_finite(matrix)
    if are_probabilities(matrix):
        shape = "every row sums to 1" if matrix.shape[1] > 1 else "there is one per row"
        raise CalituneError(
            f"these look like probabilities, not logits: all lie in [0, 1] and {shape}, "
            "allowing for rounding, percent, and a small number added to each. "
            "Give `calitune calibrate` the option --probabilities; in Python, pass log(p), "
            "or log(p / (1 - p)) for one column. A single logit z that does lie in [0, 1] "
            "can be passed as the two columns 0 and z."
        )
    if matrix.shape[1] == 1:
        matrix = np.hstack([np.zeros_like(matrix), matrix])
    return matrix, _checked_labels(labels, *matrix.shape)


def checked_multi_label(matrix: np.ndarray, targets: np.ndarray, probabilities: bool) -> np.ndarray:
    """(N, K) logits, one per label, from logits or from each label's own `probabilities`."""
    _require_finite(matrix)
    if matrix.shape != targets.shape:
        raise CalituneError(f"logits have shape {matrix.shape}, and labels {targets.shape}.")
    if (targets == UNKNOWN).all():
        raise CalituneError("every label is unknown.")
    cells = matrix.reshape(-1, 1)
    if not probabilities:
        if are_probabilities(cells):
            raise CalituneError(
                "these look like probabilities, not logits: all lie in [0, 1], allowing for "
                "percent. Give `calitune calibrate` the option --probabilities."
            )
        return matrix
    absent, present = logits_from_probabilities(cells, cells_per_row=matrix.shape[1]).T
    return (present - absent).reshape(matrix.shape)


def logits_from_probabilities(probabilities: ArrayLike, cells_per_row: int = 1) -> np.ndarray:
    """(N, K) logits whose softmax is `probabilities`; one column is the second class's.

    That column may list a table's cells, and `cells_per_row` then lets a message name the row.
    """
    given = as_matrix(probabilities, "probabilities")
    _require_finite(given)
    matrix = given.astype(np.float64)
    if added := _added_to_each(given):
        progress.say(f"Every probability had {added:g} added to it, which was taken off.")
        # In the file's own precision, or rounding would swamp the smallest probabilities.
        matrix = (matrix - min(given.dtype.type(added), given.min())).clip(0)
    elif _are_percentages(matrix) or (np.isin(matrix, (0, 100)).all() and matrix.any()):
        progress.say("The probabilities are in percent, and were divided by 100.")
        matrix /= 100
    if len(faulty := np.flatnonzero(~_rows_of_probabilities(matrix))):
        raise CalituneError(
            f"row {faulty[0] // cells_per_row} (counting from 0) does not hold probabilities: "
            f"they lie in [0, 1]{' and sum to 1' if matrix.shape[1] > 1 else ''}."
        )
    if matrix.shape[1] == 1:
        matrix = np.hstack([1 - matrix, matrix])
    # A zero is a small number that was rounded away; it has no logarithm.
    floor = min(matrix[matrix > 0].min() / 2, 1e-3)
    if zeros := np.count_nonzero(matrix <= 0):
        progress.say(f"{zeros:,} probabilities of 0 were raised to {floor:.1g}.")
    return np.log(np.maximum(matrix, floor))


def are_probabilities(matrix: np.ndarray) -> bool:
    """Whether the rows are probabilities, even if rounded, in percent, or plus a small epsilon."""
    if matrix[0].min() < 0:  # this settles it for nearly all logits, and spares a pass
        return False
    is_converted = _added_to_each(matrix) > 0 or _are_percentages(matrix)
    return is_converted or bool(_rows_of_probabilities(matrix).all())


def _added_to_each(matrix: np.ndarray) -> float:
    """The small, round number that was added to every probability, or 0."""
    if matrix.shape[1] == 1:  # without a sum, only a value above 1 shows it
        excess = float(matrix.max()) - 1
        added = 10.0 ** np.ceil(np.log10(0.9 * excess)) if excess > 0 else 0.0
    else:
        excesses = (matrix.sum(axis=1, dtype=np.float64) - 1) / matrix.shape[1]
        added = float(f"{np.median(excesses):.0e}")
        if np.abs(excesses - added).max() > added / 2:
            return 0.0
    return float(added) if 1e-9 <= added <= min(LARGEST_ADDED, 1.001 * matrix.min()) else 0.0


def _are_percentages(matrix: np.ndarray) -> bool:
    if matrix.min() < 0 or not 1 + LARGEST_ADDED < matrix.max() <= 100:
        return False
    if matrix.shape[1] == 1:  # real logits this large would have negative ones among them
        return len(matrix) >= 10 and matrix.max() > 50
    is_one_hot = np.isin(matrix, (0, 100)).all()  # as made-up logits often are
    return not is_one_hot and bool(_rows_of_probabilities(matrix / 100).all())


def _rows_of_probabilities(matrix: np.ndarray) -> np.ndarray:
    in_range = (matrix.min(axis=1) >= 0) & (matrix.max(axis=1) <= 1 + LARGEST_ADDED)
    if matrix.shape[1] == 1 or not in_range.any():
        return in_range
    # Rounding moves each value by up to half a step, and so the sum by that much per class.
    steps = [step for step in (0.1, 0.01, 0.001) if _are_multiples(matrix, step)]
    tolerance = max(SUM_TOLERANCE, matrix.shape[1] * max(steps, default=0) / 2)
    return in_range & (np.abs(matrix.sum(axis=1, dtype=np.float64) - 1) <= tolerance + 1e-6)


def _are_multiples(matrix: np.ndarray, step: float) -> bool:
    return all(
        np.abs(rows / step - np.rint(rows / step)).max() < 1e-3 for rows in (matrix[:1], matrix)
    )


def _require_finite(matrix: np.ndarray) -> None:
    # Written so that NaN fails the comparison.
    if float(matrix.min()) > -LARGEST_LOGIT and float(matrix.max()) < LARGEST_LOGIT:
        return
    row, column = np.argwhere(~(np.abs(matrix, dtype=np.float64) < LARGEST_LOGIT))[0]
    raise CalituneError(
        f"row {row} (counting from 0) holds {matrix[row, column]}; every value must be finite, "
        f"and below {LARGEST_LOGIT:g} in size."
    )


def _checked_labels(labels: ArrayLike, rows: int, classes: int) -> np.ndarray:
    array = as_numbers(labels, "labels")
    if array.shape[1:] == (1,):
        array = array[:, 0]
    if array.ndim != 1:
        raise CalituneError(
            f"labels have shape {array.shape}; they must be one class index per row, not one-hot."
        )
    if len(array) != rows:
        raise CalituneError(f"there are {rows} rows of logits and {len(array)} labels.")
    faulty = np.flatnonzero(~np.isin(array, np.arange(classes)))
    if len(faulty):
        raise CalituneError(
            f"row {faulty[0]} (counting from 0) has the label {array[faulty[0]]}; with "
            f"{classes} classes, labels are whole numbers from 0 to {classes - 1}."
        )
    return array.astype(np.int64)
