"""The probe's head: L2-penalised logistic regression on cached features. No torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from calitune.core import progress
from calitune.core.outputs import Outputs
from calitune.core.pool import Pool
from calitune.core.task import UNKNOWN, Task

INVERSE_PENALTIES = np.logspace(-4, 3, 15)  # scikit-learn's C, for standardised features
FIRST_TRIED = 0.01
AXES, SAMPLE = 128, 2048  # principal axes that precondition a fit, and rows to find them from
TOLERANCE = 1e-5  # a fit ends at a step that lowers the mean loss by less


@dataclass(frozen=True)
class Head:
    weight: np.ndarray  # (K, D)
    bias: np.ndarray  # (K,)

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weight.T + self.bias


# From logits (N, K), which it may overwrite: each row's loss, and its gradient by the logits.
Loss = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Problem:
    """What is to be learnt. A fold may lack a rare class, which then only gets a constant logit."""

    loss: Loss  # of the learnt outputs
    is_learnt: np.ndarray  # (K,)
    prior_logits: np.ndarray  # (K,)
    penalty: float = 1.0


def multinomial(targets: np.ndarray, classes: int) -> Problem:
    counts = np.bincount(targets, minlength=classes)
    own = np.arange(len(targets)), np.cumsum(counts > 0)[targets] - 1

    def cross_entropy(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logits -= logits.max(1, keepdims=True)
        right = logits[own]
        sums = np.exp(logits, out=logits).sum(1)
        logits /= sums[:, None]
        logits[own] -= 1
        return np.log(sums) - right, logits

    # An absent class gets about the probability of one more row.
    prior = np.where(counts, np.log(np.maximum(counts, 1) / counts.max()), -np.log1p(len(targets)))
    # Two classes share one logit between them, so twice the penalty makes C mean what it does in
    # a binary regression.
    return Problem(cross_entropy, counts > 0, prior, 2.0 if (counts > 0).sum() == 2 else 1.0)


def one_vs_rest(targets: np.ndarray, classes: int) -> Problem:
    """Each label is learnt from the rows where it is known."""
    present, absent = (targets == 1).sum(0), (targets == 0).sum(0)
    is_learnt = (present > 0) & (absent > 0)
    known, truth = (targets != UNKNOWN)[:, is_learnt], (targets == 1)[:, is_learnt]

    def cross_entropy(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        softplus = np.logaddexp(0, logits)
        losses, slopes = softplus - truth * logits, np.exp(logits - softplus) - truth
        return (losses * known).sum(1), slopes * known

    return Problem(cross_entropy, is_learnt, np.log((present + 1) / (absent + 1)))


PROBLEMS = {"single": multinomial, "multi": one_vs_rest}


class Solver:
    """Fits logistic regression on fixed rows and sample `weights`, at one C after another.

    It minimises what scikit-learn's LogisticRegression does, by L-BFGS from the previous fit.
    A backbone's features are so correlated that this would take hundreds of steps, so it is
    preconditioned along their principal axes.
    """

    def __init__(
        self,
        features: np.ndarray,
        targets: np.ndarray,
        task: Task,
        weights: np.ndarray | None = None,
    ) -> None:
        self.centre = features.mean(0, dtype=np.float64).astype(np.float32)
        self.features = np.subtract(features, self.centre, dtype=np.float32)
        squares = np.einsum("nd,nd->d", self.features, self.features)
        # One scale for all: a scale per feature would give nearly dead features huge weights.
        self.scale = float(np.sqrt(squares / max(1, len(features) - 1)).mean()) or 1.0
        self.features /= self.scale
        self.axes, self.variances = principal_axes(self.features)
        self.weights = (np.ones(len(targets)) if weights is None else weights).astype(np.float32)
        self.problem = PROBLEMS[task.name](targets, len(task.classes))
        bias = self.problem.prior_logits[self.problem.is_learnt].astype(np.float32)
        self.fit = Head(np.zeros((len(bias), features.shape[1]), np.float32), bias)

    def solve(self, inverse_penalty: float, on_step: Callable[[], object] = lambda: 0) -> Head:
        """The head at this C, for the original features: centring and scaling are folded in."""
        is_learnt, bias = self.problem.is_learnt, self.problem.prior_logits.astype(np.float32)
        weight = np.zeros((len(bias), len(self.centre)), np.float32)
        if is_learnt.any():
            penalty = self.problem.penalty / inverse_penalty / float(self.weights.sum())
            self.fit = self._minimum(penalty, on_step)
            weight[is_learnt], bias[is_learnt] = self.fit.weight / self.scale, self.fit.bias
        return Head(weight, bias - weight @ self.centre)

    def _minimum(self, penalty: float, on_step: Callable[[], object]) -> Head:
        start, parts = self.fit, self.weights / self.weights.sum()
        # The squared gradient estimates the loss's curvature by a logit, as in Fisher's method.
        slopes = self.problem.loss(start.logits(self.features))[1]
        curvature = max(float(parts @ np.square(slopes).mean(1)), 1e-6)
        steps = ((curvature * self.variances + penalty) ** -0.5).astype(np.float32)

        def preconditioned(weight: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            along = (weight @ self.axes.T) * (steps[:-1] - steps[-1])
            return steps[-1] * weight + along @ self.axes, bias * curvature**-0.5

        def head_at(point: np.ndarray) -> Head:
            moved = point.astype(np.float32).reshape(len(start.bias), -1)
            weight, bias = preconditioned(moved[:, :-1], moved[:, -1])
            return Head(start.weight + weight, start.bias + bias)

        def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
            on_step()
            head = head_at(point)
            losses, slopes = self.problem.loss(head.logits(self.features))
            slopes *= parts[:, None]
            by_weight = slopes.T @ self.features + penalty * head.weight
            squares = np.square(head.weight).sum(dtype=np.float64)
            loss = losses.astype(np.float64) @ parts + penalty / 2 * squares
            return loss, np.column_stack(preconditioned(by_weight, slopes.sum(0))).ravel()

        origin = np.zeros(start.weight.size + start.bias.size)
        options = {"ftol": TOLERANCE, "gtol": 1e-9, "maxcor": 5, "maxiter": 2000}
        found = minimize(loss_and_gradient, origin, jac=True, method="L-BFGS-B", options=options)
        return head_at(found.x)


def principal_axes(centred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A sample's R leading axes (R, D), and the variances (R + 1,) along them and along any other.

    They come from a randomised range finder (Halko et al., 2011), and only have to be rough.
    """
    random = np.random.default_rng(0)
    sample = centred[random.permutation(len(centred))[:SAMPLE]]
    basis = random.standard_normal((sample.shape[1], min(AXES, *sample.shape)), np.float32)
    for _ in range(2):
        basis = np.linalg.qr(sample.T @ (sample @ basis))[0]
    variances, turn = np.linalg.eigh((within := sample @ basis).T @ within / len(sample))
    variances = np.maximum(variances[::-1], 0)
    return (basis @ turn[:, ::-1]).T, np.append(variances, variances[-1])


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
    first: float = FIRST_TRIED,
) -> Validated:
    """The C with the lowest validation NLL, by walking downhill from the one nearest `first`."""
    targets = pool.split.targets
    solvers = [Solver(features[f.training], targets[f.training], task) for f in pool.folds]

    def tried(index: int) -> Validated:
        heads = [solver.solve(float(candidates[index]), advance) for solver in solvers]
        pairs = zip(heads, pool.folds, strict=True)
        logits = [head.logits(features[fold.validation]) for head, fold in pairs]
        return Validated(float(candidates[index]), heads, pool.outputs(logits, task))

    start = int(np.abs(np.log(np.divide(candidates, first))).argmin())
    with progress.steps("solving the head") as advance:
        best = at_start = tried(start)
        for direction in (range(start - 1, -1, -1), range(start + 1, len(candidates))):
            for index in direction if best is at_start else ():
                if (trial := tried(index)).nll >= best.nll:
                    break
                best = trial
    return best


def standardisation(features: np.ndarray, widths: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean and standard deviation. `widths` counts each backbone stage's features.

    A tenth of the stage's mean deviation is added to each, so that nearly dead features stay small.
    """
    by_stage = np.split(features.std(0, dtype=np.float64), np.cumsum(widths)[:-1])
    spread = np.concatenate(
        [stage + (stage.mean() / 10 if stage.mean() > 1e-12 else 1.0) for stage in by_stage]
    )
    return features.mean(0, dtype=np.float64).astype(np.float32), spread.astype(np.float32)
