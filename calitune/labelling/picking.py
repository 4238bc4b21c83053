"""Which images to label next (active learning), from their embedding alone.

Chosen images teach the most, but they are a biased sample, so they cannot measure a model.
Part of each batch is therefore drawn at random (session.py), and only that part validates.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from calitune.core.task import Task
from calitune.probe.logistic import Solver

RANDOM_PROPORTION = 0.4  # of a batch
UNFAMILIAR_PROPORTION = 0.25  # of a batch's chosen images
SHORTLIST = 10  # images considered for each one picked, so that the picks can differ
MOST_CLUSTERED = 5000  # images; a sample of this size has the same clusters
INVERSE_PENALTY = 0.03

Reason = Literal["typical", "unsure", "unfamiliar"]


@dataclass(frozen=True)
class Choice:
    index: int  # into the embedding
    reason: Reason
    suggested: tuple[str, ...] | None = None  # None before there is any label


class _Spread:
    """Counts a batch's images per subject."""

    def __init__(self, subjects: np.ndarray, drawn: Sequence[int]) -> None:
        self.subjects = subjects
        self._counts = np.bincount(subjects[list(drawn)], minlength=len(subjects))

    def take(self, candidates: np.ndarray, costs: np.ndarray) -> int:
        """The place of the cheapest candidate of the subjects that have fewest. Infinity is out."""
        counts = self._counts[self.subjects[candidates]]
        best = int(np.lexsort((costs, counts, np.isinf(costs)))[0])
        self._counts[self.subjects[candidates[best]]] += 1
        return best


def pick_batch(
    embedding: np.ndarray,
    *,
    labelled: np.ndarray,
    labels: np.ndarray,
    task: Task,
    choosable: np.ndarray,
    count: int,
    seed: int,
    subjects: np.ndarray | None = None,
    drawn: Sequence[int] = (),
) -> list[Choice]:
    """The batch's chosen images, in order of their suggestions.

    `labelled` and `choosable` are indices into `embedding`: of the images that have `labels`, and
    of those that may be chosen. `subjects` numbers each image's group of related ones, and the
    batch spreads over them, counting its randomly `drawn` images.
    """
    spread = _Spread(np.arange(len(embedding)) if subjects is None else subjects, drawn)
    # Shuffled anew each round, since only the first of very many are clustered.
    candidates = np.random.default_rng([seed, len(labelled)]).permutation(choosable)
    if len(labelled) and task.classes:
        return _informative(embedding, labelled, labels, task, candidates, count, spread)
    typical = _nearest_to_centres(embedding, candidates[:MOST_CLUSTERED], count, spread)
    return [Choice(index, "typical") for index in typical.tolist()]


def _informative(
    embedding: np.ndarray,
    labelled: np.ndarray,
    labels: np.ndarray,
    task: Task,
    candidates: np.ndarray,
    count: int,
    spread: _Spread,
) -> list[Choice]:
    """Diversity sampling far from the labelled images, plus clustered margin sampling."""
    head = Solver(embedding[labelled], labels, task).solve(INVERSE_PENALTY)
    logits = head.logits(embedding)
    can_be_unsure = len(np.unique(labels, axis=0)) > 1
    unfamiliar_count = round(UNFAMILIAR_PROPORTION * count) if can_be_unsure else count
    unfamiliar = _facility_location(embedding, labelled, candidates, unfamiliar_count, spread)

    rest, unsure_count = candidates[~np.isin(candidates, unfamiliar)], count - len(unfamiliar)
    margins = _margins(logits, task)
    least_sure = rest[np.argsort(margins[rest], kind="stable")]
    subjects = pd.Series(spread.subjects[least_sure])
    turns = subjects.groupby(subjects).cumcount().to_numpy() // SHORTLIST  # or one could fill it
    shortlist = least_sure[np.argsort(turns, kind="stable")][: SHORTLIST * unsure_count]
    unsure = _nearest_to_centres(embedding, shortlist, unsure_count, spread)

    suggested = task.one_hot(task.most_probable(logits))
    picks = []
    reasons: dict[Reason, np.ndarray] = {"unfamiliar": unfamiliar, "unsure": unsure}
    for reason, indices in reasons.items():
        for index in indices.tolist():
            names = tuple(task.classes[k] for k in np.flatnonzero(suggested[index]))
            picks.append(Choice(index, reason, names))
    return sorted(picks, key=lambda pick: (pick.suggested, -margins[pick.index]))


def _margins(logits: np.ndarray, task: Task) -> np.ndarray:
    """(N,) from 0 to 1: the margin between the likeliest answer and the next."""
    probabilities = task.probabilities(logits)
    if not task.exclusive:
        return np.abs(2 * probabilities - 1).mean(1)
    ranked = np.sort(np.pad(probabilities, ((0, 0), (1, 0))), axis=1)  # one class has no next
    return ranked[:, -1] - ranked[:, -2]


def _facility_location(
    embedding: np.ndarray, labelled: np.ndarray, candidates: np.ndarray, count: int, spread: _Spread
) -> np.ndarray:
    """Greedy facility location: picks that most raise each image's similarity to a labelled one.

    That finds the centres of clusters without labels, and not lone outliers.
    """
    points = embedding[candidates[:MOST_CLUSTERED]]
    similarity, nearest = points @ points.T, (points @ embedding[labelled].T).max(1)

    def gains_on(rows: np.ndarray) -> np.ndarray:
        return np.maximum(similarity[rows] - nearest[rows, None], 0).sum(0)

    picked, gains = [], gains_on(np.arange(len(points)))
    for _ in range(min(count, len(points))):
        picked.append(best := spread.take(candidates[:MOST_CLUSTERED], -gains))
        closer = np.flatnonzero(similarity[best] > nearest)  # no other image's part changes
        gains -= gains_on(closer)
        nearest[closer] = similarity[best, closer]
        gains += gains_on(closer)
        gains[best] = -np.inf
    return candidates[picked]


def _nearest_to_centres(
    embedding: np.ndarray, candidates: np.ndarray, count: int, spread: _Spread
) -> np.ndarray:
    """The candidate nearest to the centre of each of `count` k-means clusters."""
    if not 0 < count < len(candidates):
        return candidates[:count]
    points = embedding[candidates]
    # On one thread the sums, and so the clusters, are the same every time.
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # copies leave clusters empty
        distances = KMeans(count, n_init=1, max_iter=30, random_state=0).fit_transform(points)
    nearest = []
    for cluster in range(count):
        nearest.append(spread.take(candidates, distances[:, cluster]))
        distances[nearest[-1]] = np.inf
    return candidates[nearest]
