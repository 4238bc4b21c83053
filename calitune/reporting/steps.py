"""What to do next: at most two steps, each with a command that works for whoever reads it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

from calitune.core import paths
from calitune.core.callers import caller
from calitune.core.facts import Facts
from calitune.core.records import Settings
from calitune.decisions.facts import FEWEST_AT_SITE, SMALL, SensitivityUnsupported, TargetsEstimated
from calitune.evaluation.facts import SmallHeldOut
from calitune.evaluation.stored import Evaluation
from calitune.reporting.findings import kind_of, kinds, needing_action
from calitune.reporting.opening import alarm

MOST_STEPS = 2
LABEL_MORE = "Label more images"  # steps that start so are one piece of work
ADVISED = {  # in place of a finding's usual step, where it has settings to try
    "errors_escape_referral": "Bound the misses of each class.",
    "class_never_predicted": "Give rare classes more weight.",
    "small_validation": "Cross-validate, so that the training images choose thresholds too.",
}


@dataclass(frozen=True)
class Step:
    action: str
    command: str
    finding: Facts | None = None  # that calls for it


def next_steps(
    evaluation: Evaluation, findings: Sequence[Facts], statuses: Collection[str], needed: int
) -> list[Step]:
    """`statuses` are those of the targets, and `needed` the held-out images that settle them."""
    by_action: dict[str, Step] = {}
    for step in _Adviser(evaluation, findings).candidates(set(statuses), needed):
        if not step.action.startswith(LABEL_MORE):
            by_action.setdefault(step.action, step)
            continue
        where = f" Add them to your images, or put them in {paths.UNLABELLED} for `calitune label`."
        action = step.action + where * caller().has_dvc
        by_action.setdefault(LABEL_MORE, replace(step, action=action))
    return list(by_action.values())[:MOST_STEPS]


@dataclass(frozen=True)
class _Adviser:
    evaluation: Evaluation
    findings: Sequence[Facts]

    def candidates(self, statuses: set[str], needed: int) -> Iterator[Step]:
        """The most urgent first."""
        you, actions = caller(), needing_action(self.evaluation, self.findings)
        by_code = {finding.code: finding for finding in actions}
        if unknown := by_code.get("unknown_classes"):
            # They explain the other faults, and `recalibrate` refuses them.
            yield Step(str(kind_of(unknown).step), you.train(), unknown)
            return
        if alarm(self.evaluation.leading) and "unfamiliar_images" in by_code:
            # More of such images would be referred too.
            yield self.step_for(by_code["unfamiliar_images"])
            return
        if "too few groups" in statuses:
            yield Step(kinds.MORE_SUBJECTS, you.run_again())
        urgent = [finding for finding in actions if kind_of(finding).severity == "urgent"]
        yield from map(self.step_for, urgent)
        # Other work is quicker to try than more labels are to get.
        steps = list(map(self.step_for, actions))
        yield from compress(steps, map(self.settings_for, actions))
        holds = statuses <= {"shown", "likely"}
        if statuses == {"shown"} and not urgent:
            yield Step("Use the model on a folder of new images.", you.predict())
        yield from (step for step in steps if not step.action.startswith(LABEL_MORE))

        yield from compress(steps, map(self.short_classes, actions))
        if needed:
            times = needed / self.evaluation.leading.accuracy.rows
            aim = f"about {times:.2g} times as many as now, so that {needed:,} are held out"
            aim = aim if you.trains else f"until there are about {needed:,}"
            yield Step(f"{LABEL_MORE}, {aim}.", you.run_again())
        if holds and statuses != {"shown"} and not urgent:
            yield Step("Try the model on a folder of new images.", you.predict())
        yield from steps
        if not (holds or urgent or needed):
            recalibrates = "missed" in statuses and not you.trains
            yield self.recalibrating() if recalibrates else Step(kinds.LABEL_MORE, you.run_again())

    def step_for(self, finding: Facts) -> Step:
        you, kind = caller(), kind_of(finding)
        settings = self.settings_for(finding)
        action = ADVISED.get(finding.code, kind.step) if settings else kind.step
        if not you.trains and kind.recalibrating_helps:
            step = self.recalibrating()
            if settings and self.can_recalibrate():
                step = Step(str(action), you.run_again(settings))
            return replace(step, finding=finding)
        if short := self.short_classes(finding):
            name = max(short, key=short.__getitem__)
            others = ", among other classes" * (len(short) > 1)
            action = f"{LABEL_MORE}, until validation has {short[name]:,} more of {name!r}{others}."
        action = action or "Look into this finding, and run again."
        return Step(action, you.run_again(settings), finding)

    def settings_for(self, finding: Facts) -> Settings:
        """The parameters to try. A fine-tune that only held-out images fault has none stored."""
        settings: Settings = getattr(finding, "advice", {})
        rate = self.evaluation.training.used.get("finetune.base_lr")
        if not settings and kind_of(finding).step == kinds.RETRAIN and isinstance(rate, float):
            return {"finetune.base_lr": float(f"{rate / 3:.1g}")}
        return settings

    def short_classes(self, finding: Facts) -> dict[str, int]:
        """The further images that some classes need, unless all classes do."""
        short = finding.more_by_class if isinstance(finding, TargetsEstimated) else {}
        if isinstance(finding, SensitivityUnsupported):
            short = {name: max(finding.needed - has, 1) for name, has in finding.classes.items()}
        return short if len(short) < len(self.evaluation.classes) else {}

    def recalibrating(self) -> Step:
        """For a user who has the bundle, and no project to train it in."""
        you, shipped = caller(), self.evaluation.leading
        if self.evaluation.is_recalibrated:
            action = (
                "The model was recalibrated already. If that was for this site, train one here."
            )
            return Step(action, you.train())
        if not self.can_recalibrate():
            return Step(f"{LABEL_MORE}, {SMALL} of all classes, and recalibrate.", you.refit())
        better = f" or, better, on {SMALL} or more" * (shipped.accuracy.rows < SMALL)
        return Step(f"Recalibrate the model on these images{better}.", you.refit())

    def can_recalibrate(self) -> bool:
        shipped = self.evaluation.leading
        small = (each.sample.units for each in self.findings if isinstance(each, SmallHeldOut))
        has_two_classes = bool(shipped.labels) or sum(map(bool, shipped.per_class.rows)) > 1
        return has_two_classes and next(small, shipped.accuracy.rows) >= FEWEST_AT_SITE
