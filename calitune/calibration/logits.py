"""Input validation for logits and labels, and the conversion of probabilities to logits."""

import numpy as np
from numpy.typing import ArrayLike

from calitune.core import progress
from calitune.core.errors import CalituneError
from calitune.core.task import UNKNOWN, as_matrix, as_numbers

LARGEST_LOGIT = 1e20  # beyond this a value stands for infinity, and products overflow float32
# How programs write the probabilities 0 and 1: as they are, in percent, or quantised.
SCALES = ((0, 1), (0, 100), (0, 255), (-128, 127), (0, 65535))
TOLERANCE = 0.02  # of a scale, by which a value or a row's sum may miss it
LARGEST_ADDED = 1e-3  # published files often have 1e-5 added to every value, to avoid log(0)
ENOUGH = 10  # values, to judge them by their range alone

Scale = tuple[int, int]


def checked(logits: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Logits as (N, K), not copied, and labels as (N,) integers. One logit z becomes (0, z)."""
    matrix = as_matrix(logits, "logits")
    _require_finite(matrix)
    _refuse_probabilities(
        matrix,
        "; in Python, pass log(p), or log(p / (1 - p)) for one column. If they are logits, "
        "subtract each row's largest from it, with a single logit z as the two columns 0 and z.",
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
    if unknown := np.count_nonzero(targets == UNKNOWN):
        if not (targets == 0).any():
            raise CalituneError(
                "the labels never say that one is absent, since -1 and a blank mean unknown. "
                "If they mean absent, write 0 in their place."
            )
        progress.say(f"{unknown:,} labels are -1 or blank, and are left out as unknown.")
    cells = matrix.reshape(-1, 1)
    if not probabilities:
        _refuse_probabilities(cells, ".")
        return matrix
    absent, present = logits_from_probabilities(cells, cells_per_row=matrix.shape[1]).T
    return (present - absent).reshape(matrix.shape)


def logits_from_probabilities(probabilities: ArrayLike, cells_per_row: int = 1) -> np.ndarray:
    """(N, K) logits whose softmax is `probabilities`; one column is the second class's.

    That column may list a table's cells, and `cells_per_row` then lets a message name the row.
    """
    given = as_matrix(probabilities, "probabilities")
    _require_finite(given)
    low, high = scale_of(given) or SCALES[0]
    matrix = (given.astype(np.float64) - low) / (high - low)
    if high > 1:
        progress.say(f"The probabilities were written from {low} to {high}, and were rescaled.")
    elif added := _added_to_each(given):
        progress.say(f"Every probability had {added:g} added to it, which was taken off.")
        # In the file's own precision, or rounding would swamp the smallest probabilities.
        matrix -= min(given.dtype.type(added), given.min())
    excess = _excess(matrix, high - low)
    is_faulty = (np.abs(matrix - 0.5) > 0.5 + TOLERANCE).any(axis=1) | (excess > 0)
    if is_faulty.any():
        sums = " and sum to 1. Leave out any other column, or divide sigmoids by their row's sum"
        raise CalituneError(
            f"row {is_faulty.argmax() // cells_per_row} (counting from 0) does not hold "
            f"probabilities: they lie in [0, 1]{sums if matrix.shape[1] > 1 else ''}."
        )
    if matrix.shape[1] > 1 and (short := np.count_nonzero(excess < 0)):
        progress.say(f"{short:,} rows sum to less than 1, and were divided by their sums.")
    matrix = matrix.clip(0, 1)
    if matrix.shape[1] == 1:
        matrix = np.hstack([1 - matrix, matrix])
    # A zero is a small number that was rounded away; it has no logarithm.
    floor = matrix[matrix > 0].min(initial=2e-3) / 2
    if zeros := np.count_nonzero(matrix <= 0):
        progress.say(f"{zeros:,} probabilities of 0 were raised to {floor:.1g}.")
    return np.log(np.maximum(matrix, floor))


def scale_of(matrix: np.ndarray) -> Scale | None:
    """The values that stand for 0 and 1, if these look like probabilities.

    They lie within a scale, give or take rounding. Then either most rows sum to 1, or the values
    cover the scale as logits do not: a class's vary by over half of it, and many lie near 0.
    """
    least, most = float(matrix.min()), float(matrix.max())
    # Any logits lie within a scale that starts below 0, so its bottom must be among the values.
    within = [
        (low, high)
        for low, high in SCALES
        if (least == low if low else least >= -TOLERANCE) and most <= high * (1 + TOLERANCE)
    ]
    for is_shown_by in (_sums, _range):
        for low, high in within:
            if is_shown_by((matrix.astype(np.float64) - low) / (high - low), high - low):
                return low, high
    return None


def _sums(scaled: np.ndarray, span: int) -> bool:
    return span == 1 if scaled.shape[1] == 1 else bool(np.mean(_excess(scaled, span) == 0) > 0.5)


def _range(scaled: np.ndarray, span: int) -> bool:
    if span > 1 and scaled.size < ENOUGH:
        return False
    if scaled.shape[1] == 1:  # logits this large would have negative ones among them
        return bool(scaled.max() > 0.5)
    is_near_zero = span == 1 or np.quantile(scaled, 0.25) < 0.1
    return bool(is_near_zero and np.ptp(scaled, axis=0).max() > 0.5)


def _excess(scaled: np.ndarray, span: int) -> np.ndarray:
    """(N,) how far each row's sum is above 1 or below it; 0 where rounding explains that."""
    # Rounding moves each value by up to half a step, which is at most a tenth or a whole number.
    step = np.diff(np.unique(scaled)).min(initial=min(0.1, 1 / span))
    excess = scaled.sum(axis=1) - 1
    return np.where(np.abs(excess) <= min(TOLERANCE + scaled.shape[1] * step / 2, 0.5), 0, excess)


def _refuse_probabilities(matrix: np.ndarray, advice: str) -> None:
    scale = scale_of(matrix)
    # Made-up logits are often 0 and 100 alone.
    if scale and (scale == SCALES[0] or not np.isin(matrix, scale).all()):
        raise CalituneError(
            f"these look like probabilities, not logits: all lie from {scale[0]} to {scale[1]}. "
            f"Give `calitune calibrate` the option --probabilities{advice}"
        )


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
