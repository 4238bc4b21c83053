"""Findings from held-out data. They are only reported: nothing is refitted because of them."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from calitune import proportions
from calitune.core.facts import Facts
from calitune.core.outputs import Outputs
from calitune.core.records import Settings
from calitune.decisions.facts import SMALL, SensitivityUnsupported
from calitune.decisions.findings import sample_of
from calitune.decisions.params import DecisionParams
from calitune.decisions.rules import RULES, Sensitivity
from calitune.evaluation import facts
from calitune.evaluation.metrics import main_score
from calitune.evaluation.stored import Assessment, Comparison, HeldOut, Shipped
from calitune.familiarity.drift import Drift

USELESS_SPECIFICITY = 0.2  # below this, a rule reaches its sensitivity by flagging nearly all
ESCAPE_MARGIN = 2  # a class may escape this many times its bound, which holds only on average
USUAL_BOUND = 0.05
FEWEST_MISSED = 5  # even a model that finds half of a class often misses all of fewer images
RARE = 2  # a class is rare where the commonest has this many times its images


def merged(earlier: Iterable[Facts], new: Iterable[Facts]) -> list[Facts]:
    """Earlier stages' findings, then the new ones whose code and regime are not there yet."""
    findings = list(earlier)
    for finding in new:
        if not any((f.code, f.regime) == (finding.code, finding.regime) for f in findings):
            findings.append(finding)
    return findings


def about_size(test: Outputs) -> Iterator[Facts]:
    if (sample := sample_of(test, held_out=True)).units < SMALL:
        yield facts.SmallHeldOut(sample=sample)


def about_calibration(figures: HeldOut, regime: str | None) -> Iterator[Facts]:
    if figures.calibration_verdict.difference > 1e-9:
        yield facts.CalibrationHurt(
            regime=regime,
            nll_before=figures.nll_before,
            nll_after=figures.nll_after,
            is_significant=figures.calibration_verdict.verdict == "worse",
        )


def about_comparison(
    comparison: Comparison, probe: Outputs, tuned: Outputs, regime: str
) -> Iterator[Facts]:
    if comparison.verdict == "worse":
        scores = main_score(probe), main_score(tuned)
        yield facts.BelowProbe(
            regime=regime, split="test", task_name=tuned.task.name, scores=scores
        )


def about_shipped(
    shipped: Shipped,
    assessment: Assessment,
    test: Outputs,
    regime: str | None,
    earlier: Sequence[Facts],
) -> list[Facts]:
    # Too few positives in validation explain a useless sensitivity rule, and are already named.
    is_explained = assessment.val and any(isinstance(f, SensitivityUnsupported) for f in earlier)
    specificity = None if is_explained else useless_specificity(assessment)
    splits = [split.per_class.rows for split in (assessment.val, assessment.test) if split]
    sizes = np.sum(splits, axis=0)
    found = [
        *_missed_targets(shipped, assessment, test.classes, specificity),
        *_never_predicted(shipped, assessment, sizes, test.classes),
        *_escapes(shipped, assessment.targets, test),
        *_gaps(shipped),
    ]
    return [each.replace(regime=regime) for each in found]


def _missed_targets(
    shipped: Shipped, assessment: Assessment, classes: Sequence[str], specificity: float | None
) -> Iterator[Facts]:
    missed = {name: check for name, check in shipped.targets.items() if check.verdict == "missed"}
    missed.pop("max_missed", None)  # `_escapes` names the classes
    if shipped.is_loosened:  # the opening says so
        missed.pop("accuracy", None)
    if missed or specificity is not None:
        label = missed["sensitivity"].label if "sensitivity" in missed else None
        rule_fails = "sensitivity" in missed or specificity is not None
        yield facts.TargetMissed(
            missed=missed,
            weakest_label=None if label is None else classes[label],
            target_sensitivity=assessment.targets.target_sensitivity,
            useless_specificity=specificity,
            is_rule_unused=rule_fails and not RULES[shipped.rule].targets_sensitivity,
        )


