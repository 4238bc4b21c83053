"""The stored calibration: a model's temperature and thresholds, as fitted on validation."""

from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import ConfigDict, Field, NonNegativeFloat, PositiveFloat, model_validator

from calitune.calibration.temperature import Outcome
from calitune.core.facts import AnyFacts, Facts
from calitune.core.records import Record, Versioned
from calitune.core.task import TASKS, TaskName
from calitune.decisions.facts import ThresholdsUnchecked
from calitune.decisions.params import DecisionParams
from calitune.decisions.rules import RULES, Fitted, Rule

Probability = Annotated[float, Field(ge=0, le=1)]
ROUNDING = 2e-7  # of a probability near 1, in float32


class Thresholds(Record):
    """Decision thresholds. Each is None when validation cannot support its target."""

    referral: Probability | None  # the least confidence that is not referred
    conformal: Probability | None  # the least probability that puts a class in the prediction set
    sensitivity: Probability | None  # the least probability that counts as positive; two classes
    conformal_by_class: list[Probability] | None = None  # where given, it replaces `conformal`
    present: list[Probability] | None = None  # multi-label: each label's threshold
    # For each class, the probability below which it is ruled out. Without it, every class is.
    ruled_out: list[Probability] | None = None
    # What rests on the calibrated probabilities, since validation was too small to show it.
    is_accuracy_estimated: bool = False
    estimated_classes: list[int] = Field(default=[])
    is_loosened: bool = False  # for decision.max_referred


NO_THRESHOLDS = Thresholds(referral=None, conformal=None, sensitivity=None)


class Calibration(Versioned):
    """Probabilities are softmax(logits / temperature + offsets).

    For a multi-label task they are sigmoid(scales · logits / temperature + offsets).
    """

    FORMAT: ClassVar[int] = 3
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    temperature: PositiveFloat
    outcome: Outcome
    val_nll: NonNegativeFloat  # after calibration
    decision: DecisionParams = Field(validation_alias="targets", serialization_alias="targets")
    thresholds: Thresholds
    uncalibrated_thresholds: Thresholds  # chosen the same way at T = 1, only for comparison
    # The class prior that the probabilities imply, which need not be that of any set of images.
    frequencies: list[PositiveFloat] = Field(min_length=2)
    positive: Literal[0, 1] | None  # the positive class's index; only for a binary task
    findings: list[AnyFacts]
    offsets: list[float] | None = None  # one per class
    scales: list[PositiveFloat] | None = None  # one per label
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
        for thresholds in (self.thresholds, self.uncalibrated_thresholds):
            if (thresholds.present is None) != single:
                raise ValueError(f"its thresholds are not those of the task {self.task_name!r}")
            lists += [thresholds.conformal_by_class, thresholds.present, thresholds.ruled_out]
        for by_class in lists:
            if by_class is not None and len(by_class) != classes:
                raise ValueError(f"it has {classes} frequencies, and a list of {len(by_class)}")
        return self

    @property
    def rule(self) -> Rule:
        return RULES[self.decision.rule]

    @property
    def least_confidence(self) -> float | None:
        """The referral threshold, raised to `min_confidence`. None refers every image."""
        fitted = self.thresholds.referral
        return None if fitted is None else max(fitted, self.decision.min_confidence)

    @property
    def safe_confidence(self) -> float | None:
        """A confidence from which no image is unsure, for a client that applies one threshold."""
        least, rarest = self.least_confidence, min(self.thresholds.ruled_out or [1.0])
        if least is None or rarest < 2 * ROUNDING:
            return None
        return max(least, 1 - rarest + ROUNDING) if rarest < 1 else least

    @property
    def fitted(self) -> Fitted:
        return Fitted(self.frequencies, self.positive, self.thresholds.sensitivity)

    @property
    def caveats(self) -> list[Facts]:
        """The findings that whoever predicts with it should be told."""
        return [each for each in self.findings if each.code == ThresholdsUnchecked.own_code()]

    def under(self, rule: Rule) -> Self:
        """The same probabilities and thresholds, with labels chosen by another rule."""
        return self.replace(decision=self.decision.model_copy(update={"rule": rule.name}))

    def for_prevalences(
        self,
        prevalences: np.ndarray,
        steps: np.ndarray,
        thresholds: Thresholds,
        caveat: ThresholdsUnchecked,
    ) -> Self:
        """The calibration after a prior shift, which adds `steps` to the calibrated logits."""
        return self.replace(
            offsets=(np.array(self.offsets or 0.0) + steps).tolist(),
            frequencies=prevalences.tolist(),
            thresholds=thresholds,
            findings=[*(each for each in self.findings if each.code != caveat.code), caveat],
        )

    def shifted(self, logits: np.ndarray) -> np.ndarray:
        """(N, K) logits with scales and offsets folded in, so that only the temperature is left."""
        if self.scales is not None:
            logits = logits * np.array(self.scales)
        if self.offsets is None:
            return logits
        return logits + self.temperature * np.array(self.offsets)

    def applied(self, logits: np.ndarray) -> np.ndarray:
        """(N, K) calibrated logits, with scales, temperature and offsets all applied."""
        return self.shifted(logits.astype(np.float64)) / self.temperature

    def uncalibrated(self) -> Self:
        """The same rule and targets on the model's raw probabilities."""
        thresholds = self.uncalibrated_thresholds
        return self.replace(temperature=1.0, offsets=None, scales=None, thresholds=thresholds)
