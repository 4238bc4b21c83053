"""Figures as plain words, the same in the terminal and in the report."""

from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from calitune.checks.stored import Suspect
from calitune.core.facts import Facts
from calitune.core.task import JOINER, MAIN_SCORE
from calitune.decisions.rules import RULES
from calitune.evaluation.stored import OUTSIDE, Evaluation, HeldOut, Proportion

MISSING = "–"
NO_SETS = "Prediction sets and their coverage do not apply to a multi-label task."
NOT_SIGNIFICANT = " The difference is not statistically significant."

MOST_LABELS = 50  # whose worst errors the report shows as pictures

Style = Callable[[float | None], str]


def name(regime: str) -> str:
    return "fine-tune" if regime == "finetune" else regime


def percent(proportion: float | None) -> str:
    return MISSING if proportion is None else f"{100 * proportion:.1f}%"


def number(value: float | None) -> str:
    return MISSING if value is None else f"{value:.3f}"


def span(interval: Sequence[float | None] | None, style: Style = percent) -> str:
    if interval is None:
        return ""
    low, high = interval
    return f"{style(low)} or more" if high is None else f"{style(low)} to {style(high)}"


def with_interval(proportion: Proportion) -> str:
    return percent(proportion.value) + (
        f" ({span(proportion.interval)})" if proportion.interval else ""
    )


def names_that_fit(names: Sequence[str], characters: int) -> int:
    """How many of the first names fit in so many characters; at least one."""
    return max(bisect(list(accumulate(len(each) + 2 for each in names)), characters), 1)


def validation(evaluation: Evaluation) -> str:
    return f"{evaluation.folds}-fold cross-validation" if evaluation.folds else "validation"


def which_model(evaluation: Evaluation) -> str:
    """Which regime was bundled, and why. Empty for a model from outside a pipeline."""
    bundled = evaluation.bundled
    if bundled == OUTSIDE:
        return ""
    holds = f"The bundle holds the {name(bundled)}"
    if len(evaluation.models) == 1:
        return f"{holds}. Nothing was fine-tuned." if evaluation.same_as else f"{holds}."
    losses = {r: each.val.nll_after for r, each in evaluation.models.items() if each.val}
    figures = " and ".join(f"{nll:.3f} for the {name(regime)}" for regime, nll in losses.items())
    return f"{why_it_ships(evaluation)} Calibrated NLL there is {figures}."


def why_it_ships(evaluation: Evaluation) -> str:
    if evaluation.bundled == "finetune":
        return (
            f"The fine-tune is in use, since {validation(evaluation)} does not show it to be worse."
        )
    return f"The probe is in use, since {validation(evaluation)} shows the fine-tune to be worse."


def how_good(evaluation: Evaluation) -> str:
    """The rule, and what `predict` would do with the held-out images."""
    shipped = evaluation.shipped
    assert shipped is not None
    rule = RULES[shipped.rule]
    images = f"{with_interval(shipped.accuracy)} of {shipped.accuracy.rows:,} held-out images"
    right = f"{rule.sentence} The model is right on {images}"
    on_the_rest = "is right"
    if evaluation.task_name == "multi":
        on_the_rest = "gets every label right"
        right = f"{rule.multi_label_sentence} The model gets every label right on {images}"
    if shipped.decided_accuracy.rows == 0:
        return f"{right}, and refers every one to a person."
    if shipped.referred.count == 0:
        return f"{right}, and refers none to a person."
    return (
        f"{right}. It refers {percent(shipped.referred.value)} to a person, and {on_the_rest} on "
        f"{with_interval(shipped.decided_accuracy)} of the rest."
    )


def as_misses(kept: Proportion) -> Proportion:
    """The complement of a proportion that has rows."""
    assert kept.value is not None and kept.interval is not None
    interval = 1 - kept.interval[1], 1 - kept.interval[0]
    return kept.replace(count=kept.rows - kept.count, value=1 - kept.value, interval=interval)


def three_bands(evaluation: Evaluation) -> str:
    """Of two classes: where an image passes, is referred, or is flagged."""
    two = evaluation.leading.two_classes
    if not (two and two.band):
        return ""
    low, high = two.band
    positive, negative = (evaluation.classes[k] for k in (two.positive, 1 - two.positive))
    return (
        f"An image passes as {negative!r} where the probability of {positive!r} is under "
        f"{low:.3g}, is decided as {positive!r} from {high:.3g}, and goes to a person in between."
    )


