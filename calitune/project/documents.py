"""YAML files that people edit, taken apart into values and comments, and put together again.

A comment is kept by the place of its line, such as ("stages", "probe", "cmd"), so it stays with
that entry however the entries around it change. ruamel.yaml keeps how each value was written.
"""

import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import yaml
from ruamel.yaml import YAML, YAMLError

from calitune.core.errors import CalituneError

Place = tuple[str, ...]
END: Place = ()  # of comments below the last entry


@dataclass(frozen=True)
class Remark:
    above: tuple[str, ...] = ()  # whole lines: comments, or empty
    beside: str = ""
    column: int = 0

    def comments(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.above, self.beside)))


@dataclass(frozen=True)
class Document:
    values: Any
    remarks: Mapping[Place, Remark]

    @classmethod
    def parse(cls, text: str, name: object) -> "Document":
        try:
            bare, remarks = _take_remarks(text)
            values = _round_trip().load(bare)
        except (yaml.YAMLError, YAMLError) as error:
            raise CalituneError(f"{name} is not valid YAML: {error}") from None
        if not isinstance(values, dict):
            raise CalituneError(f"{name} holds no keys and values.")
        return cls(values, remarks)

    def places(self) -> set[Place]:
        return {place for place, _ in _places(yaml.compose(self._bare_text()))}

    def text(self) -> str:
        """Remarks on places that the values lack are left out."""
        bare = self._bare_text()
        lines = bare.split("\n")[:-1]
        above: list[list[str]] = [[] for _ in lines]
        for place, number in dict(_places(yaml.compose(bare))).items():
            remark, line = self.remarks.get(place, Remark()), lines[number]
            indent = " " * (len(line) - len(line.lstrip(" ")))
            above[number] += [indent + comment if comment else "" for comment in remark.above]
            if remark.beside:
                lines[number] = f"{line.ljust(remark.column - 1)} {remark.beside}"
        body = ["\n".join([*comments, line]) for comments, line in zip(above, lines, strict=True)]
        return "\n".join([*body, *self.remarks.get(END, Remark()).above]).strip("\n") + "\n"

    def _bare_text(self) -> str:
        _round_trip().dump(self.values, stream := io.StringIO())
        return stream.getvalue()


def _round_trip() -> YAML:
    codec = YAML()
    codec.indent(mapping=2, sequence=4, offset=2)
    codec.width = 4096
    codec.preserve_quotes = True
    codec.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    return codec


def _places(node: yaml.Node | None, place: Place = ()) -> Iterator[tuple[Place, int]]:
    """Each entry's place and line number. A list's entry is named by its text or first key."""
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield (*place, str(key.value)), key.start_mark.line
            yield from _places(value, (*place, str(key.value)))
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            if isinstance(item, yaml.ScalarNode):
                yield (*place, item.value), item.start_mark.line
            yield from _places(item, place)


def _take_remarks(text: str) -> tuple[str, dict[Place, Remark]]:
    """The text without its comments and empty lines, and those as remarks."""
    place_of_line: dict[int, Place] = {}
    for place, number in _places(yaml.compose(text)):
        place_of_line.setdefault(number, place)

    bare, remarks = "", {}
    waiting: list[str] = []
    for number, (code, comment, is_entry) in enumerate(_split_lines(text)):
        if is_entry:
            bare += code + "\n"
        if is_entry and number in place_of_line:
            remarks[place_of_line[number]] = Remark(tuple(waiting), comment, len(code))
            waiting = []
        elif comment or not is_entry:
            waiting.append(comment)
    return bare, remarks | {END: Remark(tuple(waiting))}


def _split_lines(text: str) -> Iterator[tuple[str, str, bool]]:
    """Each line's code, its comment, and whether it has code at all."""
    # A # or an empty line inside a value is part of that value, so values are masked.
    mask = list(text)
    for token in yaml.scan(text):
        if isinstance(token, yaml.ScalarToken):
            start = token.start_mark.index
            length = len(text[start : token.end_mark.index].rstrip())
            mask[start : start + length] = "x" * length
    masked, start = "".join(mask), 0
    for line in text.removesuffix("\n").split("\n"):
        masked_code = masked[start : start + len(line) + 1].partition("#")[0]
        cut = len(masked_code)
        yield line[:cut], line[cut:].rstrip(), bool(masked_code.strip())
        start += len(line) + 1
