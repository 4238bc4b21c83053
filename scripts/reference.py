"""Write the manual's tables from the code: python -m scripts.reference

A page asks for a table with `<!--table:NAME-->`, and the table ends at `<!--end-->`.
"""

import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from typer.main import get_command

import calitune
from calitune.cli.main import app
from calitune.reporting.findings import KINDS

ROOT = Path(__file__).parents[1]
PLACE = re.compile(r"<!--table:(\w+)-->\n.*?<!--end-->", re.S)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [
        "| " + " | ".join(c.replace("|", r"\|") for c in row) + " |" for row in (header, *rows)
    ]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def parameters() -> str:
    rows, section = [], ""
    for line in (ROOT / "params.yaml").read_text("utf-8").splitlines():
        if match := re.fullmatch(r"(\w+):", line):
            section = f"{match[1]}."
        elif match := re.fullmatch(r"( *)(\w+: .*?) +# (.*)", line):
            indent, setting, comment = match.groups()
            rows.append([f"`{section if indent else ''}{setting}`", comment])
        elif line:
            raise ValueError(f"params.yaml needs a value and a comment on the line: {line}")
    return table(["Parameter and default", "Meaning"], rows)


def commands() -> str:
    program: Any = get_command(app)
    rows = [
        [f"`{' '.join([name, *map(_usage, command.params)])}`", _summary(command.callback)]
        for name, command in program.commands.items()
    ]
    return table(["Command", "What it does"], rows)


def _usage(parameter: Any) -> str:
    is_argument = parameter.param_type_name == "argument"
    word = (parameter.metavar or parameter.name.upper()) if is_argument else parameter.opts[0]
    return word if parameter.required or word.startswith("[") else f"[{word}]"


def api() -> str:
    return table(["Name", "What it does"], _api_rows())


def _api_rows() -> Iterator[list[str]]:
    for name in calitune.__all__:
        exported = getattr(calitune, name)
        if inspect.isclass(exported) and issubclass(exported, Exception):
            yield [f"`{name}`", _summary(exported)]
            continue
        yield [_call(name, exported), _summary(exported)]
        for method, function in inspect.getmembers(exported, inspect.isfunction):
            if not method.startswith("_"):
                yield [_call(f"{name}.{method}", function), _summary(function)]


def _call(name: str, function: Any) -> str:
    arguments = [
        each.name if each.default is each.empty else f"{each.name}={each.default!r}"
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return f"`{name}({', '.join(arguments)})`"


def _summary(documented: Any) -> str:
    return " ".join((inspect.getdoc(documented) or "").split("\n\n")[0].split())


def findings() -> str:
    severities = dict.fromkeys(kind.severity for kind in KINDS.values())
    return "\n\n".join(
        table(
            [severity.capitalize(), "Meaning"],
            ([f"`{code}`", k.meaning] for code, k in KINDS.items() if k.severity == severity),
        )
        for severity in severities
    )


def stages() -> str:
    pipeline = yaml.safe_load((ROOT / "dvc.yaml").read_bytes())["stages"]
    return table(["Stage", "What it does"], ([f"`{n}`", s["desc"]] for n, s in pipeline.items()))


TABLES = {make.__name__: make for make in (parameters, commands, api, findings, stages)}


def updated(text: str) -> str:
    return PLACE.sub(lambda m: f"<!--table:{m[1]}-->\n\n{TABLES[m[1]]()}\n\n<!--end-->", text)


if __name__ == "__main__":
    for page in ROOT.glob("docs/**/*.md"):
        page.write_text(updated(page.read_text("utf-8")), "utf-8")
