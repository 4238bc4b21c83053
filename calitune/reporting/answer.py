"""The few lines that open the report and end a run, for a reader who knows no statistics."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from calitune.core.callers import caller
from calitune.core.facts import Facts
from calitune.decisions.facts import SMALL
from calitune.decisions.rules import RULES
from calitune.evaluation.intervals import FEWEST_UNITS
from calitune.evaluation.stored import Evaluation, Proportion, Shipped
from calitune.reporting import words
from calitune.reporting.findings import kind_of, needing_action
from calitune.reporting.findings.kinds import MORE_SUBJECTS

MOST_STEPS = 2
LABEL_MORE = "Label more images"  # steps that start so are one piece of work
MOST_IMAGES = 100_000  # nobody labels more than this to settle a target
WIDEST = 0.5  # a wider interval, from few groups, is too rough to extrapolate from
LOWEST_TARGET = 60  # percent; a lower one is not worth suggesting

Status = Literal[
    "shown", "likely", "doubtful", "missed", "no threshold", "no rows", "too few groups"
]
STATUSES: dict[Status, str] = {
    "shown": "is shown to hold",
    "likely": "is likely to hold, but not yet shown",
    "doubtful": "is in doubt",
    "missed": "is missed",
    "no threshold": "is out of reach for now",
    "no rows": "cannot be judged",
    "too few groups": "cannot be judged",
}
WITHOUT_EVIDENCE = {
    "no threshold": "The validation images did not show when the model is that reliable.",
    "no rows": "No held-out image counts towards it.",
    "too few groups": f"The held-out images show fewer than {FEWEST_UNITS} subjects that are new "
    "to the model, which is too few groups to judge by. The figures may be far too good.",
}


@dataclass(frozen=True)
class Hundred:
    """What happens to 100 images like the held-out ones. The three add up to 100."""

    right: int
    wrong: int
    referred: int
    sentence: str


@dataclass(frozen=True)
class Target:
    status: Status
    wanted: float
    measured: Proportion
    headline: str
    evidence: str
    images_needed: int | None = None  # in all, to settle it; None where no number helps


@dataclass(frozen=True)
class Step:
    action: str
    command: str
    finding: Facts | None = None  # that calls for it


@dataclass(frozen=True)
class Answer:
    name: str
    hundred: Hundred
    relatives: str  # how the held-out images fare that have no relative in training, if some have
    targets: list[Target]  # those that the rule in use aims at
    steps: list[Step]
    more_to_do: int  # findings that call for an action and have no step


def answer_of(evaluation: Evaluation, findings: Sequence[Facts]) -> Answer:
    shipped = evaluation.leading
    targets = [_target(evaluation, "accuracy")]
    if RULES[shipped.rule].targets_sensitivity:
        targets.append(_target(evaluation, "sensitivity"))
    actions = needing_action(evaluation, findings)
    by_action: dict[str, Step] = {}
    for step in _steps(evaluation, targets, actions):
        action = LABEL_MORE if step.action.startswith(LABEL_MORE) else step.action
        by_action.setdefault(action, _naming_the_tool(step))
    steps = list(by_action.values())[:MOST_STEPS]
    more_to_do = len(actions) - sum(step.finding is not None for step in steps)
    return Answer(
        caller().name, _hundred(shipped), words.relatives(evaluation), targets, steps, more_to_do
    )


def _hundred(shipped: Shipped) -> Hundred:
    decided_images, images = shipped.decided_accuracy.rows, shipped.referred.rows
    if decided_images == 0:
        return Hundred(0, 0, 100, "Of 100 images, the model decides none: all go to a person.")
    mistakes = decided_images - shipped.decided_accuracy.count
    # Rounding never turns some images into none or all.
    decided = min(max(round(100 * decided_images / images), 1), 99 + (decided_images == images))
    wrong, referred = min(round(100 * mistakes / images), decided), 100 - decided

    how = "with a wrong label or a missing one" if shipped.labels else "wrongly"
    errors = f"about {wrong} of those {how}" if wrong else f"fewer than 1 of those {how}"
    if not mistakes:
        errors = "with no mistake so far"
    rest = {0: "none goes", 1: "1 goes"}.get(referred, f"{referred} go")
    sentence = f"Of 100 images, the model decides {decided}, {errors}, and {rest} to a person."
    return Hundred(decided - wrong, wrong, referred, sentence)


def _deciding(shipped: Shipped, name: str) -> list[Proportion]:
    """The proportions that must all reach a target: for multi-label, each label's sensitivity."""
    check = shipped.targets[name]
    if check.label is None or check.verdict != "met":
        return [check.measured]
    return [label.sensitivity for label in shipped.labels if label.sensitivity.rows]


def status(shipped: Shipped, name: str) -> Status:
    """A target's status. One that is met is "shown" if its whole interval is, else "likely"."""
    check = shipped.targets[name]
    if check.verdict == "met":
        lowest = min(each.interval[0] for each in _deciding(shipped, name) if each.interval)
        return "shown" if lowest >= check.target else "likely"
    return "doubtful" if check.verdict == "within noise" else check.verdict


def growth_to_settle(measured: Proportion, target: float) -> float:
    """How many times as many images would move the interval off `target`, at the same proportion.

    Wilson's interval ends at e where the independent rows number z² e (1 - e) / (p - e)². The
    ratio of that for the target and for today's end also holds where images come in groups.
    """
    value, interval = measured.value, measured.interval
    assert value is not None and interval is not None

    def rows_to_end_at(end: float) -> float:
        return end * (1 - end) / (value - end) ** 2 if end != value else math.inf

    # The end that is nearer to 0 or 1 may have the Poisson correction, and is then not Wilson's.
    return rows_to_end_at(target) / rows_to_end_at(interval[0 if value >= 0.5 else 1])


