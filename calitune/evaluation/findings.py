"""Findings from held-out data. They only tell: nothing is chosen again because of them."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from calitune.calibration import proportions
from calitune.calibration.findings import is_small, size_in_words
from calitune.calibration.rules import RULES, Sensitivity
from calitune.core.callers import caller
from calitune.core.errors import abridge
from calitune.core.outputs import Outputs
from calitune.core.records import Finding
from calitune.evaluation.stored import Assessment, Comparison, HeldOut, Proportion, Shipped

USELESS_SPECIFICITY = 0.2  # below this, a rule reaches its sensitivity by flagging nearly all
ESCAPE_MARGIN = 2  # a class may escape this many times the errors that the target allows overall
TARGETS = {
    "accuracy": "accuracy on images that are not referred",
    "coverage": "coverage of the prediction sets",
    "sensitivity": "sensitivity under the sensitivity rule",
}
FEWEST_MISSED = 5  # even a model that finds half of a class often misses all of fewer images
RARE = 2  # a class is rare where the commonest has this many times its images


def merged(earlier: Iterable[Finding], new: Iterable[Finding]) -> list[Finding]:
    """Earlier stages' findings, then the new ones whose code and regime are not there yet."""
    findings = list(earlier)
    for finding in new:
        if not any((f.code, f.regime) == (finding.code, finding.regime) for f in findings):
            findings.append(finding)
    return findings


def about_size(test: Outputs) -> Iterator[Finding]:
    if is_small(test):
        yield Finding(
            "small_held_out",
            None,
            f"The held-out set has only {size_in_words(test)}, so the intervals are wide and only "
            "large differences can show.",
        )


def about_calibration(figures: HeldOut, regime: str | None) -> Iterator[Finding]:
    comparison = figures.calibration_verdict
    if comparison.difference > 1e-9:
        meaning = "which is not statistically significant and calls for no action."
        if comparison.verdict == "worse":
            meaning = (
                "which is statistically significant. The temperature stays, since held-out data "
                "only judges. The images that chose it may be too few, or unlike these."
            )
        yield Finding(
            "calibration_hurt",
            regime,
            f"Calibration raised held-out NLL from {figures.nll_before:.4f} to "
            f"{figures.nll_after:.4f}, {meaning}",
        )


def about_comparison(comparison: Comparison, regime: str) -> Iterator[Finding]:
    if comparison.verdict == "worse":
        yield Finding(
            "below_probe",
            regime,
            f"On held-out data the fine-tune is {-100 * comparison.difference:.1f} points below "
            "the probe, which is statistically significant. Suspect the learning rate or the "
            "BatchNorm policy.",
        )


def about_shipped(
    shipped: Shipped, assessment: Assessment, test: Outputs, regime: str | None
) -> Iterator[Finding]:
    splits = [split.per_class.rows for split in (assessment.val, assessment.test) if split]
    sizes = np.sum(splits, axis=0)
    messages = {
        "target_missed": _missed_targets(shipped, assessment, test.classes),
        "class_never_predicted": _never_predicted(shipped, assessment, sizes, test.classes),
        "errors_escape_referral": _escapes(shipped, sizes, test),
        "subgroup_gap": _gaps(shipped),
    }
    return (Finding(code, regime, message) for code, message in messages.items() if message)


def _in_words(proportion: Proportion) -> str:
    assert proportion.value is not None and proportion.interval is not None
    low, high = proportion.interval
    counts = f"{proportion.count:,} of {proportion.rows:,}"
    return f"{proportion.value:.1%} ({counts}; {low:.1%} to {high:.1%})"


def _missed_targets(shipped: Shipped, assessment: Assessment, classes: Sequence[str]) -> str:
    def scope(label: int | None) -> str:
        return "" if label is None else f", for the label {classes[label]!r},"

    sentences = [
        f"Held-out {TARGETS[name]}{scope(check.label)} is {_in_words(check.measured)}, "
        f"significantly below its target of {100 * check.target:g}%."
        for name, check in shipped.targets.items()
        if check.verdict == "missed"
    ]
    if sentences:
        sentences.append("The images that chose the thresholds are too few, or unlike these.")
    if (specificity := useless_specificity(assessment)) is not None:
        sentences.append(
            f"The rule for {100 * assessment.targets.target_sensitivity:g}% sensitivity has a "
            f"specificity of {specificity:.1%}: it calls nearly every image positive. That "
            "target needs a better model, or more positive images."
        )
    sensitivity = shipped.targets.get("sensitivity")
    fails = specificity is not None or (sensitivity and sensitivity.verdict == "missed")
    if fails and not RULES[shipped.rule].targets_sensitivity:
        sentences.append("The sensitivity rule is not in use, so its figures call for no action.")
    return " ".join(sentences)


