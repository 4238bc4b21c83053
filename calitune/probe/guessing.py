"""Self-training: refit the head on its most confident pseudo-labels ("guesses"), for a few rounds.

Alone, that would only confirm the head's mistakes. So the probabilities are first corrected by
label spreading over nearest neighbours, and by aligning them with the labels' class distribution.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from calitune.core.task import UNKNOWN, Task
from calitune.probe.embedding import Projection, unit_length
from calitune.probe.logistic import Head, Solver

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

KEPT = (0.5, 0.7, 0.9)  # the proportion of each class's guesses that each round learns from
LABEL_WEIGHT = 5.0  # of a true label, where a guess weighs 1
INVERSE_PENALTY = 0.02  # scikit-learn's C; fixed, so that no validation label affects the guesses
NEIGHBOURS = 10
SMOOTHING, SMOOTHING_STEPS = 0.8, 10  # the neighbours' weight: LabelSpreading's alpha
ALIGNMENT, ALIGNMENT_STEPS = 0.5, 10  # only half way: the labels' proportions may be wrong


@dataclass(frozen=True)
class Guessed:
    head: Head  # on the features as they were given
    guesses: np.ndarray  # each unlabelled image's class; UNKNOWN where the head was too unsure


def self_train(
    labelled: np.ndarray,
    targets: np.ndarray,
    unlabelled: np.ndarray,
    widths: Sequence[int],
    task: Task,
    proportions: np.ndarray,
) -> Guessed:
    """Self-train on `labelled` and `unlabelled` features. `proportions` is the class prior."""
    features = np.concatenate([labelled, unlabelled])
    projection = Projection.fit(features, widths)
    components = projection(features)
    others = components[len(labelled) :]
    weights = np.repeat([LABEL_WEIGHT, 1.0], [len(labelled), len(unlabelled)])

    def solve(guesses: np.ndarray) -> Head:
        classes = np.concatenate([targets, guesses])
        known = classes != UNKNOWN
        solver = Solver(components[known], classes[known], task, weights[known])
        return solver.solve(INVERSE_PENALTY)

    guesses = np.full(len(unlabelled), UNKNOWN)
    head = solve(guesses)
    if len(unlabelled) > NEIGHBOURS:
        graph = neighbour_graph(others)
        for kept in KEPT:
            probabilities = smoothed(task.probabilities(head.logits(others)), graph)
            guesses = most_confident(aligned(probabilities, proportions), kept)
            head = solve(guesses)
    weight = head.weight @ projection.matrix.T
    return Guessed(Head(weight, head.bias - weight @ projection.centre), guesses)


def neighbour_graph(components: np.ndarray) -> "csr_matrix":
    """(N, N) the cosine k-nearest-neighbour graph, symmetrised and then row-normalised."""
    from sklearn.neighbors import kneighbors_graph  # slow, and most fine-tunes need none
    from sklearn.preprocessing import normalize

    nearest = kneighbors_graph(unit_length(components), NEIGHBOURS)
    return normalize(nearest + nearest.T, "l1")


def smoothed(probabilities: np.ndarray, graph: "csr_matrix") -> np.ndarray:
    """Label spreading (Zhou et al., 2004), with the head's probabilities in place of labels."""
    result = probabilities
    for _ in range(SMOOTHING_STEPS):
        result = SMOOTHING * (graph @ result) + (1 - SMOOTHING) * probabilities
    return result


def aligned(probabilities: np.ndarray, proportions: np.ndarray) -> np.ndarray:
    """Distribution alignment: scale each class's probabilities towards a mean of its proportion."""

    def scaled(scales: np.ndarray) -> np.ndarray:
        unnormalised = probabilities * scales + 1e-30
        return unnormalised / unnormalised.sum(1, keepdims=True)

    scales = np.ones(len(proportions))
    for _ in range(ALIGNMENT_STEPS):
        scales *= proportions / scaled(scales).mean(0)
    return scaled(scales**ALIGNMENT)


def most_confident(probabilities: np.ndarray, kept: float) -> np.ndarray:
    """The most confident proportion `kept` of each class's pseudo-labels; UNKNOWN for the rest.

    It goes class by class, so that the easy classes do not crowd out the hard ones.
    """
    guesses, confidence = probabilities.argmax(1), probabilities.max(1)
    for label in np.unique(guesses):
        members = np.flatnonzero(guesses == label)
        ranked = members[np.argsort(-confidence[members], kind="stable")]
        guesses[ranked[int(np.ceil(kept * len(members))) :]] = UNKNOWN
    return guesses


def class_proportions(counts: np.ndarray) -> np.ndarray:
    """(K,) the class prior: the proportions of `counts`, shrunk towards uniform.

    The shrinkage is the part of their chi-square that chance explains. A count of 0 stays at 0.
    """
    present = counts[counts > 0]
    chi_square = ((present - present.mean()) ** 2).sum() / present.mean()
    shrinkage = min(1.0, (len(present) - 1) / max(chi_square, 1e-9))
    shrunk = np.where(counts > 0, counts + shrinkage * (present.mean() - counts), 0)
    return shrunk / shrunk.sum()
