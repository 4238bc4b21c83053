"""Whether a batch of predictions has drifted. It needs NumPy alone, as a small install has."""

from collections.abc import Iterable

from calitune.calibration.bundle import Bundle
from calitune.prediction.predictor import Prediction


def drift_warning(bundle: Bundle, predictions: Iterable[Prediction]) -> str | None:
    """A sentence, if these images are unlike the bundle's validation images."""
    reasons = [each.reason for each in predictions if each.error is None]
    return bundle.drift_warning(reasons.count("unfamiliar"), len(reasons))
