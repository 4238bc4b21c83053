"""data/predictions.csv: what the shipped model makes of each validation and held-out image."""

import numpy as np
import pandas as pd

from calitune.core.outputs import Outputs
from calitune.decisions.decide import decide
from calitune.decisions.stored import Calibration
from calitune.prediction.batch import columns_for


def predictions_table(
    calibration: Calibration, outputs: Outputs, split: str, unfamiliar: np.ndarray | None
) -> pd.DataFrame:
    """`id`, `split` and `truth`, and then the columns of `calitune predict`."""
    task, decisions = outputs.task, decide(calibration, outputs.task, outputs.logits)
    refer = decisions.unsure if unfamiliar is None else decisions.unsure | unfamiliar
    first = [outputs.ids, [split] * len(outputs), task.as_text(outputs.targets), outputs.ids]
    decided = [task.as_text(decisions.labels), decisions.confidence, refer]
    table = pd.DataFrame(dict(enumerate([*first, *decided, *decisions.probabilities.T])))
    return table.set_axis(columns_for(task.classes, before=("id", "split", "truth")), axis=1)
