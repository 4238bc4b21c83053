"""The few lines that open the report and end a run, for a reader who knows no statistics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from calitune.core.callers import caller
from calitune.core.facts import Facts
from calitune.decisions.rules import RULES
from calitune.evaluation.intervals import FEWEST_UNITS
from calitune.evaluation.stored import Evaluation, Proportion, Shipped
from calitune.reporting import opening, words
from calitune.reporting.findings import NEGLIGIBLE, needing_action
from calitune.reporting.opening import Hundred
from calitune.reporting.steps import Step, next_steps

MOST_IMAGES = 100_000  # nobody labels more than this to settle a target
WIDEST = 0.5  # a wider interval, from few groups, is too rough to extrapolate from

Status = Literal[
    "shown", "likely", "doubtful", "missed", "no threshold", "no rows", "too few groups"
]
STATUSES: dict[Status, str] = {
    "shown": "is shown to hold",
    "likely": "is estimated to hold, and not yet shown",
    "doubtful": "is in doubt",
    "missed": "does not hold",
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
class Target:
    name: str
    status: Status
    wanted: float
    measured: Proportion
    headline: str
    evidence: str
    images_needed: int | None = None  # in all, to settle it; None where no number helps


@dataclass(frozen=True)
class Answer:
    name: str
    alarm: str  # what makes the rest doubtful, if anything does
    worst: Hundred | None
    hundred: Hundred
    remarks: list[str]
    targets: list[Target]  # those that the policy in use aims at
    steps: list[Step]
    more_to_do: int  # findings that call for an action and have no step


def answer_of(evaluation: Evaluation, findings: Sequence[Facts]) -> Answer:
    shipped = evaluation.leading
    names = ["accuracy", "max_missed"]
    names += ["sensitivity"] * RULES[shipped.rule].targets_sensitivity
    targets = [_target(evaluation, name) for name in names if name in shipped.targets]
    if targets[0].status == "too few groups":  # which holds for them all
        targets = targets[:1]
    # The worst of several classes often lies above a bound that holds on average.
    aims = [t for t in targets if t.name != "max_missed" or t.status == "missed"]
    aims = [] if shipped.is_loosened else aims
    needed = max((target.images_needed or 0 for target in aims), default=0)
    steps = next_steps(evaluation, findings, [target.status for target in aims], needed)
    unrelated = evaluation.unrelated
    has_relatives = unrelated and unrelated.related.rows > NEGLIGIBLE * shipped.images
    remarks = [
        f"That counts {shipped.unknown:,} images of unknown classes." * bool(shipped.unknown),
        opening.against_a_constant(evaluation),
        words.relatives(evaluation) if has_relatives else "",
        words.cost_of_the_limit(evaluation),
    ]
    with_step = [step.finding for step in steps]
    return Answer(
        name=caller().name,
        alarm=opening.alarm(shipped),
        worst=opening.of_worst_class(evaluation),
        hundred=opening.of_all_classes(shipped),
        remarks=list(filter(None, remarks)),
        targets=targets,
        steps=steps,
        more_to_do=sum(each not in with_step for each in needing_action(evaluation, findings)),
    )


def status(shipped: Shipped, name: str) -> Status:
    """A target's status. One that is met is "shown" if its whole interval is, else "likely"."""
    check = shipped.targets[name]
    if check.verdict == "met":
        assert check.measured.interval
        return "shown" if check.measured.interval[0] >= check.target else "likely"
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
    measured, aim = check.measured, f"target of {100 * check.target:g}% {name}"
    if name == "max_missed":
        aim = f"bound of {100 * (1 - check.target):.3g}% missed per class"
    elif shipped.labels:
        aim += ", counted label by label,"
    headline = f"The {aim} {STATUSES[found]}."
    if found in WITHOUT_EVIDENCE:
        return Target(name, found, check.target, measured, headline, WITHOUT_EVIDENCE[found])

    assert measured.interval is not None
    evidence, needed = _in_words(evaluation, name), None
    if found in ("likely", "doubtful"):
        growth, width = (
            growth_to_settle(measured, check.target),
            measured.interval[1] - measured.interval[0],
        )
        images, which = shipped.accuracy.rows, "like these"
        if name == "max_missed" and check.label is not None:
            images, which = measured.rows, f"of {evaluation.classes[check.label]!r}"
        if evaluation.grouped and width > WIDEST:
            evidence += " To settle it takes held-out images from more groups."
        elif images * (growth - 1) > MOST_IMAGES:
            evidence += " That is too close to the target for more images to settle it."
        else:
            more = _rounded_up(max(images * (growth - 1), 1))
            needed = images + more
            evidence += f" About {more:,} more held-out images {which} would settle it."
    return Target(name, found, check.target, measured, headline, evidence, needed)


def _in_words(evaluation: Evaluation, name: str) -> str:
    shipped = evaluation.leading
    check = shipped.targets[name]
    measured = words.as_misses(check.measured) if name == "max_missed" else check.measured
    what = f"{'yes-or-no answers' if shipped.labels else 'decisions'} were right"
    if name != "accuracy":
        label = (
            shipped.two_classes.positive
            if check.label is None and shipped.two_classes
            else check.label
        )
        assert label is not None
        weakest = ", the weakest," * (check.label is not None)
        fate = "missed" if name == "max_missed" else "found"
        what = f"images of {evaluation.classes[label]!r}{weakest} were {fate}"
    return (
        f"{measured.count:,} of {measured.rows:,} {what} ({words.percent(measured.value)}); the "
        f"true figure is probably from {words.span(measured.interval)}."
    )


def _rounded_up(number: float) -> int:
    """Round up to two significant figures."""
    unit = 10 ** max(math.floor(math.log10(number)) - 1, 0)
    return int(math.ceil(number / unit) * unit)
