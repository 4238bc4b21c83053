"""The `decision` section of params.yaml."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, Field

from calitune.core.errors import CalituneError
from calitune.core.params import OptionalText, Proportion, ProportionOrZero, Section
from calitune.core.task import TASKS, TaskName
from calitune.decisions.rules import RULES, MostProbable


def _registered(name: str) -> str:
    if name.lower() not in RULES:
        raise ValueError(f"there is no rule named {name!r}")
    return name.lower()


RuleName = Annotated[
    str, AfterValidator(_registered), Field(description=f"one of {', '.join(RULES)}")
]


class DecisionParams(Section):
    target_accuracy: Proportion = 0.95
    min_confidence: ProportionOrZero = 0.0
    coverage: Proportion = 0.9
    target_sensitivity: Proportion = 0.95
    positive_class: OptionalText = None
    rule: RuleName = MostProbable.name
    unfamiliar_share: ProportionOrZero = 0.02

    def check_classes(self, classes: Sequence[str], task_name: TaskName = "single") -> None:
        """Refuse settings that do not suit these classes."""
        name = self.positive_class
        if not TASKS[task_name].exclusive:
            if name is not None:
                raise CalituneError(
                    f"decision.positive_class is {name!r}, but in a multi-label task every "
                    "label is a positive class of its own. Leave it unset."
                )
            return
        if not RULES[self.rule].suits(len(classes)):
            raise CalituneError(
                f"decision.rule is {self.rule!r}, but that is for two classes and there are "
                f"{len(classes)}. Use most_probable, or balanced to favour rare classes."
            )
        if name is not None and len(classes) != 2:
            raise CalituneError(
                f"decision.positive_class is {name!r}, but it is for two classes and there are "
                f"{len(classes)}. Leave it unset."
            )
        if name is not None and name not in classes:
            raise CalituneError(
                f"decision.positive_class is {name!r}; it accepts {classes[0]!r} or {classes[1]!r}."
            )
