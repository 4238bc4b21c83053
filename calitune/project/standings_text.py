"""What `calitune compare` prints: tables and a recommendation, or JSON."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from pydantic_core import to_jsonable_python

from calitune.core.callers import as_typed
from calitune.core.errors import abridge
from calitune.core.files import to_json
from calitune.evaluation.stored import Interval, ShippedFigures
from calitune.project.standings import Standing, Standings
from calitune.reporting import words
from calitune.reporting.terminal import draw_table

WIDTH = 100
FIGURES = ["NLL", "accuracy", "referred", "decided\naccuracy"]
SECONDS = "training\nseconds"
STALE = "its params.yaml was edited after it ran, and the edit is left out"
NO_EXPERIMENTS = (
    "The current commit has no experiments. Make some with `dvc exp run -S KEY=VALUE`,\n"
    "or name commits or `workspace` to compare."
)


def standings_json(standings: Standings, held_out: bool) -> str:
    hidden = None if held_out else {"__all__": {"test", "held_out_digest"}}
    runs = to_jsonable_python(standings.runs, exclude=hidden, inf_nan_mode="strings")
    return to_json(runs, exact=True)


def standings_text(standings: Standings, held_out: bool) -> str:
    return "\n\n".join(filter(None, _parts(standings, held_out)))


def _parts(standings: Standings, held_out: bool) -> Iterator[str]:
    runs = standings.runs
    if any(run.params for run in runs):
        yield _table(["run", "parameters that differ"], [_parameters(run, runs[0]) for run in runs])
    headers = ["validation", "ships", *FIGURES, SECONDS, "verdict\nby NLL"]
    yield _table(headers, [_on_validation(run) for run in runs])
    if held_out:
        rows = [[run.name, *_figures(run.test), run.held_out_digest or ""] for run in runs]
        yield _table(["held out", *FIGURES, "digest of\nthe images"], rows)
    yield "\n".join(textwrap.fill(note, WIDTH, break_on_hyphens=False) for note in _notes(runs))
    yield _choice(standings)


def _parameters(run: Standing, baseline: Standing) -> list[str]:
    """All of the baseline's, and of another run those that are not the baseline's."""
    settings = [
        f"{key}={as_typed(value)}"
        for key, value in run.params.items()
        if run is baseline or value != baseline.params.get(key)
    ]
    return [run.name, "  ".join(settings)]


def _on_validation(run: Standing) -> list[str]:
    seconds = "" if run.seconds is None else f"{run.seconds:,.1f}"
    ships = words.name(run.ships) if run.ships else ""
    return [run.name, ships, *_figures(run.val), seconds, run.verdict or "baseline"]


def _figures(figures: ShippedFigures) -> list[str]:
    proportions = figures.accuracy, figures.referred, figures.accuracy_decided
    return [words.number(figures.nll_after), *map(words.percent, proportions)]


def _notes(runs: Sequence[Standing]) -> Iterator[str]:
    names = defaultdict(list)
    for run in runs:
        if run.reason:
            names[run.reason].append(run.name)
        if run.stale:
            names[STALE].append(run.name)
    for note, subjects in names.items():
        yield f"{abridge(subjects)}: {note}."


def _choice(standings: Standings) -> str:
    recommended = next((run for run in standings.runs if run.recommended), None)
    if recommended is None:
        return ""
    why = "it has the lowest NLL, and no run that is as good is cheaper to train"
    if gap := standings.gap:
        why = (
            "it is the cheapest to train of the runs that are not significantly worse than the "
            f"best, {standings.best}. Its NLL differs from that run's by "
            f"{gap.difference:+.3f}{_span(gap.interval)}"
        )
    text = textwrap.fill(
        f"Recommended: {recommended.name}, as {why}.", WIDTH, break_on_hyphens=False
    )
    action = (
        f"To apply it:\n  {recommended.command}"
        if recommended.command
        else "It is in your workspace."
    )
    return f"{text}\n{action}"


def _span(interval: Interval | None) -> str:
    return f" ({interval[0]:+.3f} to {interval[1]:+.3f})" if interval else ""


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    escaped = [list(map(_escaped, row)) for row in rows]
    return draw_table(headers, escaped, numeric=[*FIGURES, SECONDS], width=WIDTH)


def _escaped(text: str) -> str:
    """A terminal's codes, such as one that clears the screen, are shown and not obeyed."""
    return "".join(each if each.isprintable() else ascii(each).strip("'") for each in text)
