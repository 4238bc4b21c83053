import numpy as np
import pytest
from calitune.core.logits import Logits

from calitune.calibration.scores import log_softmax


@pytest.fixture(scope="session")
def as_split():
    def make(logits, labels, groups=None):
        logits = np.asarray(logits, float)
        classes = np.array([f"class{k}" for k in range(logits.shape[1])])
        return Logits(logits, np.asarray(labels), classes, np.arange(len(labels)), groups)

    return make


@pytest.fixture(scope="session")
def simulate():
    """Calibrated logits z, and labels drawn from softmax(z). The default is about 85% accurate."""

    def draw(seed, rows, classes=4, spread=4.6):
        rng = np.random.default_rng(seed)
        logits = spread * rng.normal(size=(rows, classes))
        return logits, (log_softmax(logits) + rng.gumbel(size=logits.shape)).argmax(axis=1)

    return draw
