"""The few lines that open the report and end a run, for a reader who knows no statistics."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from calitune.core import paths
from calitune.core.callers import caller
from calitune.core.facts import Facts
from calitune.decisions.facts import SMALL
from calitune.decisions.rules import RULES
from calitune.evaluation.intervals import FEWEST_UNITS
from calitune.evaluation.stored import Evaluation, Proportion, Shipped
from calitune.reporting import words
from calitune.reporting.findings import kind_of, needing_action
from calitune.reporting.findings.kinds import MORE_SUBJECTS
from calitune.reporting.opening import Hundred, against_a_constant, of_all_classes, of_worst_class

MOST_STEPS = 2
LABEL_MORE = "Label more images"  # steps that start so are one piece of work
MOST_IMAGES = 100_000  # nobody labels more than this to settle a target
WIDEST = 0.5  # a wider interval, from few groups, is too rough to extrapolate from
MOSTLY_UNFAMILIAR = 0.25  # of the images
ADVISED = {  # in place of a finding's usual step, where it has settings to try
    "errors_escape_referral": "Bound the misses of each class.",
    "class_never_predicted": "Give rare classes more weight.",
}

Status = Literal[
    "shown", "likely", "doubtful", "missed", "no threshold", "no rows", "too few groups"
]
STATUSES: dict[Status, str] = {
    "shown": "is shown to hold",
    "likely": "is estimated to hold, and not yet shown",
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
class Target:
    name: str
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
    actions = needing_action(evaluation, findings)
    by_action: dict[str, Step] = {}
    for step in _steps(evaluation, targets, actions):
        action = LABEL_MORE if step.action.startswith(LABEL_MORE) else step.action
        by_action.setdefault(action, _saying_where(step))
    steps = list(by_action.values())[:MOST_STEPS]
    remarks = [
        words.relatives(evaluation),
        f"That counts {shipped.unknown:,} images of unknown classes." * bool(shipped.unknown),
        against_a_constant(evaluation),
        words.three_bands(evaluation),
        words.cost_of_the_limit(evaluation),
    ]
    return Answer(
        name=caller().name,
        alarm=_alarm(shipped),
        worst=of_worst_class(evaluation),
        hundred=of_all_classes(shipped),
        remarks=list(filter(None, remarks)),
        targets=targets,
        steps=steps,
        more_to_do=len(actions) - sum(step.finding is not None for step in steps),
    )


def _alarm(shipped: Shipped) -> str:
    if not shipped.unfamiliar or (shipped.unfamiliar.value or 0) < MOSTLY_UNFAMILIAR:
        return ""
    return (
        f"{shipped.unfamiliar.count:,} of these {shipped.unfamiliar.rows:,} images are unlike "
        "those that the model learnt from, so it refers them as unfamiliar."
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
    measured, aim = check.measured, f"{100 * check.target:g}% {name}"
    if name == "max_missed":
        aim = f"missing at most {100 * (1 - check.target):.3g}% of a class"
    elif shipped.labels:
        aim += ", counted label by label,"
    headline = f"The target of {aim} {STATUSES[found]}."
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


def _steps(
    evaluation: Evaluation, targets: Sequence[Target], actions: Sequence[Facts]
) -> Iterator[Step]:
    """The candidate next steps, the most urgent first."""
    you, codes = caller(), {finding.code for finding in actions}
    if "unknown_classes" in codes:
        # They explain the drift, and recalibrating would not teach the model a class.
        actions = [finding for finding in actions if finding.code != "unfamiliar_images"]
    elif _alarm(evaluation.leading) and "unfamiliar_images" in codes:
        # More of such images would be referred too.
        yield from (_step_for(f, evaluation) for f in actions if f.code == "unfamiliar_images")
        return
    if any(target.status == "too few groups" for target in targets):
        yield Step(MORE_SUBJECTS, you.run_again())
    # A change of settings is quicker to try than more labels are to get.
    first = [f for f in actions if kind_of(f).severity == "urgent" or getattr(f, "advice", None)]
    yield from (_step_for(finding, evaluation) for finding in first)

    needed = max(target.images_needed or 0 for target in targets if target.name != "max_missed")
    statuses = {target.status for target in targets}
    if needed:
        aim = f"about {needed:,} are held out" if you.trains else f"there are about {needed:,}"
        times = f", {needed / evaluation.leading.accuracy.rows:.2g} times as many as now"
        yield Step(f"{LABEL_MORE}, until {aim}{times}, and run again.", you.run_again())
    if statuses <= {"shown", "likely"} and not first:
        verb = "Use" if statuses == {"shown"} else "Try"
        yield Step(f"{verb} the model on a folder of new images.", you.predict())
    yield from (_step_for(finding, evaluation) for finding in actions if finding not in first)
    if not actions and not needed and not statuses <= {"shown", "likely"}:
        yield Step(f"{LABEL_MORE}, and run again.", you.run_again())


def _saying_where(step: Step) -> Step:
    if not (caller().has_dvc and step.action.startswith(LABEL_MORE)):
        return step
    where = f"Add them to your images, or put them in {paths.UNLABELLED} for `calitune label`."
    return replace(step, action=f"{step.action} {where}")


def _step_for(finding: Facts, evaluation: Evaluation) -> Step:
    you, kind = caller(), kind_of(finding)
    if advice := getattr(finding, "advice", None):
        return Step(ADVISED.get(finding.code) or str(kind.step), you.run_again(advice), finding)
    if kind.step and (you.trains or finding.code == "unknown_classes"):
        return Step(kind.step, you.run_again(), finding)
    if not you.trains and kind.recalibrating_helps and not evaluation.is_recalibrated:
        action = "Recalibrate the model on these images."
        if evaluation.leading.accuracy.rows < SMALL:  # from very few, the thresholds are rough
            action = f"Recalibrate the model on these images or, better, on {SMALL} or more."
        return Step(action, you.refit(), finding)
    if not you.trains and kind.recalibrating_helps:
        action = "Recalibrating was not enough. Train a model on images like these."
        return Step(action, you.train(), finding)
    return Step("Look into this finding, and run again.", you.run_again(), finding)
