"""Decision rules: how calibrated probabilities become labels.

To add a rule, write a subclass of `Rule` here and decorate it with `@register`. `decision.rule`
then accepts its name, and the thresholds, the report and the ONNX graph follow it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

EVEN_ODDS = 0.5


class Fitted(NamedTuple):
    """What validation has given a rule to work with."""

    prevalences: list[float]
    positive: int | None  # the positive one of two classes
    sensitivity_threshold: float | None


class Rule(ABC):
    name: ClassVar[str]  # as `decision.rule` takes it
    title: ClassVar[str]
    sentence: ClassVar[str]  # what the rule does in a single-label task
    multi_label_sentence: ClassVar[str]

    needs_two_classes: ClassVar[bool] = False  # in a multi-label task, each label is binary
    picks_most_probable: ClassVar[bool] = False
    targets_sensitivity: ClassVar[bool] = False  # whether it follows decision.target_sensitivity
    # Whether its thresholds move with the probabilities when those are shifted to new
    # prevalences, so that every image keeps its label.
    ignores_prevalence: ClassVar[bool] = False

    @property
    def details_key(self) -> str:
        """Its key in details.json."""
        return self.name

    @abstractmethod
    def label_weights(self, fitted: Fitted) -> list[float]:
        """One per class. The label is the class whose probability times its weight is largest."""

    @abstractmethod
    def label_thresholds(
        self, prevalences: np.ndarray, for_sensitivity: Callable[[], np.ndarray]
    ) -> np.ndarray:
        """(K,) for a multi-label task, the probability from which each label is given.

        `for_sensitivity()` gives the thresholds that reach the target sensitivity.
        """

    def labels(self, fitted: Fitted, logits: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """(N,) each row's class. An override may differ from the weights only in rounding."""
        return (probabilities * self.label_weights(fitted)).argmax(axis=1)

    def positive_threshold(self, fitted: Fitted, positive: int) -> float:
        """Of two classes, the probability from which a row is called `positive`."""
        weights = self.label_weights(fitted)
        return weights[1 - positive] / sum(weights)

    def suits(self, classes: int) -> bool:
        """Whether it applies to a single-label task with this many classes."""
        return classes == 2 or not self.needs_two_classes

    def is_supported(self, fitted: Fitted) -> bool:
        """Whether validation gave it the thresholds that it needs in a single-label task."""
        return True


RULES: dict[str, Rule] = {}


def register(rule: type[Rule]) -> type[Rule]:
    if rule.name in RULES:  # as when a subclass inherits its parent's name
        raise ValueError(f"there is already a rule named {rule.name!r}")
    RULES[rule.name] = rule()
    return rule


@register
class MostProbable(Rule):
    name = "most_probable"
    title = "most probable"
    sentence = "The label is the most probable class."
    multi_label_sentence = "A label is given from a probability of 0.5."
    picks_most_probable = True

    def label_weights(self, fitted: Fitted) -> list[float]:
        return [1.0 for _ in fitted.prevalences]

    def label_thresholds(
        self, prevalences: np.ndarray, for_sensitivity: Callable[[], np.ndarray]
    ) -> np.ndarray:
        return np.full(len(prevalences), EVEN_ODDS)

    def labels(self, fitted: Fitted, logits: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        # From the logits, so that rounding at an extreme temperature cannot change a label.
        return logits.argmax(axis=1)


@register
class Balanced(Rule):
    """Divides each probability by its class's prevalence, which maximises balanced accuracy."""

    name = "balanced"
    title = "balanced"
    sentence = "The label is the most probable class once each class is given equal weight."
    multi_label_sentence = "A label is given when it is more probable than for an average image."
    ignores_prevalence = True

    def label_weights(self, fitted: Fitted) -> list[float]:
        return [1 / frequency for frequency in fitted.prevalences]

    def label_thresholds(
        self, prevalences: np.ndarray, for_sensitivity: Callable[[], np.ndarray]
    ) -> np.ndarray:
        return prevalences

    def labels(self, fitted: Fitted, logits: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        return (probabilities / fitted.prevalences).argmax(axis=1)

    def positive_threshold(self, fitted: Fitted, positive: int) -> float:
        return fitted.prevalences[positive] / sum(fitted.prevalences)


@register
class Sensitivity(Rule):
    """Calls a row positive from the threshold that reaches `decision.target_sensitivity`."""

    name = "sensitivity"
    details_key = "target_sensitivity"
    title = "target sensitivity"
    sentence = "The label is the positive class from a threshold chosen for sensitivity."
    multi_label_sentence = "Each label is given from a threshold chosen for sensitivity."
    needs_two_classes = True
    targets_sensitivity = True
    ignores_prevalence = True

    def label_weights(self, fitted: Fitted) -> list[float]:
        assert fitted.positive is not None
        # p >= t is p (1 - t) >= (1 - p) t. Lower t slightly, so that a tie goes to the positive
        # class: t is some validation row's own p, which a copy of that image would tie with.
        least = self.positive_threshold(fitted, fitted.positive) * (1 - 1e-6) - 1e-30
        return [least, 1 - least] if fitted.positive == 1 else [1 - least, least]

    def label_thresholds(
        self, prevalences: np.ndarray, for_sensitivity: Callable[[], np.ndarray]
    ) -> np.ndarray:
        return for_sensitivity()

    def labels(self, fitted: Fitted, logits: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        positive = fitted.positive
        assert positive is not None
        called = probabilities[:, positive] >= self.positive_threshold(fitted, positive)
        return np.where(called, positive, 1 - positive)

    def positive_threshold(self, fitted: Fitted, positive: int) -> float:
        # Without a threshold, no probability is known to be low enough to rule the class out.
        return fitted.sensitivity_threshold or 0.0

    def is_supported(self, fitted: Fitted) -> bool:
        return fitted.sensitivity_threshold is not None
