"""The linear probe, and what its accuracy says about flips."""

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits
from torch import nn

from calitune.core.errors import CalituneError
from calitune.dataset.store import Store
from calitune.network.classifier import Classifier
from calitune.network.inference import accelerated, in_batches
from calitune.training.augment import FLIPS
from calitune.training.cost import Cost

INVERSE_PENALTIES = np.logspace(-4, 3, 15)  # scikit-learn's C, for standardised features
FLIP_TEST_IMAGES = 300


def fit_probe(model: Classifier, train: Store, val: Store) -> tuple[np.ndarray, Cost]:
    """Give `model` the best linear head for its backbone, which stays as it is.

    Returns its validation logits, and the cost.
    """
    cost = Cost(images_seen=len(train), device=model.device.type)
    with cost.timed():
        extract = accelerated(model).features
        features = in_batches(extract, train.images, model.device, "features")
        val_features = in_batches(extract, val.images, model.device, "features")
        if not (np.isfinite(features).all() and np.isfinite(val_features).all()):
            raise CalituneError("the backbone's features are not finite: check model.weights.")
        head, strength = solve_head(features, train.labels, val_features, val.labels)
    val_logits = head(torch.from_numpy(val_features)).detach().numpy()
    model.head = head.to(model.device)
    model.describe(head_width=0, head_dropout=0.0, training={"inverse_penalty": strength})
    cost.trainable_parameters = sum(p.numel() for p in head.parameters())
    return val_logits, cost


def quick_sample(train: Store) -> Store:
    """Enough images for a rough probe, with every class among them."""
    return train.sample(max(1000, 2 * len(np.unique(train.labels))))


def solve_head(
    features: np.ndarray, labels: np.ndarray, val_features: np.ndarray, val_labels: np.ndarray
) -> tuple[nn.Linear, float]:
    """Logistic regression with the L2 penalty that gives the lowest validation NLL.

    Returns the head, for features as given, and its C. `features` are overwritten.
    """
    mean = features.mean(0, dtype=np.float64).astype(np.float32)
    features -= mean
    # One scale for all: a scale each would give nearly dead features huge weights.
    scale = float(torch.from_numpy(features).std(0).mean()) or 1.0
    features /= scale
    solver = LogisticRegression(max_iter=5000, warm_start=True)
    tried: list[tuple[float, float, nn.Linear]] = []
    for strength in INVERSE_PENALTIES:
        with threadpool_limits(1):  # on products this small, idle threads only get in the way
            solver.set_params(C=strength).fit(features, labels)
        head = _as_layer(solver.coef_ / scale, solver.intercept_, mean)
        with torch.no_grad():
            logits = head(torch.from_numpy(val_features))
        loss = nn.functional.cross_entropy(logits, torch.from_numpy(val_labels)).item()
        tried.append((loss, float(strength), head))
        if len(tried) > 1 and loss > tried[-2][0]:
            break  # past the minimum; weaker penalties only take longer to solve
    _, strength, head = min(tried, key=lambda trial: trial[0])
    return head, strength


def _as_layer(weight: np.ndarray, bias: np.ndarray, mean: np.ndarray) -> nn.Linear:
    if len(weight) == 1:  # scikit-learn gives two classes one logit
        weight, bias = np.vstack([-weight, weight]) / 2, np.hstack([-bias, bias]) / 2
    head = nn.Linear(weight.shape[1], len(weight))
    head.load_state_dict(
        {"weight": torch.tensor(weight), "bias": torch.tensor(bias - weight @ mean)}
    )
    return head


@dataclass(frozen=True)
class FlipTest:
    accuracy: dict[str, float]  # on validation: "unflipped", and under each flip
    safe: list[str]

    def __str__(self) -> str:
        figures = ", ".join(f"{name} {value:.0%}" for name, value in self.accuracy.items())
        return f"Validation accuracy: {figures}. Safe flips: {', '.join(self.safe) or 'none'}."


def try_flips(probe: Classifier, val: Store) -> FlipTest:
    """Which flips the probe's validation accuracy survives, and so leave labels as they are."""
    val, fast = val.sample(FLIP_TEST_IMAGES), accelerated(probe)
    right = {}
    for name, flip in {"unflipped": lambda pictures: pictures, **FLIPS}.items():
        logits = in_batches(lambda x, flip=flip: fast(flip(x)), val.images, probe.device)  # type: ignore[misc]
        right[name] = logits.argmax(1) == val.labels
    safe = [name for name in FLIPS if survives(right["unflipped"], right[name], val.labels)]
    if "transpose" in safe and not {"mirror", "upside_down"} <= set(safe):
        safe.remove("transpose")  # with it, either of the other two yields both
    return FlipTest({name: float(hits.mean()) for name, hits in right.items()}, safe)


def survives(right: np.ndarray, right_flipped: np.ndarray, labels: np.ndarray) -> bool:
    """Accuracy keeps 94% of itself, and no class is ruined, as b is by d among many letters."""
    before, after = (np.bincount(labels, hits) for hits in (right, right_flipped))
    ruined = (before >= 8) & (after < before / 3)
    return bool(after.sum() >= 0.94 * before.sum() and not ruined.any())
