"""A finding as a stage stores it: a code and typed facts. reporting/findings/ makes its message."""

from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny
from pydantic.alias_generators import to_snake

from calitune.core.records import Record

_BY_CODE: dict[str, type["Facts"]] = {}


class Facts(Record):
    """Each kind of finding is a subclass, whose name gives the code: `MaskLike` is mask_like."""

    code: str = ""  # `__init__` sets it
    regime: str | None = None  # None when it concerns the data, not a model

    def __init_subclass__(cls) -> None:
        _BY_CODE[cls.own_code()] = cls

    def __init__(self, **fields: Any) -> None:
        super().__init__(**{"code": self.own_code()} | fields)

    @classmethod
    def own_code(cls) -> str:
        return to_snake(cls.__name__)


class Worded(Facts):
    """A finding of any code whose facts are unknown, because a bundle kept only its message."""

    message: str


def _as_its_kind(values: object) -> object:
    if not isinstance(values, dict):
        return values
    kind = Worded if "message" in values else _BY_CODE.get(str(values.get("code")))
    if kind is None:
        raise ValueError(f"there is no finding {values.get('code')!r}")
    return kind.model_validate(values)


# For a record's field, which is then saved and loaded as the subclass that its code names.
AnyFacts = Annotated[SerializeAsAny[Facts], BeforeValidator(_as_its_kind)]
