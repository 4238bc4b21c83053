"""The `decision` section of params.yaml."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field

from calitune.core.errors import CalituneError, abridge
from calitune.core.params import Auto, OptionalText, Proportion, ProportionOrZero, Section, or_auto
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
    max_missed: Proportion | dict[str, Proportion | None] | Auto | None = or_auto(
        "a number above 0 and below 1, one for each class such as {defect: 0.02}, null"
    )
    max_referred: Annotated[float, Field(ge=0, le=1)] | None = Field(
        default=None, description="a number from 0 to 1, or null"
    )
    min_confidence: ProportionOrZero = 0.0
    coverage: Proportion = 0.9
    target_sensitivity: Proportion = 0.95
    positive_class: OptionalText = None
    rule: RuleName = MostProbable.name
    unfamiliar_share: ProportionOrZero = 0.02

    def miss_bounds(self, classes: Sequence[str]) -> np.ndarray:
        """(K,) each class's `max_missed`; NaN for none. A class that a mapping omits has `auto`."""
        usual, asked = round(1 - self.target_accuracy, 12), self.max_missed
        if isinstance(asked, dict):
            return np.array([asked.get(name, usual) for name in classes], float)
        return np.array([usual if asked == "auto" else asked] * len(classes), float)

    def check_classes(self, classes: Sequence[str], task_name: TaskName = "single") -> None:
        """Refuse settings that do not suit these classes."""
        named = self.max_missed if isinstance(self.max_missed, dict) else {}
        if unknown := [repr(name) for name in named if name not in classes]:
            raise CalituneError(
                f"decision.max_missed names {abridge(unknown)}. The classes are "
                f"{abridge(map(repr, classes), 30)}."
            )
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
