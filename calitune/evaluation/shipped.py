"""The bundled model under its rule. Every label and referral here comes from `decide`."""

from typing import Literal

import numpy as np

from calitune.calibration import proportions
from calitune.calibration.decisions import Decisions, decide
from calitune.calibration.rules import Sensitivity
from calitune.calibration.stored import Calibration
from calitune.core.outputs import Outputs
from calitune.core.task import UNKNOWN, MultiLabel
from calitune.evaluation import forecasts, scores
from calitune.evaluation.assessment import confident_mistakes, hits_under, row_hits
from calitune.evaluation.by_label import label_figures
from calitune.evaluation.intervals import Bootstrap, beyond_both_noises, share
from calitune.evaluation.params import CalibrationParams
from calitune.evaluation.scores import Predictions
from calitune.evaluation.stored import ClassOutcomes, Share, Shipped, TargetCheck, TwoClasses
from calitune.evaluation.subgroups import by_subgroup

POSITIVE_BINS = 10  # at most; the positive class is often too rare to fill more


def measure_shipped(
    calibration: Calibration,
    test: Outputs,
    settings: CalibrationParams,
    unfamiliar: np.ndarray | None = None,
) -> Shipped:
    """`unfamiliar`, (N,) booleans, marks the rows that are referred whatever their confidence."""
    decisions = decide(calibration, test.task, test.logits)
    groups, hits = test.groups, row_hits(decisions.labels, test.targets)
    referred = decisions.unsure if unfamiliar is None else decisions.unsure | unfamiliar
    of_task = _several_labels if isinstance(test.task, MultiLabel) else _one_label

    # (N, K): the rows that have each class, and those of them that do not get it.
    members = scores.membership(test.targets, len(test.classes))
    missed = members & ~scores.membership(decisions.labels, len(test.classes))
    recall = scores.balanced_recall(test.targets, decisions.labels)
    bootstrap = Bootstrap(groups, len(test), settings.resamples, hits)
    figures = {
        "rule": calibration.decision.rule,
        "accuracy": share(hits, groups),
        "balanced_accuracy": recall.value,
        "balanced_accuracy_interval": None
        if bootstrap.too_few
        else bootstrap.intervals([recall])[0],
        "referred": share(referred, groups),
        "unfamiliar": None if unfamiliar is None else share(unfamiliar, groups),
        "decided_accuracy": share(hits, groups, of=~referred),
        "per_class": scores.per_class(test.targets, decisions.labels, len(test.classes)),
        "outcomes": ClassOutcomes(
            referred=members[referred].sum(axis=0).tolist(),
            escaped=missed[~referred].sum(axis=0).tolist(),
            covered=(members & decisions.sets).sum(axis=0).tolist(),
        ),
        "mistakes": confident_mistakes(test, decisions),
        "subgroups": by_subgroup(test, hits, referred, calibration.positive),
    }
    return Shipped.model_validate(
        figures | of_task(calibration, decisions, referred, test, settings)
    )


def with_noisy_sets(shipped: Shipped, val_units: int) -> Shipped:
    """Coverage is promised on average, so a miss that validation's own noise explains is none."""
    check = shipped.targets.get("coverage")
    if check is None or check.verdict != "missed":
        return shipped
    if beyond_both_noises(check.measured, check.target, val_units):
        return shipped
    targets = shipped.targets | {"coverage": check.replace(verdict="within noise")}
    return shipped.replace(targets=targets)


def _one_label(
    calibration: Calibration,
    decisions: Decisions,
    referred: np.ndarray,
    test: Outputs,
    settings: CalibrationParams,
) -> dict[str, object]:
    """The fields of `Shipped` that only this task has."""
    truth, groups = test.targets, test.groups
    wanted, thresholds = calibration.decision, calibration.thresholds
    decided_accuracy = share(decisions.labels == truth, groups, of=~referred)
    coverage = share(decisions.sets[np.arange(len(test)), truth], groups)
    targets = {
        "accuracy": _check(wanted.target_accuracy, thresholds.referral, decided_accuracy),
        "coverage": _check(wanted.coverage, thresholds.conformal, coverage),
    }
    two_classes = None
    if calibration.positive is not None:
        two_classes = _two_classes(calibration, decisions, test, settings.bins)
        # The target is the sensitivity rule's, whether or not that is the rule that ships.
        caught = hits_under(Sensitivity(), calibration, test)
        measured = share(caught, groups, of=truth == calibration.positive)
        targets["sensitivity"] = _check(wanted.target_sensitivity, thresholds.sensitivity, measured)
    return {
        "targets": targets,
        "coverage": coverage,
        "set_size": decisions.sets.sum(axis=1).mean(),
        "confusion": scores.confusion(truth, decisions.labels),
        "two_classes": two_classes,
    }


def _several_labels(
    calibration: Calibration,
    decisions: Decisions,
    referred: np.ndarray,
    test: Outputs,
    settings: CalibrationParams,
) -> dict[str, object]:
    """The fields of `Shipped` that only this task has."""
    wanted, hits = calibration.decision, decisions.labels == test.targets
    decided = (test.targets != UNKNOWN) & ~referred[:, None]
    answers = share(hits[decided], proportions.of_cells(test.groups, decided))
    targets = {"accuracy": _check(wanted.target_accuracy, calibration.thresholds.referral, answers)}
    if calibration.rule.targets_sensitivity:
        present = test.targets == 1
        targets["sensitivity"] = _check_labels(
            wanted.target_sensitivity, hits, present, test.groups
        )
    labels = label_figures(calibration, decisions, referred, test, settings)
    return {"targets": targets, "labels": labels}


def _check_labels(
    target: float, hits: np.ndarray, scope: np.ndarray, groups: np.ndarray | None
) -> TargetCheck:
    """A target that each label must meet on its own rows; `hits` and `scope` are (N, K).

    The worst of many labels is low by chance, so "missed" allows for their number (Bonferroni).
    """
    judged = np.flatnonzero(scope.any(axis=0)).tolist()
    if not judged:
        return TargetCheck(target=target, measured=share(hits[:0, 0], None), verdict="no rows")

    def standing(label: int) -> tuple[bool, float]:
        rows = scope[:, label]
        own, alpha = hits[rows, label], proportions.ALPHA / len(judged)
        _, high = proportions.share_interval(own, proportions.among(groups, rows), alpha)
        return high >= target, float(own.mean())

    (could_meet, value), worst = min((standing(label), label) for label in judged)
    return TargetCheck(
        target=target,
        measured=share(hits[:, worst], groups, of=scope[:, worst]),
        verdict="met" if value >= target else "within noise" if could_meet else "missed",
        label=worst,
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
        # Calibration keeps the order of the log odds, and only that counts here.
        log_odds = test.logits[:, positive].astype(np.float64) - test.logits[:, 1 - positive]
        roc, precision_recall = forecasts.ranking_curves(log_odds, is_positive)
        average_precision = scores.average_precision(Predictions.of_label(log_odds, is_positive))
    probability = decisions.probabilities[:, positive]
    return TwoClasses(
        positive=positive,
        threshold=calibration.rule.positive_threshold(calibration, positive),
        sensitivity=share(hits, groups, of=is_positive),
        specificity=share(hits, groups, of=~is_positive),
        ppv=share(hits, groups, of=called),
        npv=share(hits, groups, of=~called),
        average_precision=average_precision.value if average_precision else None,
        roc=roc,
        precision_recall=precision_recall,
        calibration=forecasts.reliability(probability, is_positive, min(bins, POSITIVE_BINS)),
    )
