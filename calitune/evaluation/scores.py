"""The formula of each score, written as a mean over rows so that it can have an interval."""

from dataclasses import dataclass

import numpy as np

from calitune.core.outputs import Outputs
from calitune.core.task import UNKNOWN, SingleLabel, Task, in_turns
from calitune.decisions.stored import Calibration
from calitune.evaluation.intervals import Mean
from calitune.evaluation.stored import Confusion, PerClass

MISTAKES_KEPT = 12
YES_OR_NO = SingleLabel(("absent", "present"))


def calibrated(outputs: Outputs, calibration: Calibration | None) -> np.ndarray:
    """(N, K) calibrated logits, or the raw ones without a calibration."""
    return calibration.applied(outputs.logits) if calibration else outputs.logits.astype(np.float64)


@dataclass(frozen=True)
class Predictions:
    """Each row's most probable class and its confidence. Arrays are (N,) unless noted."""

    labels: np.ndarray
    predicted: np.ndarray
    log_probabilities: np.ndarray  # (N, K)
    confidence: np.ndarray
    nll: np.ndarray

    @classmethod
    def of(cls, outputs: Outputs, calibration: Calibration | None = None) -> "Predictions":
        if calibration is None:
            return cls._of(outputs.task, outputs.logits, outputs.targets)
        logits = calibration.shifted(outputs.logits)
        return cls._of(outputs.task, logits, outputs.targets, calibration.temperature)

    @classmethod
    def of_label(cls, log_odds: np.ndarray, truth: np.ndarray) -> "Predictions":
        """One label of a multi-label task as a binary problem, in which 1 is "present"."""
        # Column by column in memory, which makes sums over the two classes many times quicker.
        logits = np.stack([np.zeros(len(truth)), log_odds]).T
        return cls._of(YES_OR_NO, logits, truth.astype(int))

    @classmethod
    def _of(
        cls, task: Task, logits: np.ndarray, labels: np.ndarray, temperature: float = 1.0
    ) -> "Predictions":
        log_probabilities = task.log_probabilities(logits, temperature)
        return cls(
            labels=labels,
            predicted=logits.argmax(axis=1),
            log_probabilities=log_probabilities,
            confidence=np.exp(log_probabilities.max(axis=1)),
            nll=task.nll(logits, labels, temperature),
        )

    @property
    def correct(self) -> np.ndarray:
        return self.predicted == self.labels


def nll(predictions: Predictions) -> Mean:
    """Log loss. It has no upper limit, so the worst case is a mistake of median confidence."""
    runner_up = np.partition(predictions.log_probabilities, -2, axis=1)[:, -2]
    return Mean(predictions.nll, (0.0, -float(np.median(runner_up))), limits=(0.0, np.inf))


def brier(predictions: Predictions) -> Mean:
    probabilities = np.exp(predictions.log_probabilities)
    squares = np.vecdot(probabilities, probabilities) - 2 * np.exp(-predictions.nll) + 1
    if probabilities.shape[1] == 2:  # by convention (p − y)², half the sum over both classes
        return Mean(squares / 2, (0.0, 1.0))
    return Mean(squares, (0.0, 2.0), limits=(0.0, 2.0))


def balanced_accuracy(predictions: Predictions) -> Mean:
    return mean_recall(predictions.labels, predictions.correct)


def mean_recall(labels: np.ndarray, hits: np.ndarray) -> Mean:
    return Mean(hits.astype(np.float64), (0.0, 1.0), _equal_classes(labels))


def f1(binary: Predictions) -> Mean | None:
    """Binary F1 of class 1; None if it is neither present nor predicted."""
    involved, tp = binary.labels + binary.predicted, binary.labels * binary.predicted
    if not involved.any():
        return None
    # A true positive weighs 2 and a mistake 1, which makes F1 a weighted proportion.
    return Mean(tp.astype(np.float64), (0.0, 1.0), involved.astype(np.float64))


def average_precision(binary: Predictions) -> Mean | None:
    """Binary average precision of class 1, with each row's influence on it."""
    positive = binary.labels == 1
    if not positive.any():
        return None
    level, tp, flagged = ranked_counts(log_odds(binary.log_probabilities)[:, 1], positive)
    precision, proportion = tp / flagged, np.diff(tp, prepend=0) / tp[-1]
    score = float(proportion @ precision)

    def from_level_down(values: np.ndarray) -> np.ndarray:
        return np.asarray(values[::-1].cumsum()[::-1][level])

    # A row changes the precision of every positive that it is ranked with or above.
    as_positive = (precision[level] - score) / tp[-1]
    as_positive += from_level_down(proportion * (1 - precision) / flagged)
    as_negative = -from_level_down(proportion * precision / flagged)
    influence = np.where(positive, as_positive, as_negative)
    return _as_mean(score, influence, binary.labels, reach=2)


