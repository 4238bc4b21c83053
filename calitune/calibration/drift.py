"""Whether a batch as a whole lies further from the training images than ordinary ones do."""

from collections.abc import Sequence

import numpy as np

from calitune.calibration.bundle import Bundle
from calitune.calibration.proportions import wilson

ALPHA = 0.01
# Some classes always lie further out than others, and a batch may hold one class alone.
MARGIN = 3


def drift_warning(bundle: Bundle, distances: Sequence[float] | np.ndarray) -> str | None:
    """A sentence, if more of the batch is unfamiliar than noise and its mix of classes explain."""
    if bundle.familiarity is None or len(distances) == 0:
        return None
    expected = bundle.calibration.decision.unfamiliar_share
    far = np.asarray(distances) > bundle.familiarity.threshold
    # The threshold came from a sample too, so its own share is only known roughly.
    ordinary = max(MARGIN * expected, wilson(expected, bundle.familiarity.rows, ALPHA)[1])
    if far.sum() < 2 or wilson(float(far.mean()), len(far), ALPHA)[0] <= ordinary:
        return None
    return (
        f"this batch has drifted: {far.mean():.0%} of its images are unlike the training images, "
        f"where about {100 * expected:g}% would be. The other images' probabilities may be wrong "
        "too. Label some, and check them with `calitune evaluate`."
    )
