"""The temperature fit on ImageNet-sized logits, against scikit-learn's."""

import tracemalloc
from pathlib import Path

import numpy as np
from sklearn.calibration import _TemperatureScaling  # CalibratedClassifierCV's, without its frame

from benchmarks.harness import fastest, show
from calitune import fit_temperature

ROWS, CLASSES = 25_000, 1000


def main(scratch: Path) -> None:
    random = np.random.default_rng(0)
    logits = 3 * random.standard_normal((ROWS, CLASSES), np.float32)
    labels = random.integers(CLASSES, size=ROWS)
    logits[np.arange(ROWS), labels] += 13  # about three rows in four are right
    peer = _TemperatureScaling()
    ours, theirs = fastest(
        lambda: fit_temperature(logits, labels), lambda: peer.fit(logits, labels)
    )

    tracemalloc.start()
    temperature = fit_temperature(logits, labels).temperature
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    detail = f"{ours:.2f} s against {theirs:.2f} s; T is {temperature:.4f} and {1 / peer.beta_:.4f}"
    show("speed", theirs / ours, detail, least=10)
    show(
        "extra memory, of the logits' size", peak / logits.nbytes, f"{peak / 1e6:.1f} MB", most=0.5
    )
