"""Reading params.yaml, and `-S key=value` on top of it."""

import copy
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from calitune.core.errors import CalituneError
from calitune.params.schema import Params, parse_params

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


def with_values(values: Any, changes: Mapping[str, object]) -> Any:
    """A copy of `values` with changes whose keys are dotted, such as `finetune.epochs`."""
    values = copy.deepcopy(values)
    for key, value in changes.items():
        *sections, name = str(key).split(".")
        try:
            section = values
            for part in sections:
                section = section.setdefault(part, {})
            section[name] = copy.deepcopy(value)
        except (TypeError, AttributeError):
            raise CalituneError(f"{key} is not a parameter.") from None
    return values
