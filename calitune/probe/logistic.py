"""The probe's head: logistic regression on cached features. No torch."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from calitune.core.outputs import Outputs
from calitune.core.pool import Pool
from calitune.core.task import UNKNOWN, Task

INVERSE_PENALTIES = np.logspace(-4, 3, 15)  # scikit-learn's C, for standardised features


@dataclass(frozen=True)
class Head:
    weight: np.ndarray  # (K, D)
    bias: np.ndarray  # (K,)

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weight.T + self.bias


class Softmax:
    """Multinomial logistic regression, warm-started from the previous fit."""

    def __init__(self, targets: np.ndarray, classes: int, weights: np.ndarray | None) -> None:
        from sklearn.linear_model import LogisticRegression  # slow, and most fine-tunes need none

        self.targets, self.classes, self.weights = targets, classes, weights
        self.regression = LogisticRegression(max_iter=5000, warm_start=True)

    def fit(self, features: np.ndarray, inverse_penalty: float) -> Head:
        present = np.unique(self.targets)
        weight = np.zeros((self.classes, features.shape[1]), np.float32)
        # A fold may lack a rare class. That class gets about the probability of one more row.
        bias = np.full(self.classes, -math.log(len(self.targets) + 1), np.float32)
        bias[present] = 0
        if len(present) > 1:
            self.regression.set_params(C=inverse_penalty)
            with warnings.catch_warnings():
                # With one or two images per class, scikit-learn suspects a regression problem.
                warnings.filterwarnings("ignore", "The number of unique classes is greater")
                fit = self.regression.fit(features, self.targets, self.weights)
            # scikit-learn gives two classes one logit, the second's less the first's.
            parts = np.array([-0.5, 0.5]) if len(present) == 2 else np.ones(len(present))
            weight[present] = parts[:, None] * fit.coef_
            bias[present] = parts * fit.intercept_
        return Head(weight, bias)


class Sigmoids:
    """One-vs-rest logistic regressions, each on the rows where its label is known."""

    def __init__(self, targets: np.ndarray, classes: int, weights: np.ndarray | None) -> None:
        self.known = targets.T != UNKNOWN
        self.labels = [
            Softmax(targets[known, k], 2, None if weights is None else weights[known])
            for k, known in enumerate(self.known)
        ]

    def fit(self, features: np.ndarray, inverse_penalty: float) -> Head:
        heads = [
            label.fit(features if known.all() else features[known], inverse_penalty)
            for label, known in zip(self.labels, self.known, strict=True)
        ]
        weight = np.array([head.weight[1] - head.weight[0] for head in heads])
        return Head(weight, np.array([head.bias[1] - head.bias[0] for head in heads]))


REGRESSIONS: dict[str, type[Softmax | Sigmoids]] = {"single": Softmax, "multi": Sigmoids}


@cache
def _thread_pools() -> ThreadpoolController:
    """The thread pools' controller, cached because finding them takes longer than a fit."""
    return ThreadpoolController()


class Solver:
    """Fits logistic regression on fixed rows and sample `weights`, at one C after another."""

    def __init__(
        self,
        features: np.ndarray,
        targets: np.ndarray,
        task: Task,
        weights: np.ndarray | None = None,
    ) -> None:
        self.centre = features.mean(0, dtype=np.float64).astype(np.float32)
        self.features = features - self.centre
        # One scale for all: a scale per feature would give nearly dead features huge weights.
        self.scale = float(self.features.std(0, ddof=min(1, len(features) - 1)).mean()) or 1.0
        self.features /= self.scale
        self.regression = REGRESSIONS[task.name](targets, len(task.classes), weights)

    def solve(self, inverse_penalty: float) -> Head:
        """The head at this C, for the original features: centring and scaling are folded in."""
        with _thread_pools().limit(limits=1):  # on products this small, threads only get in the way
            head = self.regression.fit(self.features, inverse_penalty)
        weight = head.weight / self.scale
        return Head(weight, head.bias - weight @ self.centre)


@dataclass(frozen=True)
class Validated:
    """One penalty, tried on every fold of a pool."""

    inverse_penalty: float
    heads: list[Head]  # one per fold
    outputs: Outputs

    @property
    def nll(self) -> float:
        return float(self.outputs.nll().mean())


def best_penalty(
    features: np.ndarray,
    pool: Pool,
    task: Task,
    candidates: Sequence[float] | np.ndarray = INVERSE_PENALTIES,
) -> Validated:
    """The C with the lowest validation NLL, trying ever weaker penalties until it rises."""
    targets = pool.split.targets
    solvers = [Solver(features[f.training], targets[f.training], task) for f in pool.folds]
    tried: list[Validated] = []
    for inverse_penalty in map(float, candidates):
        heads = [solver.solve(inverse_penalty) for solver in solvers]
        pairs = zip(heads, pool.folds, strict=True)
        logits = [head.logits(features[fold.validation]) for head, fold in pairs]
        tried.append(Validated(inverse_penalty, heads, pool.outputs(logits, task)))
        if len(tried) > 1 and tried[-1].nll > tried[-2].nll:
            break  # past the minimum; weaker penalties only take longer to solve
    return min(tried, key=lambda trial: trial.nll)


def standardisation(features: np.ndarray, widths: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean and standard deviation. `widths` counts each backbone stage's features.

    A tenth of the stage's mean deviation is added to each, so that nearly dead features stay small.
    """
    by_stage = np.split(features.std(0, dtype=np.float64), np.cumsum(widths)[:-1])
    spread = np.concatenate(
        [stage + (stage.mean() / 10 if stage.mean() > 1e-12 else 1.0) for stage in by_stage]
    )
    return features.mean(0, dtype=np.float64).astype(np.float32), spread.astype(np.float32)
