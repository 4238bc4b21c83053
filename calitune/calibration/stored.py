"""All that validation decides about a model: its temperature and its thresholds."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import ConfigDict, Field, NonNegativeFloat, PositiveFloat, model_validator

from calitune.calibration.params import DecisionParams
from calitune.calibration.rules import RULES, Rule
from calitune.core.records import Finding, Record, Versioned
from calitune.core.task import TASKS, TaskName

Outcome = Literal["minimum", "no_mistakes", "no_signal"]
Probability = Annotated[float, Field(ge=0, le=1)]


class Thresholds(Record):
    """Each is None when validation cannot support its target."""

    referral: Probability | None  # the least confidence that is not referred
    conformal: Probability | None  # the least probability that puts a class in the prediction set
    sensitivity: Probability | None  # the least probability that counts as positive; two classes
    conformal_by_class: list[Probability] | None = None  # where given, it replaces `conformal`
    present: list[Probability] | None = None  # of several labels, from where each is given


NO_THRESHOLDS = Thresholds(referral=None, conformal=None, sensitivity=None)


class Calibration(Versioned):
    """Probabilities are softmax(logits / temperature + offsets).

    With several labels an image they are sigmoid(scales · logits / temperature + offsets).

    Format 1 has no offsets, one threshold for the sets of all classes, and the most probable
    class as its rule. Those are the defaults.
    """

    FORMAT: ClassVar[int] = 2
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    temperature: PositiveFloat
    outcome: Outcome
    val_nll: NonNegativeFloat  # after calibration
    decision: DecisionParams = Field(validation_alias="targets", serialization_alias="targets")
    thresholds: Thresholds
    uncalibrated_thresholds: Thresholds  # chosen the same way at T = 1, only for comparison
    # The prevalences that the probabilities embody, which need not be those of any set of images.
    frequencies: list[PositiveFloat] = Field(min_length=2)
    positive: Literal[0, 1] | None  # the positive class's index; only for one label of two classes
    findings: list[Finding]
    offsets: list[float] | None = None  # one a class
    scales: list[PositiveFloat] | None = None  # one a label
    task_name: TaskName = "single"

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        classes = len(self.frequencies)
        single = TASKS[self.task_name].exclusive
        if (self.positive is not None) != (single and classes == 2):
            raise ValueError(f"it has {classes} frequencies, and `positive` is {self.positive}")
        if single and not self.rule.suits(classes):
            raise ValueError(f"its rule is for two classes, and it has {classes} frequencies")
        lists = [self.offsets, self.scales]
        for chosen in (self.thresholds, self.uncalibrated_thresholds):
            if (chosen.present is None) != single:
                raise ValueError(f"its thresholds are not those of the task {self.task_name!r}")
            lists += [chosen.conformal_by_class, chosen.present]
        for by_class in lists:
            if by_class is not None and len(by_class) != classes:
                raise ValueError(f"it has {classes} frequencies, and a list of {len(by_class)}")
        return self

    @property
    def rule(self) -> Rule:
        return RULES[self.decision.rule]

    @property
    def least_confidence(self) -> float | None:
        """Below it an image is referred. None where no confidence is known to be enough."""
        fitted = self.thresholds.referral
        return None if fitted is None else max(fitted, self.decision.min_confidence)

    @property
    def targets(self) -> DecisionParams:
        """The released name of `decision`, which is also its key in the file."""
        return self.decision

    def under(self, rule: Rule) -> Self:
        """The same probabilities and thresholds, with labels chosen by another rule."""
        return self.replace(decision=self.decision.model_copy(update={"rule": rule.name}))

    def replace(self, **changes: object) -> Self:
        # A changed copy may hold what a reader of format 1 would overlook.
        return super().replace(**{"format": self.FORMAT} | changes)

    def shifted(self, logits: np.ndarray) -> np.ndarray:
        """(N, K) logits with scales and offsets folded in, so that only the temperature is left."""
        if self.scales is not None:
            logits = logits * np.array(self.scales)
        if self.offsets is None:
            return logits
        return logits + self.temperature * np.array(self.offsets)

    def applied(self, logits: np.ndarray) -> np.ndarray:
        """(N, K) logits that need no temperature any more."""
        return self.shifted(logits.astype(np.float64)) / self.temperature

    def uncalibrated(self) -> Self:
        """The same rule and targets on the model's raw probabilities."""
        thresholds = self.uncalibrated_thresholds
        return self.replace(temperature=1.0, offsets=None, scales=None, thresholds=thresholds)


def better_regime(calibrations: Mapping[str, Calibration]) -> str:
    """The one with the lower calibrated validation NLL. On a tie the probe, else the first."""
    return min(calibrations, key=lambda regime: (calibrations[regime].val_nll, regime != "probe"))
