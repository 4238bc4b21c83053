"""A quick probe: ridge regression, whose leave-one-out scores have a closed form."""

import numpy as np

from calitune.core.card import Card
from calitune.core.outputs import Outputs
from calitune.core.split import Split
from calitune.core.task import UNKNOWN, Task
from calitune.probe.logistic import standardisation


def fresh_probe(features: np.ndarray, split: Split, task: Task, penalty: float = 1.0) -> Outputs:
    """Leave-one-out scores of a ridge classifier, or leave-one-group-out where there are groups.

    They rank the classes as logits do, but need temperature scaling to give probabilities.
    """
    gram = gram_matrix(features.astype(np.float64)) + 1.0  # the constant is an intercept
    cells = task.one_hot(split.targets)
    signs = np.where(cells == UNKNOWN, 0.0, 2.0 * cells - 1)
    inverse = np.linalg.inv(gram + penalty * np.eye(len(gram)))
    # For ridge regression, the errors of rows that are left out have this closed form.
    weights = inverse @ signs
    errors = weights / inverse.diagonal()[:, None]
    if (groups := split.groups) is not None:
        for group in np.flatnonzero(np.bincount(groups) > 1):
            rows = np.flatnonzero(groups == group)
            errors[rows] = np.linalg.solve(inverse[np.ix_(rows, rows)], weights[rows])
    return Outputs(signs - errors, split.targets, split.rows, task)


def as_head_reads(card: Card, features: np.ndarray, stages: str | None = None) -> np.ndarray:
    """The last stage's features, or all of them standardised. `stages` overrules the model's."""
    read = slice(-card.widths[-1] if (stages or card.features) == "last" else 0, None)
    if read.start and card.pooling == "mean":
        return features[:, read]
    centre, spread = standardisation(features, card.widths)
    return ((features - centre) / spread)[:, read]


def gram_matrix(values: np.ndarray) -> np.ndarray:
    """The linear kernel of the centred rows, scaled to a mean diagonal of 1 unless it is zero."""
    centred = values - values.mean(0)
    gram = centred @ centred.T
    return gram / (gram.diagonal().mean() or 1.0)
