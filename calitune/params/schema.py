"""All sections together, and errors that name a key and what it accepts."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import ValidationError

from calitune.core.errors import CalituneError
from calitune.params.calibration import CalibrationParams
from calitune.params.data import DataParams
from calitune.params.decision import DecisionParams
from calitune.params.finetune import FinetuneParams
from calitune.params.model import ModelParams
from calitune.params.section import Section, Seed


class Params(Section):
    seed: Seed = 0
    data: DataParams = DataParams()
    model: ModelParams = ModelParams()
    finetune: FinetuneParams = FinetuneParams()
    calibration: CalibrationParams = CalibrationParams()
    decision: DecisionParams = DecisionParams()

    def check_classes(self, classes: Sequence[str], task_name: str = "single") -> None:
        """The checks that need the data. Call it before training, not after."""
        self.decision.check_classes(classes, task_name)


def parse_params(values: object) -> Params:
    try:
        return Params.model_validate(values)
    except ValidationError as error:
        faults = dict.fromkeys(_explain(fault["loc"], fault["input"]) for fault in error.errors())
        raise CalituneError("bad parameters:\n  " + "\n  ".join(faults)) from None


def _explain(location: tuple[int | str, ...], value: object) -> str:
    section: Any = Params
    key = ""
    for name in map(str, location):
        key = f"{key}.{name}".lstrip(".")
        if name not in section.model_fields:
            close = get_close_matches(name.lower(), section.model_fields, n=1)
            guess = f" Did you mean {close[0]}?" if close else ""
            known = ", ".join(section.model_fields)
            return f"{key} is not a parameter.{guess} The keys there are: {known}."
        field = section.model_fields[name]
        if not isinstance(field.default, Section):
            accepts = field.description or "one of " + ", ".join(get_args(field.annotation))
            return f"{key} is {value!r}; it accepts {accepts}."
        section = field.annotation
    return f"{key or 'the file'} must hold the keys {', '.join(section.model_fields)}."
