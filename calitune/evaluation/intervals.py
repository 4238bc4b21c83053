"""95% intervals of what is no mean over rows: a share, and the temperature."""

import math

import numpy as np
from scipy.optimize import brentq

from calitune.calibration import shares
from calitune.calibration.temperature import nll_derivatives
from calitune.records.evaluation import Share
from calitune.records.outputs import Outputs

REACH = math.log(1000)  # a temperature's interval that passes this many times the fit is open


def share(hits: np.ndarray, groups: np.ndarray | None, of: np.ndarray | None = None) -> Share:
    """How many of the (N,) `hits` are true, among the rows `of` or among all."""
    if of is not None:
        hits, groups = hits[of], shares.among(groups, of)
    if len(hits) == 0:
        return Share(count=0, rows=0, value=None, interval=None)
    interval = shares.share_interval(hits, groups)
    return Share(count=int(hits.sum()), rows=len(hits), value=hits.mean(), interval=interval)


def beyond_both_noises(found: Share, aim: float, val_units: int) -> bool:
    """Whether a share is off the aim of a threshold that is noisy too (Newcombe, 1998)."""
    assert found.value is not None and found.interval is not None
    above = found.value > aim
    own = found.value - found.interval[0 if above else 1]
    of_threshold = shares.wilson(aim, val_units)[1 if above else 0] - aim
    return abs(found.value - aim) > math.hypot(own, of_threshold)


def temperature_interval(val: Outputs, temperature: float) -> tuple[float, float | None]:
    """The temperatures that a likelihood-ratio test keeps; 0 or None for an open end.

    `temperature` must be the minimum of NLL. The cut is raised by as much as the groups' slopes
    vary more than the model expects (the sandwich estimate), and for few groups.
    """
    slopes, curvatures = nll_derivatives(val.logits, val.targets, 1 / temperature)
    group = shares.numbered(val.groups, len(val))
    units = shares.even_units(group)
    by_group = np.bincount(group, slopes)
    expected = max(float(curvatures.sum()), 1e-300)
    # The fit leans towards a heavy group, and so hides a part of that group's slope.
    leverage = np.minimum(np.bincount(group, curvatures) / expected, 0.5)
    dispersion = float(((by_group / (1 - leverage)) ** 2).sum()) / expected
    if val.groups is not None:
        dispersion = max(dispersion, shares.clumping(val.hits(), group))
    cut = val.nll(temperature).sum() + max(dispersion, 1) * shares.student(units) ** 2 / 2

    def excess(log_ratio: float) -> float:
        return float(val.nll(temperature * math.exp(log_ratio)).sum() - cut)

    def end(direction: int) -> float | None:
        near, far = 0.0, direction * REACH / 64
        while excess(far) < 0:
            if abs(far) >= REACH:
                return None
            near, far = far, 4 * far
        return temperature * math.exp(brentq(excess, near, far, xtol=1e-6))

    return end(-1) or 0.0, end(1)
