"""All that validation decides about a model: its temperature and its thresholds."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from calitune.calibration import cautions
from calitune.calibration.decisions import Thresholds, choose_thresholds, is_referred
from calitune.calibration.scores import Predictions, log_softmax
from calitune.calibration.temperature import Outcome, fit_temperature
from calitune.core.errors import CalituneError
from calitune.core.files import check_format
from calitune.core.logits import Logits
from calitune.params.decision import DecisionParams
from calitune.records.findings import Finding

FORMAT = 1


@dataclass(frozen=True)
class Calibration:
    temperature: float
    outcome: Outcome
    val_nll: float  # after calibration
    targets: DecisionParams
    thresholds: Thresholds
    uncalibrated_thresholds: Thresholds  # chosen the same way at T = 1, only for comparison
    frequencies: list[float]  # of the classes in validation, for the balanced rule
    positive: int | None  # the positive class's index; None unless there are two classes
    findings: list[Finding]

    @classmethod
    def fit(cls, val: Logits, targets: DecisionParams, regime: str | None = None) -> "Calibration":
        fit = fit_temperature(val.logits, val.labels)
        counts = np.bincount(val.labels, minlength=len(val.classes))
        positive = _positive_class(val.classes.tolist(), counts, targets.positive_class)
        before = Predictions.of(val.logits, val.labels)
        after = Predictions.of(val.logits, val.labels, fit.temperature)
        thresholds = choose_thresholds(after, val.groups, targets, positive)
        return cls(
            temperature=fit.temperature,
            outcome=fit.outcome,
            val_nll=float(after.nll.mean()),
            targets=targets,
            thresholds=thresholds,
            uncalibrated_thresholds=choose_thresholds(before, val.groups, targets, positive),
            # An absent class counts as one row, since the balanced rule divides by these.
            frequencies=(np.maximum(counts, 1) / counts.sum()).tolist(),
            positive=positive,
            findings=[
                *cautions.about_data(val),
                *cautions.about_fit(fit, after, regime),
                *cautions.about_thresholds(thresholds, val, targets, positive, regime),
            ],
        )

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """(N, K) logits to (N, K) calibrated probabilities."""
        return np.exp(log_softmax(logits, self.temperature))

    def refer(self, probabilities: np.ndarray) -> np.ndarray:
        """(N,) whether a person should decide: all rows, if validation supports no threshold."""
        return is_referred(probabilities, self.thresholds.referral)

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self), "targets": self.targets.model_dump()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Calibration":
        try:
            check_format(values["format"], FORMAT, "the calibration")
            return cls(
                temperature=values["temperature"],
                outcome=values["outcome"],
                val_nll=values["val_nll"],
                targets=DecisionParams.model_construct(**values["targets"]),
                thresholds=Thresholds(**values["thresholds"]),
                uncalibrated_thresholds=Thresholds(**values["uncalibrated_thresholds"]),
                frequencies=values["frequencies"],
                positive=values["positive"],
                findings=[Finding(**finding) for finding in values["findings"]],
            )
        except (KeyError, TypeError) as error:
            raise CalituneError(f"the calibration is damaged: {error!r}.") from None


def _positive_class(classes: list[str], counts: np.ndarray, name: str | None) -> int | None:
    if name is None:
        return None if len(classes) != 2 else int(counts[1] <= counts[0])
    if len(classes) != 2:
        raise CalituneError(
            f"decision.positive_class is {name!r}, but it is for two classes and there are "
            f"{len(classes)}. Leave it unset."
        )
    if name not in classes:
        raise CalituneError(
            f"decision.positive_class is {name!r}; it accepts {classes[0]!r} or {classes[1]!r}."
        )
    return classes.index(name)
