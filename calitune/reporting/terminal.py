"""Results in the terminal. Text that came from users is printed as it is, never as markup."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from calitune.calibration.assessment import Assessment
from calitune.reporting import words
from calitune.reporting.results import Details
from calitune.reporting.words import Row, Verdict

COLOURS = {"better": "green", "worse": "red", "cannot tell": "yellow"}
SHOWN = ("accuracy", "balanced_accuracy", "nll", "ece", "ece_floor")


def print_run(details: Details, findings: list[dict[str, Any]]) -> None:
    regimes = details["regimes"]
    assessments = list(regimes.values())
    rows = words.score_rows([assessment["test"] for assessment in assessments], SHOWN)
    _print_table(
        f"Held out: {assessments[0]['test']['rows']:,} images",
        [words.NAMES[regime] for regime in regimes],
        [*rows, words.temperature_row(assessments)],
    )
    _print_conclusions(words.verdicts(details), findings)


def print_model(assessment: Assessment, findings: list[dict[str, Any]]) -> None:
    """One model, as `calitune calibrate` shows it."""
    names = {"val": "validation", "test": "held out"}
    splits = [split for split in names if split in assessment]
    ((temperature, interval),) = words.temperature_row([assessment]).cells
    _say(f"Temperature: {temperature}" + (f" (95% interval {interval})" if interval else ""))
    _print_table(
        "Scores",
        [f"{names[split]}, {assessment[split]['rows']:,} rows" for split in splits],
        words.score_rows([assessment[split] for split in splits]),
    )
    if "test" not in assessment:
        _say("Validation chose the temperature, so these flatter it. Add --test for a verdict.")
        _print_conclusions([], findings)
        return
    rows = []
    for title, members in words.decision_rows([assessment]).items():
        rows += [Row(title, []), *(Row(f"  {row.name}", row.cells) for row in members)]
    positive = assessment["targets"]["positive_class"]
    _print_table("Decisions", ["held out"], rows)
    if positive is not None:
        _say(f"The positive class is {positive!r}.")
    _print_conclusions([words.calibration_verdict(assessment, "model")], findings)


def _print_table(title: str, columns: Sequence[str], rows: Sequence[Row]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column(title, overflow="fold")
    for column in columns:
        table.add_column(f"{column}\nbefore -> after", justify="right", overflow="fold")
    for row in rows:
        if len(row.cells) > len(columns):
            values = [value for value, _ in row.cells]
            cells = [f"{a} -> {b}" for a, b in zip(values[::2], values[1::2], strict=True)]
        else:
            cells = [f"{value} ({span})" if span else value for value, span in row.cells]
        table.add_row(Text(row.name), *map(Text, cells))
    Console().print(table)


def _print_conclusions(verdicts: Sequence[Verdict], findings: list[dict[str, Any]]) -> None:
    for verdict in verdicts:
        _say((verdict.answer, f"bold {COLOURS[verdict.verdict]}"), " ", verdict.evidence)
    _say("\nFindings:" if findings else "\nNo findings.")
    for finding in findings:
        _say("- ", (words.finding_title(finding), "bold"), ": ", finding["message"])


def _say(*parts: str | tuple[str, str]) -> None:
    # The terminal does the wrapping, so that a sentence stays whole in a log.
    Console(soft_wrap=True).print(Text.assemble(*parts))
