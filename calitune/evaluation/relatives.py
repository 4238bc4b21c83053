"""What held-out figures are worth where images are related: to each other, or to training's."""

import numpy as np

from calitune.core.outputs import Outputs
from calitune.decisions.stored import Calibration
from calitune.evaluation.intervals import FEWEST_UNITS, is_significantly_lower, proportion
from calitune.evaluation.params import CalibrationParams
from calitune.evaluation.shipped import DecidedRows, measure_shipped
from calitune.evaluation.stored import Shipped, Unrelated


def measure_unrelated(
    calibration: Calibration,
    test: Outputs,
    settings: CalibrationParams,
    unfamiliar: np.ndarray | None,
    has_relative: np.ndarray,
) -> Unrelated:
    """Score the rows for which (N,) `has_relative` is false, and compare them with the others."""
    related = proportion(DecidedRows.of(calibration, test).hits, test.groups, of=has_relative)
    rows = np.flatnonzero(~has_relative)
    if not len(rows):
        return Unrelated(related=related, shipped=None, is_worse=False)
    unfamiliar = None if unfamiliar is None else unfamiliar[rows]
    shipped = measure_shipped(calibration, test.take(rows), settings, unfamiliar)
    return Unrelated(
        related=related,
        shipped=unless_too_few_groups(shipped, test, has_relative),
        is_worse=is_significantly_lower(shipped.accuracy, related),
    )


def unless_too_few_groups(shipped: Shipped, test: Outputs, has_relative: np.ndarray) -> Shipped:
    """Withhold each target that is not plainly missed, if only a few subjects are new."""
    subjects = len(set(test.subjects[~has_relative]))
    if subjects >= FEWEST_UNITS or 2 * subjects > len(test):
        return shipped
    targets = {
        name: check if check.verdict == "missed" else check.replace(verdict="too few groups")
        for name, check in shipped.targets.items()
    }
    return shipped.replace(targets=targets)