def useless_specificity(assessment: Assessment) -> float | None:
    """That of the sensitivity rule, in use or not, if it calls nearly every image positive."""
    rule = assessment.test.after.rules.get(Sensitivity.details_key) if assessment.test else None
    is_useless = rule and rule.specificity is not None and rule.specificity < USELESS_SPECIFICITY
    return rule.specificity if rule and is_useless else None


def _other_rule(shipped: Shipped, sizes: np.ndarray, labels: Iterable[int]) -> str:
    """The balanced rule helps only classes that are rarer than others."""
    is_rare = any(RARE * sizes[label] <= sizes.max() for label in labels)
    if not is_rare or not RULES[shipped.rule].picks_most_probable:
        return ""
    balanced = caller().trying({"decision.rule": "balanced"})
    return f" The balanced rule favours rare classes: `{balanced}`."


def _never_predicted(
    shipped: Shipped, assessment: Assessment, sizes: np.ndarray, classes: Sequence[str]
) -> str:
    def missed(label: int) -> int:
        """Validation's images count too, if none of them got the label either."""
        is_never_given = assessment.val and assessment.val.per_class.precision[label] is None
        return sizes[label] if is_never_given else shipped.per_class.rows[label]

    never = {
        label: f"{classes[label]!r} ({rows:,} held out)"
        for label, rows in enumerate(shipped.per_class.rows)
        if rows and shipped.per_class.precision[label] is None and missed(label) >= FEWEST_MISSED
    }
    if not never:
        return ""
    advice = " Add training images of such a class." if caller().trains else ""
    advice += _other_rule(shipped, sizes, never)
    return f"The model gives no held-out image the label {abridge(never.values())}.{advice}"


def _escapes(shipped: Shipped, sizes: np.ndarray, test: Outputs) -> str:
    """Classes whose unreferred errors are significantly more than the target allows."""
    allowed = 1 - shipped.targets["accuracy"].target
    judged = sum(map(bool, shipped.per_class.rows)) or 1
    alpha = 2 * proportions.ALPHA / judged  # one side of each class
    groups, members, named = test.groups, test.task.one_hot(test.targets) == 1, {}
    counts = zip(shipped.outcomes.escaped, shipped.per_class.rows, strict=True)
    for label, (escaped, rows) in enumerate(counts):
        if escaped <= ESCAPE_MARGIN * allowed * rows:
            continue
        units = proportions.independent_units(proportions.among(groups, members[:, label]), rows)
        if proportions.wilson(escaped / rows, units, alpha)[0] > allowed:
            counted = f"{escaped:,} of {rows:,}, {escaped / rows:.0%}"
            named[label] = f"{test.classes[label]!r} ({counted})"
    if not named:
        return ""
    return (
        f"Many held-out images of {abridge(named.values())} do not get that label and are not "
        "referred. The accuracy target is an average over all images, and does not protect each "
        "class. A higher `decision.target_accuracy` refers more images."
        + _other_rule(shipped, sizes, named)
    )


def _gaps(shipped: Shipped) -> str:
    gaps = []
    for column in shipped.subgroups:
        for subgroup in filter(lambda each: each.gaps, column.subgroups):
            value = "a rare value" if subgroup.value is None else repr(subgroup.value)
            figures = (f"{name} is {_in_words(subgroup.figures[name])}" for name in subgroup.gaps)
            gaps.append(f"Where {column.name!r} is {value}, {' and '.join(figures)}.")
    if not gaps:
        return ""
    return (
        f"Some subgroups do significantly worse than other held-out images. {abridge(gaps, 5, ' ')}"
        " Another mix of classes can cause this too."
    )


def about_drift(drift: str | None, regime: str | None) -> Iterator[Finding]:
    """`drift` is from the test that `calitune predict` applies to a batch."""
    if drift:
        yield Finding("unfamiliar_images", regime, f"The held-out images have drifted: {drift}")
