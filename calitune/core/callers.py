"""Commands to suggest in messages, worded for how calitune was called: DVC, Python or the CLI.

A message that suggests a command or a change of parameter gets its text from `caller()`.
"""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count, filterfalse
from pathlib import Path

from calitune.core import paths

Changes = Mapping[str, object]  # parameters by their dotted keys


class Caller:
    """The default: a user who runs DVC in a project. Subclasses override what differs."""

    has_dvc = True
    trains = True
    where_to_set = "in params.yaml, or give them to `dvc exp run`"
    how_to_correct = f"in {paths.CORRECTIONS}"
    label_more = "label images with `calitune label`, or with `calitune next` in a spreadsheet"
    how_to_plan = "run `calitune plan --minutes N --apply`, or change that size in params.yaml"

    @property
    def name(self) -> str:
        # A temporary or queued experiment runs in a folder with a random name.
        return Path(os.environ.get("DVC_ROOT", "")).resolve().name

    @property
    def report(self) -> Path | None:
        return paths.REPORT

    def overrides(self, changes: Changes) -> str:
        assignments = (f"{key}={as_typed(value)}" for key, value in changes.items())
        return " ".join(f"-S {shlex.quote(each)}" for each in assignments)

    def trying(self, changes: Changes) -> str:
        """How to try these parameter values, in the short form that findings quote."""
        return f"dvc exp run {self.overrides(changes)}"

    def run_again(self, changes: Changes | None = None) -> str:
        return self.trying(changes) if changes else "dvc repro"

    def refit(self) -> str:
        """The command that chooses the temperature and the thresholds anew."""
        return self.run_again()

    def train(self) -> str:
        return self.run_again()

    def predict(self) -> str:
        return f"calitune predict {paths.BUNDLE.as_posix()} FOLDER --out predictions.csv"


@dataclass(frozen=True)
class FitCaller(Caller):
    """A call of `calitune.fit`, with its arguments as they were given."""

    source: object
    out: Path
    params: Changes
    corrections: object = None

    has_dvc = False
    where_to_set = "in the call of `fit`"
    how_to_correct = "in a table that you pass as `corrections=`"
    label_more = "pass labels as `corrections=`, with `picked` set to random where they were"
    how_to_plan = "pass `minutes=`, or another size in `params=`"

    @property
    def name(self) -> str:
        return self.out.resolve().name

    @property
    def report(self) -> Path:
        return self.out / paths.REPORT.name

    def overrides(self, changes: Changes) -> str:
        entries = (f"{_as_python(key)}: {_as_python(value)}" for key, value in changes.items())
        return f"params={{{', '.join(entries)}}}"

    def trying(self, changes: Changes) -> str:
        return self.overrides(changes)

    def run_again(self, changes: Changes | None = None) -> str:
        def table(given: object, variable: str) -> str:
            return _as_python(given) if isinstance(given, str | os.PathLike) else variable

        source = "None" if self.source is None else table(self.source, "frame")
        arguments = [source, _as_python(self.out)]
        if params := {**self.params, **(changes or {})}:
            arguments.append(self.overrides(params))
        if self.corrections is not None:
            arguments.append(f"corrections={table(self.corrections, 'corrections')}")
        return f"calitune.fit({', '.join(arguments)})"

    def predict(self) -> str:
        bundle = _as_python(self.out / paths.BUNDLE.name)
        return f'list(calitune.Predictor({bundle}).predict(["FOLDER"]))'


@dataclass(frozen=True)
class SiteCaller(Caller):
    """`calitune evaluate`, whose user can recalibrate a bundle but not train it."""

    bundle: Path  # or an ONNX file
    data: Path
    table: str | None = None
    given: Sequence[str] = ()  # what followed each -S
    out: Path | None = None

    has_dvc = False
    trains = False
    where_to_set = "on the command line"

    @property
    def name(self) -> str:
        return f"{self.bundle.resolve().name} on {self.data.resolve().name}"

    @property
    def report(self) -> Path | None:
        return self.out and self.out / paths.REPORT.name

    def trying(self, changes: Changes) -> str:
        return f"{self.refit()} {self.overrides(changes)}"

    def run_again(self, changes: Changes | None = None) -> str:
        if changes:
            return self.trying(changes)
        out = [] if self.out is None else ["--out", str(self.out)]
        return self._command("evaluate", str(self.bundle), *out)

    def refit(self) -> str:
        # An ONNX file cannot be recalibrated: the bundle that it was exported from can.
        bundle = str(self.bundle) if self.bundle.is_dir() else "BUNDLE"
        names = (f"{self.data.resolve().name}-bundle{f'-{n}' * (n > 1)}" for n in count(1))
        return self._command(
            "recalibrate", bundle, "--out", next(filterfalse(os.path.lexists, names))
        )

    def train(self) -> str:
        table = ["--table", self.table] if self.table else []
        return shlex.join(["calitune", "init", "PROJECT", "--data", str(self.data), *table])

    def predict(self) -> str:
        return f"calitune predict {shlex.quote(str(self.bundle))} FOLDER --out predictions.csv"

    def _command(self, verb: str, bundle: str, *options: str) -> str:
        table = ["--table", self.table] if self.table else []
        given = [word for each in self.given for word in ("-S", each)]
        return shlex.join(["calitune", verb, bundle, str(self.data), *table, *given, *options])


class LogitsCaller(Caller):
    """`calitune calibrate`, which has an option for each parameter that it takes."""

    def trying(self, changes: Changes) -> str:
        options = {key.partition(".")[2].replace("_", "-"): value for key, value in changes.items()}
        if options.get("max-referred", 1) is None:  # the option takes only a number
            options["max-referred"] = 1
        return " ".join(f"--{key} {as_typed(value)}" for key, value in options.items())

    @property
    def report(self) -> None:
        return None


_caller: ContextVar[Caller | None] = ContextVar("caller", default=None)


def caller() -> Caller:
    return _caller.get() or Caller()


@contextmanager
def advising(someone: Caller) -> Iterator[None]:
    before = _caller.set(someone)
    try:
        yield
    finally:
        _caller.reset(before)


def as_typed(value: object) -> str:
    """A parameter's value as text that both YAML and DVC's `-S` parse back to that value."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_typed, value))}]"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key}: {as_typed(each)}' for key, each in value.items())}}}"
    if not isinstance(value, str):
        return json.dumps(value)
    is_word = re.fullmatch(r"(?!(null|true|false)$)[a-z_][\w./-]*", value, re.I | re.ASCII)
    if "\\" in value and "'" not in value:  # between double quotes, only YAML unescapes it
        return f"'{value}'"
    return value if is_word else json.dumps(value, ensure_ascii=False)


def data_options_in_words(choices: Sequence[Changes]) -> str:
    """Alternative settings of the `data` section, for a reader in a project or in Python."""
    each = [[f"data.{key} to {as_typed(value)}" for key, value in c.items()] for c in choices]
    return "; or ".join(f"set {' and '.join(changes)}" for changes in each)


def _as_python(value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return json.dumps(os.fspath(value), ensure_ascii=False)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_python, value))}]"
    return str(value)