def ranked_counts(score: np.ndarray, positive: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each row's dense rank by falling score, and the cumulative positives and rows by rank."""
    level = np.unique(-score, return_inverse=True)[1]  # rows that tie pass a threshold together
    return level, np.bincount(level, positive).cumsum(), np.bincount(level).cumsum()


def macro_f1(labels: np.ndarray, predicted: np.ndarray, classes: int) -> Mean:
    """The mean F1 of the classes that are present or predicted."""
    hits = labels == predicted
    involved = np.bincount(np.concatenate([labels, predicted]), minlength=classes)
    each = 2 * np.bincount(labels[hits], minlength=classes) / np.maximum(involved, 1)
    # One more row changes the F1 of its true class and of its predicted one by these slopes.
    slope = 1 / np.maximum(involved, 1) / np.count_nonzero(involved)
    influence = (2 * hits - each[labels]) * slope[labels] - each[predicted] * slope[predicted]
    return _as_mean(float(each[involved > 0].mean()), influence, labels, reach=2)


def auroc(predictions: Predictions) -> Mean | None:
    """One-vs-rest AUROC, macro-averaged over the classes present; None with only one."""
    labels = predictions.labels
    present = np.unique(labels)
    if len(present) < 2:
        return None
    ranking = log_odds(predictions.log_probabilities)
    areas, influence = [], np.zeros(len(labels))
    for label in present:
        members = labels == label
        own, others = ranking[members, label], ranking[~members, label]
        # DeLong's placements: how much of the other side each row is rightly ranked against.
        above, below = _proportion_beaten(own, others), 1 - _proportion_beaten(others, own)
        areas.append(above.mean())
        influence[members] += (above - above.mean()) / len(own)
        influence[~members] += (below - above.mean()) / len(others)
    reach = 1 + 1 / (len(present) - 1)
    return _as_mean(float(np.mean(areas)), influence / len(present), labels, reach)


def log_odds(log_probabilities: np.ndarray) -> np.ndarray:
    """(N, K) ranking scores. For two classes, log odds: they do not tie where p rounds to 1."""
    if log_probabilities.shape[1] == 2:
        return log_probabilities - log_probabilities[:, ::-1]
    return log_probabilities


def _proportion_beaten(values: np.ndarray, rivals: np.ndarray) -> np.ndarray:
    ordered, order, beaten = np.sort(rivals), values.argsort(), np.zeros(len(values))
    for side in ("left", "right"):
        beaten[order] += np.searchsorted(ordered, values[order], side)  # quicker when sorted
    return beaten / 2 / len(rivals)  # a tie counts half


def _as_mean(score: float, influence: np.ndarray, labels: np.ndarray, reach: float) -> Mean:
    """Linearise a score in [0, 1] as a weighted mean, from each row's `influence` on it.

    A row counts in other classes' scores too, so its worst case is `reach` times a plain value's.
    """
    weights = _equal_classes(labels)
    unseen = score - reach * score, score + reach * (1 - score)
    return Mean(score + influence / weights, unseen, weights)


def _equal_classes(labels: np.ndarray) -> np.ndarray:
    """(N,) weights that sum to 1, and to the same for each class present."""
    counts = np.bincount(labels)
    return 1 / (counts[labels] * np.count_nonzero(counts))


def per_class(task: Task, targets: np.ndarray, given: np.ndarray) -> PerClass:
    truth = task.one_hot(targets)
    present, flagged = truth == 1, (task.one_hot(given) == 1) & (truth != UNKNOWN)
    support, called, right = (cells.sum(axis=0) for cells in (present, flagged, present & flagged))

    def ratios(parts: np.ndarray, wholes: np.ndarray) -> list[float | None]:
        return [part / whole if whole else None for part, whole in zip(parts, wholes, strict=True)]

    return PerClass(
        rows=support.tolist(),
        recall=ratios(right, support),
        precision=ratios(right, called),
        f1=ratios(2 * right, support + called),
    )


def confusion(labels: np.ndarray, predicted: np.ndarray) -> Confusion:
    (true, called), count = np.unique(np.stack([labels, predicted]), axis=1, return_counts=True)
    return Confusion(true=true.tolist(), predicted=called.tolist(), count=count.tolist())


def worst(
    confidence: np.ndarray, wrong: np.ndarray, classes: np.ndarray, referred: np.ndarray | None
) -> np.ndarray:
    """The `wrong` rows to show: the surest of each class in turn, and those not referred first."""
    parts = [wrong] if referred is None else [wrong & ~referred, wrong & referred]
    ranked = (highest(confidence, part, len(part)) for part in parts)
    return np.concatenate([in_turns(rows, classes[rows]) for rows in ranked])[:MISTAKES_KEPT]


def highest(values: np.ndarray, among: np.ndarray, count: int = MISTAKES_KEPT) -> np.ndarray:
    """The rows with the highest values, of those that the (N,) booleans `among` mark."""
    rows = np.flatnonzero(among)
    return rows[np.argsort(-values[rows], kind="stable")][:count]
