"""What held-out data shows about a run's models: metrics/details.json.

Columns of equal length stand in for lists of objects, which keeps that file short.
"""

from typing import Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from calitune.core.records import Record, Settings, Versioned
from calitune.core.task import TaskName
from calitune.decisions.params import DecisionParams, RuleName
from calitune.evaluation.params import CalibrationParams

Interval = tuple[float, float]  # 95%
TargetVerdict = Literal[
    "met", "within noise", "missed", "no threshold", "no rows", "too few groups"
]
OUTSIDE = "model"  # in place of a regime, for a model from outside a pipeline


class _Sparse(Record):
    """Fields that were never set do not apply, and the file leaves them out."""

    @model_serializer(mode="wrap")
    def _only_set(self, dump: SerializerFunctionWrapHandler) -> dict[str, object]:
        return {name: value for name, value in dump(self).items() if name in self.model_fields_set}


class Comparison(Record):
    """A paired difference on the same rows, new less old."""

    verdict: Literal["better", "worse", "cannot tell"]
    difference: float
    interval: Interval | None
    p_value: float | None = None


class Proportion(Record):
    """`count` out of `rows`, with its interval. The value is None if there are no rows."""

    count: NonNegativeInt
    rows: NonNegativeInt
    value: float | None
    interval: Interval | None


class PerClass(Record):
    rows: list[int]
    recall: list[float | None]
    precision: list[float | None]
    f1: list[float | None]


class Confusion(Record):
    """The matrix's cells that are not zero, so its size is bounded by the rows."""

    true: list[NonNegativeInt]
    predicted: list[NonNegativeInt]
    count: list[int]


class Mistakes(Record):
    """The most confident mistakes. For multi-label, false positives, and `true` is empty."""

    row: list[NonNegativeInt]
    true: list[NonNegativeInt]
    predicted: list[NonNegativeInt]
    confidence: list[float]
    escaped: list[bool] = Field(default=[])  # whether each was not referred, where that is known


class Scores(Record):
    """The metrics of one split. Labels here are the most probable classes, whatever the rule.

    In a multi-label task, a row is accurate when all of its labels are right. NLL, Brier
    score and ECE are over all known cells, and the other scores are means over the labels.
    """

    # A metric of `METRICS` needs no field: one that has none is stored after these.
    model_config = ConfigDict(extra="allow")

    rows: PositiveInt
    accuracy: float
    balanced_accuracy: float
    macro_f1: float | None
    mean_average_precision: float | None = None  # only for multi-label
    nll_before: float
    brier_before: float
    ece_before: float
    nll_after: float
    brier_after: float
    ece_after: float
    ece_equal_mass_before: float
    ece_floor_before: float
    auroc_before: float | None
    ece_equal_mass_after: float
    ece_floor_after: float
    auroc_after: float | None
    intervals: dict[str, Interval | None]  # by score
    withheld: dict[str, str] = Field(default={})  # by score, why it has no interval
    per_class: PerClass
    confusion: Confusion | None  # None for multi-label

    @property
    def main_score(self) -> float | None:
        """Accuracy or, for multi-label, mean average precision. Models are compared by it."""
        return self.accuracy if self.confusion else self.mean_average_precision


class Referral(Record):
    threshold: float | None
    kept: float
    accuracy: float | None  # of the rows kept
    interval: Interval | None


class Sets(Record):
    threshold: float | None
    coverage: float
    size: float
    empty: float


class RuleScores(_Sparse):
    accuracy: float
    balanced_accuracy: float
    sensitivity: float | None = None
    specificity: float | None = None
    intervals: dict[str, Interval | None] = Field(default={})  # of those last two


class Reliability(Record):
    """Of each bin that is not empty: the mean probability, and how often it came true."""

    confidence: list[float]
    accuracy: list[float]
    rows: list[int]


class RiskCoverage(Record):
    coverage: list[float]
    risk: list[float]


class DecisionScores(Record):
    """How the thresholds and rules score on held-out rows, before calibration or after it."""

    referral: Referral
    sets: Sets | None  # None for multi-label
    sensitivity_threshold: float | None
    rules: dict[str, RuleScores]
    reliability: Reliability
    risk_coverage: RiskCoverage


class HeldOut(Scores):
    calibration_verdict: Comparison
    before: DecisionScores
    after: DecisionScores
    mistakes: Mistakes


class Assessment(_Sparse):
    """One model's figures."""

    temperature: PositiveFloat
    temperature_interval: tuple[float, float | None] | None  # 0 or None for an open end
    temperature_withheld: str | None = None  # why there is no interval
    targets: DecisionParams  # with the positive class named
    val: Scores | None = None
    test: HeldOut | None = None


class TargetCheck(Record):
    """A figure against its target. `missed` means that the whole interval is below it."""

    target: float
    measured: Proportion
    verdict: TargetVerdict
    label: int | None = None  # for a target of each class: the weakest one, measured here


class ClassOutcomes(Record):
    """For each class, how many of its rows are..."""

    referred: list[int]
    escaped: list[int]  # wrong, and not referred
    covered: list[int]  # in their own prediction set


class Curve(Record):
    x: list[float]
    y: list[float]


class TwoClasses(Record):
    positive: Literal[0, 1]
    threshold: float  # the probability from which the rule calls a row positive
    band: Interval | None = None  # the probabilities between which a row is referred as unsure
    sensitivity: Proportion
    specificity: Proportion
    ppv: Proportion
    npv: Proportion
    average_precision: float | None
    roc: Curve | None  # sensitivity against 1 - specificity; None unless both classes have rows
    precision_recall: Curve | None
    calibration: Reliability  # of the positive class's probability


class Estimate(Record):
    value: float
    interval: Interval | None


