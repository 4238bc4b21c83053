"""`calitune compare`, run in a project's folder."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from calitune.cli.options import AsJson
from calitune.core import progress


def compare(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[REV]...",
            help="Experiments, commits or `workspace`. By default, all experiments of HEAD.",
        ),
    ] = None,
    held_out: Annotated[
        bool, Option("--held-out", help="Show held-out figures too. They never rank the runs.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Set runs beside the current commit, with a verdict on each, and name the best."""
    from calitune.project.standings import compare_runs
    from calitune.project.standings_text import NO_EXPERIMENTS, standings_json, standings_text

    standings = compare_runs(Path.cwd(), names or [])
    advice = NO_EXPERIMENTS if not names and len(standings) == 1 else ""
    if as_json:
        progress.say(advice)
        print(standings_json(standings, held_out), end="")
    else:
        print(f"{standings_text(standings, held_out)}\n\n{advice}".rstrip())
