"""Whether a batch of predictions has drifted. It needs only NumPy, so no full install."""

from collections.abc import Iterable

import numpy as np

from calitune.bundle import Bundle
from calitune.familiarity.drift import Batch
from calitune.familiarity.mahalanobis import Novelty
from calitune.prediction.predictor import Prediction


def drift_warning(bundle: Bundle, predictions: Iterable[Prediction]) -> str | None:
    """A warning, if these images are unlike the bundle's validation images."""
    return add_predictions(bundle.new_batch(), predictions).warning()


def add_predictions(batch: Batch, predictions: Iterable[Prediction]) -> Batch:
    readable = [each for each in predictions if each.error is None]
    novelty = Novelty(
        np.array([each.distance or 0.0 for each in readable]),
        np.array([each.distance_ratio or 0.0 for each in readable]),
        np.array([each.nearest_mean or 0 for each in readable]),
    )
    return batch.add(novelty, np.array([bool(each.unlike) for each in readable], bool))
