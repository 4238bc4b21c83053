"""The bundled model under its rule. Every label and referral here comes from `decide`."""

from typing import Literal

import numpy as np

from calitune.calibration.decisions import Decisions, decide
from calitune.evaluation import curves, scores
from calitune.evaluation.assessment import confident_mistakes, hits_under
from calitune.evaluation.bootstrap import Bootstrap
from calitune.evaluation.intervals import share
from calitune.evaluation.subgroups import by_subgroup
from calitune.params.calibration import CalibrationParams
from calitune.records.calibration import Calibration
from calitune.records.evaluation import ClassOutcomes, Share, Shipped, TargetCheck, TwoClasses
from calitune.records.outputs import Outputs

POSITIVE_BINS = 10  # at most; the positive class is often too rare to fill more


def measure_shipped(
    calibration: Calibration,
    test: Outputs,
    settings: CalibrationParams,
    unfamiliar: np.ndarray | None = None,
) -> Shipped:
    """`unfamiliar`, (N,) booleans, marks the rows that are referred whatever their confidence."""
    decisions = decide(calibration, test.task, test.logits)
    truth, groups, classes = test.targets, test.groups, len(test.classes)
    hits = decisions.labels == truth
    referred = decisions.unsure if unfamiliar is None else decisions.unsure | unfamiliar
    covered = decisions.sets[np.arange(len(test)), truth]
    decided_accuracy, coverage = share(hits, groups, of=~referred), share(covered, groups)

    wanted, thresholds = calibration.targets, calibration.thresholds
    targets = {
        "accuracy": _check(wanted.target_accuracy, thresholds.referral, decided_accuracy),
        "coverage": _check(wanted.coverage, thresholds.conformal, coverage),
    }
    two_classes = None
    if calibration.positive is not None:
        two_classes = _two_classes(calibration, decisions, test, settings.bins)
        # The target is the sensitivity rule's, whether or not that is the rule that ships.
        caught = hits_under("sensitivity", calibration, test)
        measured = share(caught, groups, of=truth == calibration.positive)
        targets["sensitivity"] = _check(wanted.target_sensitivity, thresholds.sensitivity, measured)

    def count(rows: np.ndarray) -> list[int]:
        return list(np.bincount(truth[rows], minlength=classes).tolist())

    recall = scores.mean_recall(truth, hits)
    bootstrap = Bootstrap(groups, len(test), settings.resamples, hits)
    return Shipped(
        rule=wanted.rule,
        accuracy=share(hits, groups),
        balanced_accuracy=recall.value,
        balanced_accuracy_interval=None if bootstrap.too_few else bootstrap.intervals([recall])[0],
        referred=share(referred, groups),
        unfamiliar=None if unfamiliar is None else share(unfamiliar, groups),
        decided_accuracy=decided_accuracy,
        coverage=coverage,
        set_size=decisions.sets.sum(axis=1).mean(),
        targets=targets,
        per_class=scores.per_class(truth, decisions.labels, classes),
        outcomes=ClassOutcomes(
            referred=count(referred), escaped=count(~hits & ~referred), covered=count(covered)
        ),
        confusion=scores.confusion(truth, decisions.labels),
        mistakes=confident_mistakes(truth, decisions.labels, decisions.confidence),
        two_classes=two_classes,
        subgroups=by_subgroup(test, hits, referred, calibration.positive),
    )


def _check(target: float, threshold: float | None, measured: Share) -> TargetCheck:
    verdict: Literal["met", "within noise", "missed", "no threshold", "no rows"]
    if threshold is None:
        verdict = "no threshold"
    elif measured.value is None or measured.interval is None:
        verdict = "no rows"
    elif measured.value >= target:
        verdict = "met"
    else:
        verdict = "missed" if measured.interval[1] < target else "within noise"
    return TargetCheck(target=target, measured=measured, verdict=verdict)


def _two_classes(
    calibration: Calibration, decisions: Decisions, test: Outputs, bins: int
) -> TwoClasses:
    positive, groups = calibration.positive, test.groups
    assert positive is not None
    is_positive, called = test.targets == positive, decisions.labels == positive
    hits = is_positive == called
    roc = precision_recall = average_precision = None
    if is_positive.any() and not is_positive.all():
        ranking = scores.log_odds(scores.Predictions.of(test, calibration).log_probabilities)
        ranked = curves.ranking_curves(ranking[:, positive], is_positive)
        roc, precision_recall, average_precision = ranked
    thresholds = {
        "most_probable": 0.5,
        "balanced": calibration.frequencies[positive] / sum(calibration.frequencies),
        "sensitivity": calibration.thresholds.sensitivity or 0.0,
    }
    probability = decisions.probabilities[:, positive]
    return TwoClasses(
        positive=positive,
        threshold=thresholds[calibration.targets.rule],
        sensitivity=share(hits, groups, of=is_positive),
        specificity=share(hits, groups, of=~is_positive),
        ppv=share(hits, groups, of=called),
        npv=share(hits, groups, of=~called),
        average_precision=average_precision,
        roc=roc,
        precision_recall=precision_recall,
        calibration=curves.reliability(probability, is_positive, min(bins, POSITIVE_BINS)),
    )
