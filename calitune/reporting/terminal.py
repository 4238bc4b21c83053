"""Results as text for a terminal. What came from users stays as it is, and is never markup."""

import io
import textwrap
from collections.abc import Collection, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from calitune.core.callers import LogitsCaller, advising, caller
from calitune.core.errors import abridge
from calitune.core.facts import Facts
from calitune.evaluation.stored import Evaluation
from calitune.reporting import tables, words
from calitune.reporting.answer import answer_of
from calitune.reporting.findings import message_of, needing_action, ranked
from calitune.reporting.opening import of_worst_class
from calitune.reporting.tables import Row

MOSTLY = 0.8  # where a model decides fewer images, its user is shown other targets
CLASS_NAMES_WIDTH = 40  # characters
SCREEN_LINES, SCREEN_WIDTH = 24, 80


def details_text(evaluation: Evaluation, findings: Sequence[Facts]) -> str:
    """Targets, verdicts and findings. They are printed before the answer, and may scroll away."""
    overflow, _ = _last_screen(evaluation, findings)
    return _paragraphs(
        *_shipped(evaluation),
        _verdicts(evaluation),
        *overflow,
        _findings(evaluation, findings, caller().report),
    )


def closing_text(evaluation: Evaluation, findings: Sequence[Facts]) -> str:
    """The screen that a run ends with: the answer, below as many of the tables as fit."""
    return _paragraphs(*_last_screen(evaluation, findings)[1])


def _last_screen(evaluation: Evaluation, findings: Sequence[Facts]) -> tuple[list[str], list[str]]:
    """The tables that do not fit on the last screen, and the paragraphs that it has."""
    scores = _table(
        "Held out",
        [f"{words.name(regime)}, raw -> calibrated" for regime in evaluation.models],
        [
            Row(row.name, [(value, "") for value, _ in row.cells])
            for row in tables.brief_rows(evaluation)
        ],
    )
    own = next((each for each in evaluation.choices if each.is_in_use), None)
    lower = [each for each in evaluation.choices if own and each.target < own.target]
    choices = _choices(evaluation.replace(choices=lower)) if own and own.decided < MOSTLY else ""
    parts = [scores, choices, answer_text(evaluation, findings)]

    def fits(start: int) -> bool:
        lines = _paragraphs(*parts[start:]).splitlines()
        return sum(len(textwrap.wrap(line, SCREEN_WIDTH)) or 1 for line in lines) <= SCREEN_LINES

    start = next(filter(fits, (0, 1)), 2)
    return parts[:start], parts[start:]


def answer_text(evaluation: Evaluation, findings: Sequence[Facts]) -> str:
    answer, classes = answer_of(evaluation, findings), evaluation.classes
    kind = "labels" if evaluation.task_name == "multi" else "classes"
    names = abridge(classes, words.names_that_fit(classes, CLASS_NAMES_WIDTH))
    lines = [f"{answer.name}: {len(classes)} {kind} ({names})"]
    worst = answer.worst.sentence if answer.worst else ""
    lines += filter(None, [answer.alarm, worst, answer.hundred.sentence, *answer.remarks])
    first, *others = answer.targets
    lines += [f"{first.headline} {first.evidence}", *(target.headline for target in others)]
    for number, step in enumerate(answer.steps, 1):
        cause = f" ({step.finding.code})" if step.finding else ""
        lines += [f"{number}. {step.action}{cause}", f"   {step.command}"]
    if report := caller().report:
        lines.append(f"The report is {report}: open it in a browser.")
    return "\n".join(lines)


@advising(LogitsCaller())
def model_text(evaluation: Evaluation, findings: Sequence[Facts]) -> str:
    """One model's logits, as `calitune calibrate` shows them."""
    assessment = evaluation.regimes[evaluation.bundled]
    named = {"validation": assessment.val, "held out": assessment.test}
    splits = {name: split for name, split in named.items() if split}
    ((temperature, interval),) = tables.temperature_row([assessment]).cells
    if assessment.temperature_interval:
        interval = f"95% interval {interval}"
    parts = [
        f"Temperature: {temperature} ({interval})",
        _table(
            "Scores",
            [f"{name}, {split.rows:,} rows\nbefore -> after" for name, split in splits.items()],
            tables.score_rows(evaluation.task_name, list(splits.values())),
        ),
        tables.withheld(list(splits.values())),
    ]
    if assessment.test is None:
        flattered = "Validation chose the temperature, so these flatter it."
        return _paragraphs(
            *parts, f"{flattered} Add --test for a verdict.", _findings(evaluation, findings)
        )

    if evaluation.shipped and evaluation.shipped.labels:
        # Values alone, so that it fits a terminal; the JSON has their intervals.
        by_label = [
            Row(row.name, [(value, "") for value, _ in row.cells[:-1]])
            for row in tables.label_score_rows(evaluation)
        ]
        parts.append(_table("Held out", ["images", "AP", "AUROC", "NLL", "ECE"], by_label))
        return _paragraphs(
            *parts, *_shipped(evaluation), _verdicts(evaluation), _findings(evaluation, findings)
        )

    rows = []
    for title, members in tables.decision_rows([assessment]).items():
        rows += [Row(title, []), *(Row(f"  {row.name}", row.cells) for row in members)]
    positive = assessment.targets.positive_class
    return _paragraphs(
        *parts,
        _table("Decisions", ["held out\nbefore -> after"], rows),
        "" if positive is None else f"The positive class is {positive!r}.",
        worst.sentence if (worst := of_worst_class(evaluation)) else "",
        _choices(evaluation),
        _verdicts(evaluation),
        _findings(evaluation, findings),
    )


