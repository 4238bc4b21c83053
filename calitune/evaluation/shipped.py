"""Scores of a model's decisions under its rule. They come from `decide`, as `predict`'s do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calitune.core.outputs import Outputs
from calitune.core.task import UNKNOWN
from calitune.decisions.decide import decide
from calitune.decisions.stored import Calibration
from calitune.evaluation import scores
from calitune.evaluation.comparison import compare
from calitune.evaluation.intervals import Bootstrap, check_classes, proportion
from calitune.evaluation.metrics import results_of
from calitune.evaluation.params import CalibrationParams
from calitune.evaluation.stored import ClassOutcomes, Comparison, DecisionSummary, Shipped
from calitune.evaluation.subgroups import by_subgroup
from calitune.proportions import wilson


@dataclass(frozen=True)
class DecidedRows:
    """Rows under a calibration and its rule. Each fold may have had its own calibration."""

    calibrated: Outputs  # with calibrated logits
    hits: np.ndarray  # (N,) whether the rule gets all of a row's known labels right
    referred: np.ndarray  # (N,)
    overlooked: np.ndarray  # (N, K) whether a row has a class, and the rule does not give it

    @classmethod
    def of(
        cls, calibration: Calibration, outputs: Outputs, unfamiliar: np.ndarray | None = None
    ) -> "DecidedRows":
        """Decide every row. Those that (N,) `unfamiliar` marks are referred, however confident."""
        decisions = decide(calibration, outputs.task, outputs.logits)
        right = (decisions.labels == outputs.targets) | (outputs.targets == UNKNOWN)
        one_hot = outputs.task.one_hot
        return cls(
            calibrated=replace(outputs, logits=scores.calibrated(outputs, calibration)),
            hits=np.asarray(right.reshape(len(right), -1).all(axis=1)),
            referred=decisions.unsure if unfamiliar is None else decisions.unsure | unfamiliar,
            overlooked=(one_hot(outputs.targets) == 1) & (one_hot(decisions.labels) != 1),
        )

    @classmethod
    def join(cls, parts: Sequence["DecidedRows"]) -> "DecidedRows":
        return cls(
            Outputs.join(*(part.calibrated for part in parts)),
            np.concatenate([part.hits for part in parts]),
            np.concatenate([part.referred for part in parts]),
            np.concatenate([part.overlooked for part in parts]),
        )

    @property
    def members(self) -> np.ndarray:
        """(N, K) whether a row has a class."""
        return np.asarray(self.calibrated.task.one_hot(self.calibrated.targets) == 1)

    @property
    def escaped(self) -> np.ndarray:
        """(N, K) whether a row's class is overlooked, and the row is not referred."""
        return np.asarray(self.overlooked & ~self.referred[:, None])

    def missed(self) -> np.ndarray:
        """(K,) the proportion of each class's rows that escape; 0 without rows."""
        return np.asarray(self.escaped.sum(axis=0) / self.members.sum(axis=0).clip(1))

    def nll_against(self, old: "DecidedRows") -> Comparison:
        new_nll, old_nll = self.calibrated.nll(), old.calibrated.nll()
        return compare(new_nll, old_nll, self.calibrated.groups, higher_is_better=False)

    def hits_against(self, old: "DecidedRows") -> Comparison:
        return compare(self.hits, old.hits, self.calibrated.groups, higher_is_better=True)


def score_decisions(rows: DecidedRows, settings: CalibrationParams) -> DecisionSummary:
    """Accuracy, referrals, NLL and ECE: for the report, `evaluate`, `recalibrate` and `--int8`."""
    outputs = rows.calibrated
    return DecisionSummary(
        accuracy=proportion(rows.hits, outputs.groups),
        referred=proportion(rows.referred, outputs.groups),
        decided_accuracy=proportion(rows.hits, outputs.groups, of=~rows.referred),
        missed=rows.missed().max(),
        nll=outputs.nll().mean(),
        ece=results_of(outputs, None, settings).forecasts.ece(),
    )


def measure_shipped(
    calibration: Calibration,
    test: Outputs,
    settings: CalibrationParams,
    unfamiliar: np.ndarray | None = None,
) -> Shipped:
    """The score of the bundled model's decisions, and their breakdown by class and by subgroup."""
    rows = DecidedRows.of(calibration, test, unfamiliar)
    summary = score_decisions(rows, settings)
    results = results_of(test, calibration, settings)
    decisions = decide(calibration, test.task, test.logits)

    members = rows.members
    balanced = results.balanced_accuracy(decisions.labels)
    bootstrap = Bootstrap(test.groups, len(test), settings.resamples, rows.hits)
    figures = {
        "rule": calibration.decision.rule,
        "accuracy": summary.accuracy,
        "balanced_accuracy": balanced.value,
        "balanced_accuracy_interval": bootstrap.interval(balanced),
        "referred": summary.referred,
        "unfamiliar": None if unfamiliar is None else proportion(unfamiliar, test.groups),
        "decided_accuracy": summary.decided_accuracy,
        "per_class": scores.per_class(test.task, test.targets, decisions.labels),
        "outcomes": ClassOutcomes(
            referred=members[rows.referred].sum(axis=0).tolist(),
            escaped=rows.escaped.sum(axis=0).tolist(),
            covered=(members & decisions.sets).sum(axis=0).tolist(),
        ),
        "mistakes": results.mistakes(decisions, rows.referred),
        "missed": summary.missed,
        "is_loosened": calibration.thresholds.is_loosened,
        "subgroups": by_subgroup(test, rows.hits, rows.referred, calibration.positive),
    }
    of_task = results.shipped_fields(calibration, decisions, rows.referred)
    shipped = Shipped.model_validate(figures | of_task)
    if calibration.thresholds.ruled_out is None or calibration.thresholds.referral is None:
        return shipped
    wanted = 1 - calibration.decision.miss_bounds(test.classes)
    check = check_classes(wanted, ~rows.escaped, members, test.groups)
    return shipped.replace(targets=shipped.targets | {"max_missed": check})


def allowing_for_threshold_error(shipped: Shipped, val_units: int) -> Shipped:
    """Call missed coverage "within noise" if the threshold's own sampling error explains it."""
    check = shipped.targets.get("coverage")
    if check is None or check.verdict != "missed":
        return shipped
    assert check.measured.interval
    if check.measured.interval[1] < wilson(check.target, val_units)[0]:
        return shipped
    targets = shipped.targets | {"coverage": check.replace(verdict="within noise")}
    return shipped.replace(targets=targets)
