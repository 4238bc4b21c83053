"""The temperature fit on ImageNet-sized logits, against scikit-learn's."""

import tracemalloc
from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator

from benchmarks.harness import fastest, show
from calitune import fit_temperature

ROWS, CLASSES = 25_000, 1000


class GivenLogits(ClassifierMixin, BaseEstimator):
    """A model whose input is its logits, since scikit-learn calibrates only models."""

    def fit(self, logits: np.ndarray, labels: np.ndarray) -> "GivenLogits":
        self.classes_ = np.unique(labels)
        return self

    def decision_function(self, logits: np.ndarray) -> np.ndarray:
        return logits

    def predict(self, logits: np.ndarray) -> np.ndarray:
        return np.asarray(logits.argmax(axis=1))


def main(scratch: Path) -> None:
    random = np.random.default_rng(0)
    logits = 3 * random.standard_normal((ROWS, CLASSES), np.float32)
    labels = random.integers(CLASSES, size=ROWS)
    logits[np.arange(ROWS), labels] += 13  # about three rows in four are right
    model = FrozenEstimator(GivenLogits().fit(logits, labels))
    every_row = np.arange(ROWS)  # as the one fold, so that the peer spends nothing on folds
    peer = CalibratedClassifierCV(model, method="temperature", cv=[(every_row, every_row)])
    ours, theirs = fastest(
        lambda: fit_temperature(logits, labels), lambda: peer.fit(logits, labels)
    )

    tracemalloc.start()
    temperature = fit_temperature(logits, labels).temperature
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    first, second = peer.predict_proba(logits[:1])[0, :2]
    peers = (logits[0, 0] - logits[0, 1]) / np.log(first / second)
    detail = f"{ours:.2f} s against {theirs:.2f} s; T is {temperature:.4f} and {peers:.4f}"
    show("speed", theirs / ours, detail, least=10)
    show(
        "extra memory, of the logits' size", peak / logits.nbytes, f"{peak / 1e6:.1f} MB", most=0.5
    )
