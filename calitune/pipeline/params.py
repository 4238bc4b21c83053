"""All sections of params.yaml together: reading the file, and errors that name a key."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError

from calitune.calibration.params import DecisionParams
from calitune.core.errors import CalituneError
from calitune.core.params import Section, Seed, with_values
from calitune.dataset.params import DataParams
from calitune.evaluation.params import CalibrationParams
from calitune.finetune.params import FinetuneParams
from calitune.network.params import ModelParams

_PLAIN_VALUES = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0b[01][01_]*|0o[0-7][0-7_]*|0x[0-9a-fA-F][0-9a-fA-F_]*|[0-9][0-9_]*)",
    "float": (
        r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?([eE][-+]?[0-9]+)?|[-+]?\.[0-9][0-9_]*([eE][-+][0-9]+)?"
        r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)"
    ),
    "merge": r"<<",
}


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


class _Loader(yaml.SafeLoader):
    """Reads values as DVC does, by YAML 1.2.

    PyYAML's own rules are YAML 1.1's: `1e-05` would be text, `no` false and `010` eight.
    """

    yaml_implicit_resolvers: Any = {}  # noqa: RUF012

    def construct_whole_number(self, node: Any) -> int:
        digits = node.value.replace("_", "")
        names_its_base = digits.lstrip("+-").startswith(("0b", "0o", "0x"))
        return int(digits, 0 if names_its_base else 10)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """PyYAML would keep the last of two equal keys, and say nothing."""
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                problem = f"found duplicate key {key.value!r}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.append(key.value)
        return super().construct_mapping(node, deep)


for _kind, _pattern in _PLAIN_VALUES.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(f"({_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole_number)


def read_yaml(content: bytes | str) -> Any:
    return yaml.load(content, _Loader)


def load_params(path: Path, overrides: Sequence[str] = ()) -> Params:
    try:
        values = read_yaml(path.read_bytes())
    except FileNotFoundError:
        raise CalituneError(f"there is no {path} here: run this in a project's folder.") from None
    except yaml.YAMLError as error:
        raise CalituneError(f"{path} is not valid YAML: {error}") from None
    return parse_params(apply_overrides(values, overrides))


def apply_overrides(values: Any, overrides: Sequence[str]) -> Any:
    """A copy of `values` with each `section.key=value` set. The schema judges the keys later."""
    for override in overrides:
        key, equals, text = override.partition("=")
        refusal = CalituneError(f"-S takes KEY=VALUE, such as finetune.epochs=3, not {override}.")
        if not equals:
            raise refusal
        try:
            values = with_values(values, {key: read_yaml(text)})
        except (yaml.YAMLError, CalituneError):
            raise refusal from None
    return values
