"""From the facts that stages store to findings that a person reads, in order of severity.

Each code's severity, wording and next step stand together, in `urgent.py`, `warning.py` or
`information.py`. No stage that trains depends on them, so rewording a finding retrains nothing.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from calitune.core.facts import Facts, Worded
from calitune.dataset.facts import NearDuplicates
from calitune.decisions.facts import TargetsEstimated
from calitune.decisions.rules import RULES
from calitune.evaluation.facts import TargetMissed, UnfamiliarImages
from calitune.evaluation.stored import Evaluation
from calitune.reporting.findings import information, urgent, warning  # noqa: F401, they register
from calitune.reporting.findings.kinds import REGISTERED, RETRAIN, Kind
from calitune.reporting.findings.phrases import without_names

NEGLIGIBLE = 0.02  # of the images that are judged
SEVERITIES = ("urgent", "warning", "information")
KINDS = dict(sorted(REGISTERED.items(), key=lambda item: SEVERITIES.index(item[1].severity)))
UNKNOWN = Kind("warning", "", lambda found: found.message, step=None, recalibrating_helps=False)


@dataclass(frozen=True)
class Finding:
    """As metrics/findings.json and the result of `fit` have it."""

    code: str
    regime: str | None  # None when it concerns the data, not a model
    message: str


def kind_of(found: Facts) -> Kind:
    """A `Worded` finding from a bundle may have a code that is not registered."""
    return KINDS.get(found.code, UNKNOWN)


def message_of(found: Facts) -> str:
    return found.message if isinstance(found, Worded) else KINDS[found.code].wording(found)


def worded(findings: Iterable[Facts]) -> list[Finding]:
    return [Finding(found.code, found.regime, message_of(found)) for found in findings]


def for_git(findings: Iterable[Facts]) -> list[Finding]:
    """With counts in place of the names of files and groups."""
    with without_names():
        return worded(findings)


def as_lines(findings: Iterable[Facts]) -> str:
    return "\n".join(f"{found.code}: {message_of(found)}" for found in findings)


def ranked(findings: Iterable[Facts]) -> list[Facts]:
    """The most severe first, and unknown codes last."""
    return sorted(findings, key=lambda finding: [*KINDS.values(), UNKNOWN].index(kind_of(finding)))


def needing_action(evaluation: Evaluation, findings: Iterable[Facts]) -> list[Facts]:
    """The findings that bear on the bundled model and that a person can act on, ranked."""
    assessment = evaluation.regimes[evaluation.bundled]
    idle = {code for code, kind in KINDS.items() if kind.severity == "information"}
    if not (assessment.test and assessment.test.calibration_verdict.verdict == "worse"):
        idle.add("calibration_hurt")
    if not RULES[assessment.targets.rule].targets_sensitivity:
        idle |= {"sensitivity_unsupported", "sensitivity_assumed"}
    if assessment.val is None:  # at a site, whose own images judge the bundle's thresholds
        idle |= {"sensitivity_unsupported", "sensitivity_assumed", "targets_estimated"}
    unused = set(evaluation.regimes) - {evaluation.bundled}
    # A fine-tune that went wrong calls for action, although the probe ships in its place.
    acute = (
        f
        for f in findings
        if f.code not in idle and (f.regime not in unused or kind_of(f).step == RETRAIN)
    )
    return ranked(found for found in acute if not _is_negligible(found, evaluation))


def _is_negligible(found: Facts, evaluation: Evaluation) -> bool:
    """Whether it concerns too few images or a rule not in use, or held-out images dispel it."""
    accuracy = evaluation.leading.targets["accuracy"] if evaluation.shipped else None
    is_met = accuracy is not None and accuracy.verdict == "met"
    match found:
        case UnfamiliarImages():
            return found.drift.test == "ranks" and is_met
        case TargetsEstimated() if accuracy and accuracy.measured.interval:
            return accuracy.measured.interval[0] >= accuracy.target and not found.more_by_class
        case TargetMissed():
            return found.is_rule_unused and found.missed.keys() <= {"sensitivity"}
        case NearDuplicates():
            return found.judged <= NEGLIGIBLE * found.total
    return False
