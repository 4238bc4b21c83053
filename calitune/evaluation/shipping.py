"""Which model ships: the fine-tune, unless validation shows it to be worse than the probe.

A few hundred validation images seldom tell the two apart, and the fine-tune is then the better bet.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from calitune.core.outputs import Outputs
from calitune.decisions.stored import Calibration
from calitune.evaluation.comparison import compare, compare_models


def regime_to_ship(calibrations: Mapping[str, Calibration], val: Mapping[str, Outputs]) -> str:
    """The last regime, unless its main score or its calibrated NLL is significantly worse."""
    first, last = next(iter(calibrations)), next(reversed(list(calibrations)))
    if first == last or np.array_equal(val[first].logits, val[last].logits):
        return first
    old, new = (
        replace(val[r], logits=calibrations[r].applied(val[r].logits)) for r in (first, last)
    )
    by_nll = compare(new.nll(), old.nll(), old.groups, higher_is_better=False)
    by_score = compare_models(val[last], val[first])
    return first if "worse" in (by_nll.verdict, by_score.verdict) else last
