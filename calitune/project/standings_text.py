"""What `calitune compare` prints: tables and a recommendation, or JSON."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from pydantic_core import to_jsonable_python

from calitune.core.callers import as_typed
from calitune.core.errors import abridge
from calitune.core.files import to_json
from calitune.evaluation.stored import Interval, ShippedFigures
from calitune.project.standings import Standing
from calitune.reporting import words
from calitune.reporting.terminal import draw_table

WIDTH = 120
FIGURES = ["NLL", "accuracy", "referred", "decided\naccuracy", "most\nmissed"]
TUNED = "fine-tune\nNLL, accuracy"
SECONDS = "training\nseconds"
STALE = "its params.yaml was edited after it ran, and the edit is left out"
OWN_IMAGES = "its figures in the table are on its own validation images, unlike its verdict"
NO_EXPERIMENTS = (
    "The current commit has no experiments. Make some with `dvc exp run -S KEY=VALUE`,\n"
    "or name commits or `workspace` to compare."
)


def standings_json(runs: Sequence[Standing], held_out: bool) -> str:
    hidden = None if held_out else {"__all__": {"test", "held_out_digest"}}
    return to_json(to_jsonable_python(runs, exclude=hidden, inf_nan_mode="strings"), exact=True)


def standings_text(runs: Sequence[Standing], held_out: bool) -> str:
    return "\n\n".join(filter(None, _parts(runs, held_out)))


def _parts(runs: Sequence[Standing], held_out: bool) -> Iterator[str]:
    yield _wrapped(_in_words(run, runs[0]) for run in runs[1:] if run.images)
    if any(run.params for run in runs):
        yield _table(["run", "parameters that differ"], [_parameters(run, runs[0]) for run in runs])
    headers = ["validation", "ships", *FIGURES, TUNED, SECONDS, "verdict"]
    yield _table(headers, [_on_validation(run) for run in runs])
    if held_out:
        rows = [[run.name, *_figures(run.test), run.held_out_digest or ""] for run in runs]
        yield _table(["held out", *FIGURES, "digest of\nthe images"], rows)
    yield _wrapped(_notes(runs))
    yield _choice(runs)


def _in_words(run: Standing, baseline: Standing) -> str:
    """The verdict, and the images that it rests on."""
    said = f"{run.name} against {baseline.name}: {run.verdict}, "
    said += f"on the {run.images:,} images that both validated."
    if run.difference:
        said += f" NLL differs by {run.difference:+.3f}{_span(run.interval)}."
    elif run.verdict != "the same":
        said += " The model is the same, so what it misses and refers decides."
    if run.added or run.removed:
        said += f" It has {run.added:,} labelled images that {baseline.name} lacks, "
        said += f"and lacks {run.removed:,} that {baseline.name} has."
    return said


def _wrapped(notes: Iterable[str]) -> str:
    return "\n".join(textwrap.fill(_escaped(note), WIDTH, break_on_hyphens=False) for note in notes)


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
    tuned = run.finetune and f"{run.finetune.nll_after:.3f}, {run.finetune.accuracy:.1%}"
    return [run.name, ships, *_figures(run.val), tuned or "", seconds, run.verdict or "baseline"]


def _figures(figures: ShippedFigures) -> list[str]:
    proportions = figures.accuracy, figures.referred, figures.accuracy_decided, figures.missed
    return [words.number(figures.nll_after), *map(words.percent, proportions)]


def _notes(runs: Sequence[Standing]) -> Iterator[str]:
    names = defaultdict(list)
    for run in runs:
        if run.reason:
            names[run.reason].append(run.name)
        if run.faults:
            names[f"its fine-tune failed ({', '.join(run.faults)})"].append(run.name)
        if run.added or run.removed:
            names[OWN_IMAGES].append(run.name)
        if run.stale:
            names[STALE].append(run.name)
    for note, subjects in names.items():
        yield f"{abridge(subjects)}: {note}."


def _choice(runs: Sequence[Standing]) -> str:
    recommended = next((run for run in runs if run.recommended), None)
    if recommended is None:
        if any(run.verdict == "a trade-off" for run in runs):
            return "No run is recommended: choose by what you can refer and miss."
        has_failed = len(runs) > 1 and any(run.faults for run in runs)
        return "No run is recommended, since the best one's fine-tune failed." * has_failed
    why = "no sound run has a lower NLL"
    if recommended.verdict == "better" and not recommended.difference:
        why = "it refers or misses less with the same model"
    elif any(run.added or run.removed for run in runs):
        why = "no sound run with as many images has a lower NLL"
    elif recommended.verdict == "cannot tell":
        why += ", although its lead over the baseline may be chance"
    text = _wrapped([f"Recommended: {recommended.name}, as {why}."])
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
    return draw_table(headers, escaped, numeric=[*FIGURES, TUNED, SECONDS], width=WIDTH)


def _escaped(text: str) -> str:
    """A terminal's codes, such as one that clears the screen, are shown and not obeyed."""
    return "".join(each if each.isprintable() else ascii(each).strip("'") for each in text)