def cost_of_the_limit(evaluation: Evaluation) -> str:
    """What decision.max_referred costs in misses, where it overrules the targets."""
    if not evaluation.leading.is_loosened:
        return ""
    said = "decision.max_referred overrules the targets."
    if own := next((each for each in evaluation.choices if each.is_in_use), None):
        free = next(each for each in evaluation.choices if each.target == own.target)
        said += (
            f" On {validation(evaluation)} it lowers the referrals from "
            f"{percent(1 - free.decided)} to {percent(1 - own.decided)}, and the most missed of a "
            f"class goes from {percent(free.missed)} to {percent(own.missed)}."
        )
    return said


def relatives(evaluation: Evaluation) -> str:
    """How many held-out images have a relative in training, and how the others fare."""
    if not (found := evaluation.unrelated):
        return ""
    assert evaluation.shipped is not None
    said = (
        f"{found.related.rows:,} of the {evaluation.shipped.accuracy.rows:,} held-out images "
        f"{'has' if found.related.rows == 1 else 'have'} a relative among the "
        "images that trained or calibrated the model"
    )
    if not found.shipped:
        return f"{said}, so they do not show how it does on new subjects."
    said += (
        f". It is right on {percent(found.related.value)} of those, and on "
        f"{with_interval(found.shipped.accuracy)} of the other {found.shipped.accuracy.rows:,}."
    )
    lead = " That is significantly worse, so this answer rests on the others alone."
    return said + lead * found.is_worse


@dataclass(frozen=True)
class Verdict:
    verdict: str
    answer: str
    evidence: str
    regime: str | None = None  # whose calibration it judges


def verdicts(evaluation: Evaluation) -> list[Verdict]:
    """Whether fine-tuning helped, if there was any, and whether calibration helped each model."""
    held_out = {regime: each.test for regime, each in evaluation.models.items() if each.test}
    calibration = [_calibration_verdict(held_out[r], r) for r in reversed(held_out)]
    return [*_finetune_verdict(evaluation), *calibration]


def _finetune_verdict(evaluation: Evaluation) -> list[Verdict]:
    comparison = evaluation.finetune_verdict
    if comparison is None or len(evaluation.models) == 1:
        return []
    (old_regime, old), *_, (new_regime, new) = evaluation.regimes.items()
    assert old.test is not None and new.test is not None
    the_old = f"the {name(old_regime)}"
    below = f"{name(new_regime)} is below {the_old}"
    method = "fine-tuning" if new_regime == "finetune" else f"the {new_regime}"
    answer = {
        "better": f"{method.capitalize()} beat {the_old}.",
        "worse": f"The {below}.",
        "cannot tell": f"The held-out images do not show whether {method} beat {the_old}.",
    }[comparison.verdict]
    score = MAIN_SCORE[evaluation.task_name]
    evidence = (
        f"Held-out {score} went from {percent(old.test.main_score)} to "
        f"{percent(new.test.main_score)}: {100 * comparison.difference:+.1f} points"
        f"{_bracket(comparison.interval, 100, 1)}."
    )
    if comparison.verdict == "cannot tell":
        evidence += NOT_SIGNIFICANT
    if old.val and new.val and (new.val.main_score or 0) < (old.val.main_score or 0):
        evidence += (
            f" On {validation(evaluation)} the {below}: "
            f"{percent(new.val.main_score)} against {percent(old.val.main_score)}."
        )
    return [Verdict(comparison.verdict, answer, evidence)]


def _calibration_verdict(test: HeldOut, regime: str) -> Verdict:
    comparison, model = test.calibration_verdict, name(regime)
    answer = {
        "better": f"Calibration helped the {model}.",
        "worse": f"Calibration hurt the {model}.",
        "cannot tell": f"The held-out images do not show whether calibration helped the {model}.",
    }[comparison.verdict]
    evidence = (
        f"Held-out NLL went from {test.nll_before:.4f} to {test.nll_after:.4f}: "
        f"{comparison.difference:+.4f}{_bracket(comparison.interval, 1, 4)}."
    )
    if comparison.verdict == "cannot tell":
        evidence += NOT_SIGNIFICANT
    return Verdict(comparison.verdict, answer, evidence, regime)


def _bracket(interval: tuple[float, float] | None, scale: int, decimals: int) -> str:
    if interval is None:
        return ""
    low, high = (f"{scale * end:+z.{decimals}f}" for end in interval)
    return f" (95% interval {low} to {high})"


def label_changes(suspect: Suspect) -> dict[str, str]:
    """The labels that the audit would add to a multi-label image, and those it would remove."""
    given, suggested = ({*text.split(JOINER)} - {""} for text in (suspect.label, suspect.suggested))
    changes = {"Perhaps add": suggested - given, "Perhaps remove": given - suggested}
    return {change: ", ".join(sorted(names)) for change, names in changes.items() if names}


def finding_title(finding: Facts) -> str:
    return finding.code + (f" ({name(finding.regime)})" if finding.regime else "")