def _target(evaluation: Evaluation, name: str) -> Target:
    shipped = evaluation.leading
    check, found = shipped.targets[name], status(shipped, name)
    figure = f"{name}, counted label by label," if shipped.labels else name
    headline = f"The target of {100 * check.target:g}% {figure} {STATUSES[found]}."
    if found in WITHOUT_EVIDENCE:
        return Target(found, check.target, check.measured, headline, WITHOUT_EVIDENCE[found])

    evidence = (
        f"{_in_words(evaluation, name)}; the true figure is probably from "
        f"{words.span(check.measured.interval)}."
    )
    needed = None
    if found in ("likely", "doubtful"):
        images, deciding = shipped.accuracy.rows, _deciding(shipped, name)
        growth = max(growth_to_settle(each, check.target) for each in deciding)
        width = max(each.interval[1] - each.interval[0] for each in deciding if each.interval)
        if evaluation.grouped and width > WIDEST:
            evidence += " To settle it takes held-out images from more groups."
        elif images * (growth - 1) > MOST_IMAGES:
            evidence += " That is too close to the target for more images to settle it."
        else:
            more = _rounded_up(max(images * (growth - 1), 1))
            needed = images + more
            evidence += f" About {more:,} more held-out images like these would settle it."
    return Target(found, check.target, check.measured, headline, evidence, needed)


def _in_words(evaluation: Evaluation, name: str) -> str:
    shipped = evaluation.leading
    check = shipped.targets[name]
    measured = check.measured
    counts = f"{measured.count:,} of {measured.rows:,}"
    percent = words.percent(measured.value)
    if name == "accuracy":
        unit = "yes-or-no answers" if shipped.labels else "decisions"
        return f"{counts} {unit} were right ({percent})"
    label = shipped.two_classes.positive if shipped.two_classes else check.label
    assert label is not None
    weakest = ", the weakest label," if shipped.labels else ""
    return f"{counts} images of {evaluation.classes[label]!r}{weakest} were found ({percent})"


def _rounded_up(number: float) -> int:
    """Round up to two significant figures."""
    unit = 10 ** max(math.floor(math.log10(number)) - 1, 0)
    return int(math.ceil(number / unit) * unit)


def _steps(
    evaluation: Evaluation, targets: Sequence[Target], actions: Sequence[Facts]
) -> Iterator[Step]:
    """The candidate next steps, the most urgent first."""
    you, shipped = caller(), evaluation.leading
    if any(finding.code == "unknown_classes" for finding in actions):
        # They explain the drift, and recalibrating would not teach the model a class.
        actions = [finding for finding in actions if finding.code != "unfamiliar_images"]
    if any(target.status == "too few groups" for target in targets):
        yield Step(MORE_SUBJECTS, you.run_again())
    urgent = [f for f in actions if kind_of(f).severity == "urgent"]
    for finding in urgent:
        yield _step_for(finding, shipped)
        if finding.code == "referral_unsupported" and (lower := _supported_target(evaluation)):
            action = f"Accept a target of {lower}%, which these images do support."
            yield Step(action, you.run_again({"decision.target_accuracy": lower / 100}))

    needed = max(target.images_needed or 0 for target in targets)
    if needed:
        aim = f"about {needed:,} are held out" if you.trains else f"there are about {needed:,}"
        yield Step(f"Label more images, until {aim}, and run again.", you.run_again())
    for finding in actions[len(urgent) :]:
        if not (needed and finding.code == "small_validation"):  # which asks for the same
            yield _step_for(finding, shipped)

    statuses = {target.status for target in targets}
    if statuses <= {"shown", "likely"}:
        verb = "Use" if statuses == {"shown"} and not urgent else "Try"
        yield Step(f"{verb} the model on a folder of new images.", you.predict())
    elif not actions and not needed:
        yield Step("Label more images, and run again.", you.run_again())


def _naming_the_tool(step: Step) -> Step:
    if not (caller().has_dvc and step.action.startswith(LABEL_MORE)):
        return step
    return replace(step, action=step.action.replace(LABEL_MORE, f"{LABEL_MORE} (`calitune label`)"))


def _step_for(finding: Facts, shipped: Shipped) -> Step:
    you, kind = caller(), kind_of(finding)
    if advice := getattr(finding, "advice", None):
        return Step(kind.step or "Train again with other settings.", you.run_again(advice), finding)
    if kind.step and (you.trains or finding.code == "unknown_classes"):
        return Step(kind.step, you.run_again(), finding)
    if not you.trains and kind.recalibrating_helps:
        action = "Recalibrate the model on these images."
        if shipped.accuracy.rows < SMALL:  # from very few, it would refer every image
            action = f"Label more images, until there are {SMALL}, and recalibrate the model."
        return Step(action, you.refit(), finding)
    return Step("Look into this finding, and run again.", you.run_again(), finding)


def _supported_target(evaluation: Evaluation) -> int | None:
    """A lower target accuracy, in percent, that validation supports even without referral."""
    model = evaluation.regimes[evaluation.bundled]
    interval = model.val and model.val.intervals.get("accuracy")
    if not interval or not RULES[model.targets.rule].picks_most_probable:
        return None
    target = math.floor(100 * interval[0])
    return target if LOWEST_TARGET <= target < 100 * model.targets.target_accuracy else None