def useless_specificity(assessment: Assessment) -> float | None:
    """The sensitivity rule's specificity, in use or not, if it flags nearly every image."""
    rule = assessment.test.after.rules.get(Sensitivity.details_key) if assessment.test else None
    is_useless = rule and rule.specificity is not None and rule.specificity < USELESS_SPECIFICITY
    return rule.specificity if rule and is_useless else None


def _balanced_rule_helps(shipped: Shipped, sizes: np.ndarray, labels: Iterable[int]) -> bool:
    """Whether one of these classes is rare, and the rule in use does not yet allow for that."""
    is_rare = any(RARE * sizes[label] <= sizes.max() for label in labels)
    return is_rare and RULES[shipped.rule].picks_most_probable


def _never_predicted(
    shipped: Shipped, assessment: Assessment, sizes: np.ndarray, classes: Sequence[str]
) -> Iterator[Facts]:
    def missed(label: int) -> int:
        """The class's missed images, validation's included if it was never predicted there."""
        is_never_given = assessment.val and assessment.val.per_class.precision[label] is None
        return sizes[label] if is_never_given else shipped.per_class.rows[label]

    never = {
        label: rows
        for label, rows in enumerate(shipped.per_class.rows)
        if rows and shipped.per_class.precision[label] is None and missed(label) >= FEWEST_MISSED
    }
    # The sensitivity rule starves the other class by itself, which `_missed_targets` says.
    if never and not (RULES[shipped.rule].targets_sensitivity and shipped.two_classes):
        yield facts.ClassNeverPredicted(
            rows={classes[label]: rows for label, rows in never.items()},
            advice={"decision.rule": "balanced"}
            if _balanced_rule_helps(shipped, sizes, never)
            else {},
        )


def _escapes(shipped: Shipped, decision: DecisionParams, test: Outputs) -> Iterator[Facts]:
    """Classes whose unreferred errors are significantly more than their bounds allow.

    A low target accuracy loosens the `auto` bound, which its user may not have meant.
    """
    if shipped.is_loosened:
        return
    bounds = decision.miss_bounds(test.classes)
    is_loose = decision.max_missed == "auto" and bounds[0] > USUAL_BOUND
    bounds = np.minimum(bounds, USUAL_BOUND) if is_loose else bounds
    judged = sum(map(bool, shipped.per_class.rows)) or 1
    alpha = 2 * proportions.ALPHA / judged  # one-sided, with Bonferroni's correction
    groups, members, named = test.groups, test.task.one_hot(test.targets) == 1, {}
    counts = zip(shipped.outcomes.escaped, shipped.per_class.rows, bounds, strict=True)
    for label, (escaped, rows, allowed) in enumerate(counts):
        if escaped > ESCAPE_MARGIN * allowed * rows:
            units = proportions.independent_units(
                proportions.among(groups, members[:, label]), rows
            )
            if proportions.wilson(escaped / rows, units, alpha)[0] > allowed:
                named[test.classes[label]] = escaped, rows
    if named:
        advice: Settings = {"decision.max_missed": USUAL_BOUND} if is_loose else {}
        yield facts.ErrorsEscapeReferral(counts=named, advice=advice)


def _gaps(shipped: Shipped) -> Iterator[Facts]:
    gaps = [
        facts.Gap(
            column=column.name,
            value=subgroup.value,
            figures={name: subgroup.figures[name] for name in subgroup.gaps},
        )
        for column in shipped.subgroups
        for subgroup in column.subgroups
        if subgroup.gaps
    ]
    if gaps:
        yield facts.SubgroupGap(gaps=gaps)


def about_drift(drift: Drift | None, regime: str | None) -> Iterator[Facts]:
    """`drift` is from the test that `calitune predict` applies to a batch."""
    if drift:
        yield facts.UnfamiliarImages(regime=regime, drift=drift)