def side_by_side(title: str, columns: dict[str, dict[str, str]]) -> str:
    """A table of several versions' figures. `columns` has each version's, by its heading."""
    names = next(iter(columns.values()))
    rows = [[name, *(each[name] for each in columns.values())] for name in names]
    return f"{title}\n{draw_table(['', *columns], rows, numeric=columns)}"


def _choices(evaluation: Evaluation) -> str:
    rows = [
        [row.name, *(value for value, _ in row.cells)] for row in tables.choice_rows(evaluation)
    ]
    if not rows:
        return ""
    table = draw_table(tables.CHOICES, rows, numeric=["Decided"], width=200)  # commands stay whole
    return f"What other targets would do, on {words.validation(evaluation)}:\n{table}"


def _shipped(evaluation: Evaluation) -> list[str]:
    shipped = evaluation.shipped
    assert shipped is not None
    sentences = [
        words.which_model(evaluation),
        words.how_good(evaluation),
        words.relatives(evaluation),
    ]
    if shipped.labels:
        sentences.append(words.NO_SETS)
    if two := shipped.two_classes:
        sentences.append(
            f"For {evaluation.classes[two.positive]!r}, sensitivity is "
            f"{words.with_interval(two.sensitivity)} and specificity "
            f"{words.with_interval(two.specificity)}. {words.three_bands(evaluation)}".rstrip()
        )
    targets = _table("Targets", ["wanted", "held out", ""], tables.target_rows(evaluation))
    return ["\n".join(filter(None, sentences)), targets]


def _verdicts(evaluation: Evaluation) -> str:
    verdicts = [
        each
        for each in words.verdicts(evaluation)
        if each.regime == evaluation.bundled or not each.regime
    ]
    return "\n".join(f"{each.answer} {each.evidence}" for each in verdicts)


def _findings(evaluation: Evaluation, findings: Sequence[Facts], report: Path | None = None) -> str:
    """The findings that call for action, last. The others are listed only without a `report`."""
    actions = needing_action(evaluation, findings)
    lists = {
        "Findings that call for no action:": [
            f for f in ranked(findings) if f not in actions and not report
        ],
        "Findings that call for action:": actions,
    }
    lines = []
    for heading, members in lists.items():
        if members:
            lines += [heading, *(f"- {words.finding_title(f)}: {message_of(f)}" for f in members)]
    return "\n".join(lines) or (
        "No finding calls for action." if findings else "There are no findings."
    )


def _table(title: str, columns: Sequence[str], rows: Sequence[Row]) -> str:
    lines = []
    for row in rows:
        if len(row.cells) > len(columns):
            values = [value for value, _ in row.cells]
            cells = [f"{a} -> {b}" for a, b in zip(values[::2], values[1::2], strict=True)]
        else:
            cells = [f"{value} ({span})" if span else value for value, span in row.cells]
        lines.append([row.name, *cells])
    return draw_table([title, *columns], lines, numeric=columns)


def draw_table(
    headers: Sequence[str],
    rows: Sequence[Sequence[str]],
    numeric: Collection[str],
    width: int | None = None,
) -> str:
    """A table as plain text. Long cells are folded, and `numeric` columns align to the right.

    A table is as wide as the terminal, or it is set more tightly to keep within `width`.
    """
    table = Table(
        box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=width is not None
    )
    for header in headers:
        is_numeric = header in numeric
        table.add_column(Text(header), justify="right" if is_numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    drawn = io.StringIO()
    Console(file=drawn, width=width, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in drawn.getvalue().splitlines())


def _paragraphs(*parts: str) -> str:
    # Sentences are not wrapped: the terminal does that, and they stay whole in a log.
    return "\n\n".join(filter(None, parts))
