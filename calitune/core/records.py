"""Pydantic records as JSON files. A damaged file, or one of another format, is named in errors."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, JsonValue, TypeAdapter, ValidationError, model_validator
from pydantic_core import PydanticCustomError, to_jsonable_python

from calitune.core.errors import CalituneError
from calitune.core.files import read_json, write_json

Value = TypeVar("Value")

# Parameters with each `auto` resolved, kept only to be shown.
Settings = dict[str, JsonValue]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @classmethod
    def load(cls, path: Path, migrate: Callable[[Any], Any] = lambda values: values) -> Self:
        """Read and validate `path`. `migrate` first updates values that are in an older format."""
        return parse(cls, migrate(read_json(path)), path)

    def save(self, path: Path, *, exact: bool = True) -> None:
        write(path, self, exact=exact)

    def replace(self, **changes: object) -> Self:
        """A validated copy with some fields changed."""
        return type(self)(**dict(self) | changes)


class Versioned(Record):
    """A record with a format number. Only the latest format opens without a migration."""

    FORMAT: ClassVar[int] = 1
    format: int = 0  # `__init__` sets it

    def __init__(self, **fields: Any) -> None:
        super().__init__(**{"format": self.FORMAT} | fields)

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_formats(cls, values: object) -> object:
        found = values.get("format") if isinstance(values, dict) else None
        if isinstance(found, int) and found != cls.FORMAT:
            message = (
                "has format {found}, and this calitune reads formats up to {latest}. Upgrade "
                "calitune to open it."
            )
            if found < cls.FORMAT:
                message = "has format {found}, which is an earlier release's. Run `dvc repro`."
            raise PydanticCustomError("format", message, {"found": found, "latest": cls.FORMAT})
        return values


def read(kind: type[Value], path: Path) -> Value:
    """`kind` is a record's class, or a type such as `list[Epoch]`."""
    return parse(kind, read_json(path), path)


def parse(kind: type[Value], values: object, name: object) -> Value:
    """Validate plain `values`. `name` says where they came from, for the message."""
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        faults = error.errors()
    for fault in faults:
        if fault["type"] == "format":
            raise CalituneError(f"{name} {fault['msg']}")
    place = ".".join(map(str, faults[0]["loc"]))
    problem = faults[0]["msg"].removeprefix("Value error, ")
    raise CalituneError(f"{name} is damaged: {place}{': ' if place else ''}{problem}.")


def write(path: Path, value: object, *, exact: bool = True) -> None:
    """Save a record, or a list of them. Unless `exact`, floats keep six decimals."""
    write_json(path, to_jsonable_python(value), exact=exact)