class Worst(Record):
    row: list[NonNegativeInt]
    probability: list[float]


class LabelFigures(Record):
    """One label of a multi-label task, on the rows where it is known."""

    threshold: float  # the probability from which it is given
    sensitivity: Proportion
    specificity: Proportion
    ppv: Proportion
    decided_accuracy: Proportion  # on the rows that are not referred
    scores: dict[str, Estimate]  # average_precision, auroc, f1, nll, ece and ece_floor, if defined
    misses: Worst
    false_alarms: Worst


class Subgroup(Record):
    value: str | None  # None for all the values that have no line of their own
    figures: dict[str, Proportion]  # accuracy, referred and, if binary, sensitivity and specificity
    gaps: list[str]  # the figures that are significantly below the other rows'


class SubgroupColumn(Record):
    name: str
    values: int  # how many different ones it holds
    subgroups: list[Subgroup]


class DecisionSummary(Record):
    """The main scores of a split's decisions."""

    accuracy: Proportion  # under the rule, of all rows
    referred: Proportion
    decided_accuracy: Proportion  # of the rows that are not referred
    missed: float | None = None  # the highest proportion of a class that is wrong and not referred
    nll: float
    ece: float


class Choice(Record):
    """What a target would do on validation."""

    target: float
    max_referred: float | None
    decided: float
    missed: float  # of the class `label`, which has the most
    label: int
    is_in_use: bool


class Shipped(Record):
    """The bundled model under its rule, on held-out rows: what `predict` gives on those files."""

    rule: RuleName
    accuracy: Proportion
    balanced_accuracy: float
    balanced_accuracy_interval: Interval | None
    referred: Proportion  # unsure, unfamiliar or both
    unfamiliar: Proportion | None  # None where familiarity was not measured
    decided_accuracy: Proportion
    coverage: Proportion | None = None  # of the prediction sets, for single-label only
    set_size: float | None = None
    targets: dict[str, TargetCheck]  # of accuracy, max_missed, coverage and sensitivity
    per_class: PerClass
    outcomes: ClassOutcomes
    confusion: Confusion | None = None
    mistakes: Mistakes
    two_classes: TwoClasses | None = None
    labels: list[LabelFigures] = Field(default=[])  # only for multi-label
    subgroups: list[SubgroupColumn]
    missed: float | None = None  # as `DecisionSummary` has it
    is_loosened: bool = False  # whether decision.max_referred overrules the targets
    unknown: NonNegativeInt = 0  # more images, of other classes; `decided_accuracy` counts them too

    @property
    def images(self) -> int:
        return self.accuracy.rows + self.unknown


class Unrelated(Record):
    """The held-out rows whose group has no row that trained or calibrated, where some have one."""

    related: Proportion  # the accuracy of those others
    shipped: Shipped | None  # None if every row has one
    is_worse: bool  # whether accuracy is significantly lower than on the others


class ShippedFigures(Record):
    """What runs are ranked on. Each is None where it does not exist, or was not recorded."""

    accuracy: float | None = None
    nll_after: float | None = None
    referred: float | None = None
    accuracy_decided: float | None = None
    missed: float | None = None


class Training(Record):
    """What `compare` shows of how a run trained, from validation alone."""

    used: Settings = Field(default={})  # by dotted key, what the parameters came to
    has_batchnorm: bool = True
    faults: list[str] = Field(default=[])  # the codes of findings by which the fine-tune failed


class Evaluation(Versioned):
    classes: list[str] = Field(min_length=2)
    task_name: TaskName = "single"
    grouped: bool
    folds: NonNegativeInt = 0  # if not 0, `val` is out of fold, over all rows not held out
    settings: CalibrationParams
    bundled: str
    shipped: Shipped | None = None  # None without held-out rows
    shipped_val: DecisionSummary | None = None  # the same model and rule, on validation rows
    choices: list[Choice] = Field(default=[])
    training: Training = Training()
    model: str | None = None  # the bundle's id
    is_recalibrated: bool = False  # on labelled images of a site
    unrelated: Unrelated | None = None
    finetune_verdict: Comparison | None  # the last regime's main score against the first's
    same_as: dict[str, str] = Field(default={})  # regimes that only repeat an earlier one
    regimes: dict[str, Assessment] = Field(min_length=1)

    @property
    def models(self) -> dict[str, Assessment]:
        """The regimes that are models of their own."""
        return {name: each for name, each in self.regimes.items() if name not in self.same_as}

    @property
    def leading(self) -> Shipped:
        """The held-out figures that a reader is shown first."""
        unrelated = self.unrelated
        shipped = unrelated.shipped if unrelated and unrelated.is_worse else self.shipped
        assert shipped is not None
        return shipped

    def shipped_figures(self, split: Literal["val", "test"]) -> ShippedFigures:
        """The bundled model's main figures on this split, under its rule."""
        assessment = self.regimes[self.bundled]
        scores = assessment.val if split == "val" else assessment.test
        decisions = self.shipped_val if split == "val" else self.shipped
        if scores is None or decisions is None:
            return ShippedFigures()
        return ShippedFigures(
            accuracy=decisions.accuracy.value,
            nll_after=scores.nll_after,
            referred=decisions.referred.value,
            accuracy_decided=decisions.decided_accuracy.value,
            missed=decisions.missed,
        )

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.bundled not in self.models:
            raise ValueError(f"it has no figures for the bundled {self.bundled!r}")
        splits = [split for each in self.regimes.values() for split in (each.val, each.test)]
        for split in filter(None, splits):
            if len(split.per_class.rows) != len(self.classes):
                raise ValueError(f"its figures are not for its {len(self.classes)} classes")
        return self
