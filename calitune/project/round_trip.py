"""Reading and writing YAML that people edit, with its comments and quotes kept."""

import io
from typing import Any

from ruamel.yaml import YAML, RoundTripRepresenter, YAMLError

from calitune.core.errors import CalituneError


class _Representer(RoundTripRepresenter):
    """It writes `null`, where the library would leave nothing, and a new list in one line."""


_Representer.add_representer(
    type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
)


_Representer.add_representer(
    list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True)
)


def _codec() -> YAML:
    codec = YAML()
    codec.indent(mapping=2, sequence=4, offset=2)
    codec.width, codec.preserve_quotes, codec.Representer = 4096, True, _Representer
    return codec


def load(text: str, name: object) -> Any:
    try:
        values = _codec().load(text)
    except YAMLError as error:
        raise CalituneError(f"{name} is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise CalituneError(f"{name} holds no keys and values.")
    return values


def dump(values: Any) -> str:
    _codec().dump(values, stream := io.StringIO())
    return stream.getvalue()
