"""YAML files that people edit, taken apart into values and comments, and put together again.

A comment is kept by the place of its line, such as ("stages", "probe", "cmd"), so it stays with
that entry however the entries around it change. So does a line break inside a list in brackets.
ruamel.yaml keeps how each value was written, and PyYAML says where it stands.
"""

import io
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import yaml
from ruamel.yaml import YAML, MappingNode, RoundTripRepresenter, YAMLError

from calitune.core.errors import CalituneError

Place = tuple[str, ...]
END: Place = ()  # of comments below the last entry
WIDTH = 100
NULL = "tag:yaml.org,2002:null"


@dataclass(frozen=True)
class Remark:
    above: tuple[str, ...] = ()  # whole lines: comments, or empty
    beside: str = ""
    column: int = 0
    wrapped: bool = False  # the entry begins a further line of a list in brackets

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
        root = yaml.compose(bare)
        remarks, items = defaultdict(list), defaultdict(set)  # by line
        for place, (number, column) in dict(_places(root)).items():
            remarks[number].append((column, self.remarks.get(place, Remark())))
        for number, column in _bracketed_items(root):
            items[number].add(column)
        lines = []
        for number, long_line in enumerate(bare.split("\n")[:-1]):
            for line, own in _wrap(long_line, sorted(items[number]), remarks[number]):
                lines += _with_comments(line, own)
        return "\n".join([*lines, *self.remarks.get(END, Remark()).above]).strip("\n") + "\n"

    def _bare_text(self) -> str:
        _round_trip().dump(self.values, stream := io.StringIO())
        return stream.getvalue()


class _Representer(RoundTripRepresenter):
    """Writes `table: null` for a key, and `- params.yaml:` in a list, as DVC's manual does."""

    def represent_sequence(self, tag: Any, sequence: Any, flow_style: Any = None) -> Any:
        node = super().represent_sequence(tag, sequence, flow_style)
        for item in node.value:
            if isinstance(item, MappingNode) and not (node.flow_style or item.flow_style):
                for _, value in item.value:
                    if value.tag == NULL:
                        value.value = ""
        return node


_Representer.add_representer(type(None), lambda dumper, _: dumper.represent_scalar(NULL, "null"))


def _round_trip() -> YAML:
    codec = YAML()
    codec.indent(mapping=2, sequence=4, offset=2)
    codec.width = 4096
    codec.preserve_quotes = True
    codec.Representer = _Representer
    return codec


def _wrap(
    line: str, items: list[int], remarks: list[tuple[int, Remark]]
) -> Iterator[tuple[str, list[Remark]]]:
    """Break a line before some of `items`, the columns where the items in its brackets begin."""
    code = ""
    held: list[Remark] = []
    for start, end in pairwise([0, *items, len(line)]):
        piece = line[start:end]
        own = [remark for column, remark in remarks if start <= column < end]
        too_long = start in items[1:] and len(code + piece.rstrip()) > WIDTH
        # An item that had a line and a comment to itself keeps them to itself.
        after_comment = start in items[1:] and any(r.beside and not r.wrapped for r in held[-1:])
        starts_line = any(remark.wrapped or remark.comments() for remark in own)
        if code and (too_long or after_comment or starts_line):
            yield code.rstrip(), held
            code, held = " " * items[0], []
        code, held = code + piece, held + own
    yield code, held


def _with_comments(line: str, remarks: list[Remark]) -> list[str]:
    indent = " " * (len(line) - len(line.lstrip(" ")))
    above = [indent + comment if comment else "" for remark in remarks for comment in remark.above]
    for remark in remarks:
        if remark.beside:
            spaces = remark.column - len(line)
            line += " " * (spaces if spaces > 0 else 2) + remark.beside
    return [*above, line]


def _start(node: yaml.Node) -> tuple[int, int]:
    return node.start_mark.line, node.start_mark.column


def _places(node: yaml.Node | None, place: Place = ()) -> Iterator[tuple[Place, tuple[int, int]]]:
    """Each entry's place, line and column. A list's entry is named by its text or first key."""
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield (*place, str(key.value)), _start(key)
            yield from _places(value, (*place, str(key.value)))
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            if isinstance(item, yaml.ScalarNode):
                yield (*place, item.value), _start(item)
            yield from _places(item, place)


def _bracketed_items(node: yaml.Node | None) -> Iterator[tuple[int, int]]:
    """The line and column of each item of an outermost [list] or {mapping}."""
    if isinstance(node, yaml.CollectionNode):
        for item in node.value:
            first, last = item if isinstance(item, tuple) else (item, item)  # a key and its value
            yield from [_start(first)] if node.flow_style else _bracketed_items(last)


def _take_remarks(text: str) -> tuple[str, dict[Place, Remark]]:
    """The text without its comments and empty lines, and those as remarks."""
    root = yaml.compose(text)
    items = set(_bracketed_items(root))
    place_of_line: dict[int, Place] = {}
    for place, (number, _) in _places(root):
        place_of_line.setdefault(number, place)

    bare, remarks = "", {}
    waiting: list[str] = []
    for number, (code, comment, is_entry) in enumerate(_split_lines(text)):
        if is_entry:
            bare += code + "\n"
        if is_entry and number in place_of_line:
            wrapped = (number, len(code) - len(code.lstrip())) in items
            remarks[place_of_line[number]] = Remark(tuple(waiting), comment, len(code), wrapped)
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
