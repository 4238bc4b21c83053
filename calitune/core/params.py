"""What the sections of params.yaml share. A field's description says what it accepts."""

import copy
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from calitune.core.errors import CalituneError

Auto = Literal["auto"]
Seed = Annotated[int, Field(ge=0, lt=2**32, description="a whole number from 0 to 4294967295")]
Text = Annotated[str, Field(min_length=1, description="text")]
OptionalText = Annotated[Text | None, Field(description="text, or null")]
Proportion = Annotated[float, Field(gt=0, lt=1, description="a number above 0 and below 1")]
ProportionOrZero = Annotated[float, Field(ge=0, lt=1, description="a number from 0 to below 1")]
Switch = Annotated[bool, Field(description="true or false")]


def or_auto(description: str) -> Any:
    return Field(default="auto", description=f"{description}, or auto")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _normalise(cls, value: object, info: ValidationInfo) -> object:
        """Lower-case keywords such as AUTO, but not paths. Refuse a bool for a number."""
        field = cls.model_fields[str(info.field_name)]
        if isinstance(value, bool) and bool not in (field.annotation, *get_args(field.annotation)):
            raise ValueError("true and false are not 1 and 0")
        choices = [word for word in get_args(field.annotation) if isinstance(word, str)]
        keywords = ["auto", "pretrained", "random", *choices]
        takes_keywords = field.default in keywords
        if takes_keywords and isinstance(value, str) and value.lower() in keywords:
            return value.lower()
        return value


def with_values(values: Any, changes: Mapping[str, object]) -> Any:
    """A copy of `values` with changes whose keys are dotted, such as `finetune.epochs`."""
    values = copy.deepcopy(values)
    for key, value in dotted(changes).items():
        *sections, name = key.split(".")
        try:
            section = values
            for part in sections:
                section = section.setdefault(part, {})
            section[name] = copy.deepcopy(value)
        except (TypeError, AttributeError):
            raise CalituneError(f"{key} is not a parameter.") from None
    return values


def dotted(values: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Sections as dotted keys: {"data": {"fit": "pad"}} becomes {"data.fit": "pad"}."""
    flat: dict[str, object] = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        entries = {name: value}
        if isinstance(value, Mapping) and "." not in name:  # sections have no subsections
            entries = dotted(value, f"{name}.")
        if twice := [each for each in entries if each in flat and flat[each] != entries[each]]:
            raise CalituneError(f"{twice[0]} is given twice, with different values.")
        flat |= entries
    return flat
