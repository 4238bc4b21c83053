"""Two versions of one model on the same rows, before a change and after it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calitune.calibration.decisions import decide
from calitune.calibration.stored import Calibration
from calitune.core.outputs import Outputs
from calitune.evaluation.assessment import row_hits
from calitune.evaluation.comparison import compare
from calitune.evaluation.forecasts import measure
from calitune.evaluation.stored import Comparison
from calitune.reporting.words import number, percent


@dataclass(frozen=True)
class DecidedRows:
    """Rows under a calibration. Each fold's rows may have had a calibration of their own."""

    calibrated: Outputs  # with the calibration folded into the logits
    hits: np.ndarray  # (N,) whether the rule gets all of a row's known labels right
    unsure: np.ndarray  # (N,)

    @classmethod
    def of(cls, calibration: Calibration, outputs: Outputs) -> "DecidedRows":
        decisions = decide(calibration, outputs.task, outputs.logits)
        logits = calibration.shifted(outputs.logits) / calibration.temperature
        hits = row_hits(decisions.labels, outputs.targets)
        return cls(replace(outputs, logits=logits), hits, decisions.unsure)

    @classmethod
    def join(cls, parts: Sequence["DecidedRows"]) -> "DecidedRows":
        return cls(
            Outputs.join(*(part.calibrated for part in parts)),
            np.concatenate([part.hits for part in parts]),
            np.concatenate([part.unsure for part in parts]),
        )

    def figures(self, bins: int) -> dict[str, str]:
        outputs, decided = self.calibrated, self.hits[~self.unsure]
        accuracy = "every label right" if outputs.task.name == "multi" else "accuracy"
        return {
            accuracy: percent(self.hits.mean()),
            "NLL": number(outputs.nll().mean()),
            "ECE": number(measure(outputs).claims.ece(bins)),
            "referred as unsure": percent(self.unsure.mean()),
            "right among the rest": percent(decided.mean() if len(decided) else None),
        }

    def nll_against(self, old: "DecidedRows") -> Comparison:
        new_nll, old_nll = self.calibrated.nll(), old.calibrated.nll()
        return compare(new_nll, old_nll, self.calibrated.groups, higher_is_better=False)

    def hits_against(self, old: "DecidedRows") -> Comparison:
        return compare(self.hits, old.hits, self.calibrated.groups, higher_is_better=True)


def side_by_side(title: str, columns: dict[str, dict[str, str]]) -> str:
    """`columns` has each version's figures, under its heading."""
    names = next(iter(columns.values()))
    rows = [["", *columns], *([name, *(each[name] for each in columns.values())] for name in names)]
    lines = (f"  {name:<26}" + "".join(f"{cell:>9}" for cell in cells) for name, *cells in rows)
    return "\n".join([title, *lines])
