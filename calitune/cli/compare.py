"""`calitune compare`, run in a project's folder."""

import io
import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic_core import to_jsonable_python
from typer import Argument, Option

from calitune.cli.options import AsJson
from calitune.core import progress
from calitune.core.errors import abridge
from calitune.core.files import to_json

if TYPE_CHECKING:
    from calitune.evaluation.stored import Interval, ShippedFigures
    from calitune.project.standings import Standing, Standings

WIDTH = 100
FIGURES = ["NLL", "accuracy", "referred", "decided\naccuracy"]
NO_EXPERIMENTS = (
    "The current commit has no experiments. Make some with `dvc exp run -S KEY=VALUE`,\n"
    "or name commits or `workspace` to compare."
)


def compare(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[REV]...",
            help="Experiments, commits or `workspace`. By default, all experiments of HEAD.",
        ),
    ] = None,
    held_out: Annotated[
        bool, Option("--held-out", help="Show held-out figures too. They never choose a run.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Set runs beside the current commit, and name the cheapest that is as good as the best."""
    from calitune.project.standings import compare_runs

    standings = compare_runs(Path.cwd(), names or [])
    advice = NO_EXPERIMENTS if not names and len(standings.runs) == 1 else ""
    if as_json:
        progress.say(advice)
        hidden = None if held_out else {"__all__": {"test", "held_out_digest"}}
        runs = to_jsonable_python(standings.runs, exclude=hidden, inf_nan_mode="strings")
        print(to_json(runs, exact=True), end="")
    else:
        print("\n\n".join(filter(None, [*_parts(standings, held_out), advice])))


def _parts(standings: "Standings", held_out: bool) -> Iterator[str]:
    runs = standings.runs
    if any(run.params for run in runs):
        yield _table(["run", "parameters that differ"], [_parameters(run, runs[0]) for run in runs])
    headers = ["validation", "ships", *FIGURES, "training\nseconds", "verdict\nby NLL"]
    yield _table(headers, [_on_validation(run) for run in runs])
    if held_out:
        rows = [[run.name, *_figures(run.test), run.held_out_digest or ""] for run in runs]
        yield _table(["held out", *FIGURES, "digest of\nthe images"], rows)
    yield "\n".join(textwrap.fill(note, WIDTH, break_on_hyphens=False) for note in _notes(runs))
    yield _choice(standings)


def _parameters(run: "Standing", baseline: "Standing") -> list[str]:
    """All of the baseline's, and of another run those that are not the baseline's."""
    settings = [
        f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for key, value in run.params.items()
        if run is baseline or value != baseline.params.get(key)
    ]
    return [run.name, "  ".join(settings)]


def _on_validation(run: "Standing") -> list[str]:
    from calitune.reporting import words

    seconds = "" if run.seconds is None else f"{run.seconds:,.1f}"
    ships = words.name(run.ships) if run.ships else ""
    return [run.name, ships, *_figures(run.val), seconds, run.verdict or "baseline"]


def _figures(figures: "ShippedFigures") -> list[str]:
    from calitune.reporting import words

    proportions = figures.accuracy, figures.referred, figures.accuracy_decided
    return [words.number(figures.nll_after), *map(words.percent, proportions)]


def _notes(runs: Sequence["Standing"]) -> Iterator[str]:
    names = defaultdict(list)
    for run in runs:
        if run.reason:
            names[run.reason].append(run.name)
        if run.stale:
            names["its params.yaml was edited after it ran, and the edit is left out"].append(
                run.name
            )
    for note, subjects in names.items():
        yield f"{abridge(subjects)}: {note}."


def _choice(standings: "Standings") -> str:
    chosen = next((run for run in standings.runs if run.recommended), None)
    if chosen is None:
        return ""
    why = "it has the lowest NLL, and no run that is as good is cheaper to train"
    if gap := standings.gap:
        why = (
            "it is the cheapest to train of the runs that are not significantly worse than the "
            f"best, {standings.best}. Its NLL differs from that run's by "
            f"{gap.difference:+.3f}{_span(gap.interval)}"
        )
    text = textwrap.fill(f"Recommended: {chosen.name}, as {why}.", WIDTH, break_on_hyphens=False)
    action = f"To apply it:\n  {chosen.command}" if chosen.command else "It is in your workspace."
    return f"{text}\n{action}"


def _span(interval: "Interval | None") -> str:
    return f" ({interval[0]:+.3f} to {interval[1]:+.3f})" if interval else ""


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Long names and values are folded, and none is taken for markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for header in headers:
        is_number = header in FIGURES or header.endswith("seconds")
        table.add_column(header, justify="right" if is_number else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_escaped(cell)) for cell in row))
    drawn = io.StringIO()
    Console(file=drawn, width=WIDTH, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in drawn.getvalue().splitlines())


def _escaped(text: str) -> str:
    """A terminal's codes, such as one that clears the screen, are shown and not obeyed."""
    return "".join(each if each.isprintable() else ascii(each).strip("'") for each in text)
