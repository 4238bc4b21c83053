"""Self-training: a head guesses the unlabelled images, and is solved again on its surest guesses.

Alone, that would only confirm the head's mistakes. Two things correct the guesses first: similar
images should have one class, and the classes should be about as common as among the labels.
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
INVERSE_PENALTY = 0.02  # fixed, so that no validation label has a say in the guesses
NEIGHBOURS = 10
SMOOTHING, SMOOTHING_STEPS = 0.8, 10  # the neighbours' part in an image's probabilities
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
    """`labelled` and `unlabelled` are features. `proportions` are the classes' expected ones."""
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
            guesses = surest(aligned(probabilities, proportions), kept)
            head = solve(guesses)
    weight = head.weight @ projection.matrix.T
    return Guessed(Head(weight, head.bias - weight @ projection.centre), guesses)


def neighbour_graph(components: np.ndarray) -> "csr_matrix":
    """(N, N) the product with which takes the mean over each image's nearest neighbours."""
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
    """Scale each class's probabilities, so that their mean moves towards its proportion."""

    def scaled(scales: np.ndarray) -> np.ndarray:
        unnormalised = probabilities * scales + 1e-30
        return unnormalised / unnormalised.sum(1, keepdims=True)

    scales = np.ones(len(proportions))
    for _ in range(ALIGNMENT_STEPS):
        scales *= proportions / scaled(scales).mean(0)
    return scaled(scales**ALIGNMENT)


def surest(probabilities: np.ndarray, kept: float) -> np.ndarray:
    """Class by class, so that the easy classes do not crowd out the hard ones."""
    guesses, confidence = probabilities.argmax(1), probabilities.max(1)
    for label in np.unique(guesses):
        members = np.flatnonzero(guesses == label)
        ranked = members[np.argsort(-confidence[members], kind="stable")]
        guesses[ranked[int(np.ceil(kept * len(members))) :]] = UNKNOWN
    return guesses


def class_proportions(counts: np.ndarray) -> np.ndarray:
    """(K,) those of the `counts`, evened out by as much as chance explains of their differences.

    A class with a count of 0 stays at 0.
    """
    present = counts[counts > 0]
    chi_square = ((present - present.mean()) ** 2).sum() / present.mean()
    by_chance = min(1.0, (len(present) - 1) / max(chi_square, 1e-9))
    evened = np.where(counts > 0, counts + by_chance * (present.mean() - counts), 0)
    return evened / evened.sum()
