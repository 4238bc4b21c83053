"""Single-label evaluation. `multi.py` has the same methods."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calitune.core.outputs import Outputs
from calitune.decisions.decide import Decisions, decide
from calitune.decisions.rules import RULES, Rule, Sensitivity
from calitune.decisions.stored import Calibration
from calitune.evaluation import forecasts, scores
from calitune.evaluation.forecasts import Forecasts
from calitune.evaluation.intervals import Mean, check_target, proportion
from calitune.evaluation.params import CalibrationParams
from calitune.evaluation.scores import Predictions
from calitune.evaluation.stored import Confusion, Mistakes, RuleScores, Sets, TwoClasses

POSITIVE_BINS = 10  # at most; the positive class is often too rare to fill more


@dataclass(frozen=True)
class SingleLabelResults:
    """A split's predictions, calibrated unless `calibration` is None."""

    outputs: Outputs
    calibration: Calibration | None
    settings: CalibrationParams

    @cached_property
    def _top(self) -> Predictions:
        return Predictions.of(self.outputs, self.calibration)

    @property
    def predicted(self) -> np.ndarray:
        """(N,) the most probable classes."""
        return self._top.predicted

    @property
    def correct(self) -> np.ndarray:
        return self._top.correct

    @cached_property
    def nll(self) -> Mean:
        return scores.nll(self._top)

    @cached_property
    def forecasts(self) -> Forecasts:
        top = self._top
        return Forecasts(
            top.confidence, top.correct, top.correct, self.outputs.groups, self.settings
        )

    def average(
        self, score: Callable[[Predictions], Mean | None], pooled: bool = False
    ) -> Mean | None:
        """The score itself: unlike in `multi.py`, there are no labels to average over."""
        return score(self._top)

    def macro_f1(self) -> Mean | None:
        return scores.macro_f1(self.outputs.targets, self.predicted, len(self.outputs.classes))

    def balanced_accuracy(self, given: np.ndarray) -> Mean:
        return scores.mean_recall(self.outputs.targets, given == self.outputs.targets)

    def main_score_by_row(self) -> np.ndarray:
        return self.outputs.hits()

    def confusion(self) -> Confusion | None:
        return scores.confusion(self.outputs.targets, self.predicted)

    def mistakes(self, decisions: Decisions, referred: np.ndarray | None = None) -> Mistakes:
        truth = self.outputs.targets
        rows = scores.worst(decisions.confidence, decisions.labels != truth, truth, referred)
        return Mistakes(
            row=rows.tolist(),
            true=truth[rows].tolist(),
            predicted=decisions.labels[rows].tolist(),
            confidence=decisions.confidence[rows].tolist(),
            escaped=[] if referred is None else (~referred[rows]).tolist(),
        )

    def sets(self, calibration: Calibration, decisions: Decisions) -> Sets | None:
        sizes = decisions.sets.sum(axis=1)
        return Sets(
            threshold=calibration.thresholds.conformal,
            coverage=_covered(decisions, self.outputs).mean(),
            size=sizes.mean(),
            empty=(sizes == 0).mean(),
        )

    def rule_scores(self, calibration: Calibration) -> dict[str, RuleScores]:
        """What each rule that could ship would score."""
        return {
            rule.details_key: _rule_scores(rule, calibration, self.outputs)
            for rule in RULES.values()
            if rule.suits(len(self.outputs.classes)) and rule.is_supported(calibration.fitted)
        }

    def shipped_fields(
        self, calibration: Calibration, decisions: Decisions, referred: np.ndarray
    ) -> dict[str, object]:
        """The fields of `Shipped` that depend on the task."""
        test, wanted, thresholds = self.outputs, calibration.decision, calibration.thresholds
        answers = proportion(decisions.labels == test.targets, test.groups, of=~referred)
        coverage = proportion(_covered(decisions, test), test.groups)
        targets = {
            "accuracy": check_target(wanted.target_accuracy, thresholds.referral, answers),
            "coverage": check_target(wanted.coverage, thresholds.conformal, coverage),
        }
        two_classes = None
        if calibration.positive is not None:
            two_classes = _two_classes(calibration, decisions, test, self.settings.bins)
            # The target is the sensitivity rule's, whether or not that is the rule that ships.
            hits = _hits_under(Sensitivity(), calibration, test)
            caught = proportion(hits, test.groups, of=test.targets == calibration.positive)
            target = wanted.target_sensitivity
            targets["sensitivity"] = check_target(target, thresholds.sensitivity, caught)
        return {
            "targets": targets,
            "coverage": coverage,
            "set_size": decisions.sets.sum(axis=1).mean(),
            "confusion": scores.confusion(test.targets, decisions.labels),
            "two_classes": two_classes,
        }


def _covered(decisions: Decisions, test: Outputs) -> np.ndarray:
    """(N,) whether each row's prediction set holds its class."""
    return decisions.sets[np.arange(len(test)), test.targets]


def _hits_under(rule: Rule, calibration: Calibration, test: Outputs) -> np.ndarray:
    """(N,) whether each row would be labelled correctly under this rule."""
    return decide(calibration.under(rule), test.task, test.logits).labels == test.targets


def _rule_scores(rule: Rule, calibration: Calibration, test: Outputs) -> RuleScores:
    hits = _hits_under(rule, calibration, test)
    accuracy, balanced = float(hits.mean()), scores.mean_recall(test.targets, hits).value
    if calibration.positive is None:
        return RuleScores(accuracy=accuracy, balanced_accuracy=balanced)
    positives = test.targets == calibration.positive
    sensitivity, specificity = (proportion(hits, test.groups, of) for of in (positives, ~positives))
    return RuleScores(
        accuracy=accuracy,
        balanced_accuracy=balanced,
        sensitivity=sensitivity.value,
        specificity=specificity.value,
        intervals={"sensitivity": sensitivity.interval, "specificity": specificity.interval},
    )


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
    threshold, band = calibration.rule.positive_threshold(calibration.fitted, positive), None
    if (least := calibration.least_confidence) is not None:
        ruled_out = calibration.thresholds.ruled_out or [1, 1]
        low = min(threshold, 1 - least, ruled_out[positive])
        band = low, max(threshold, least, 1 - ruled_out[1 - positive])
    return TwoClasses(
        positive=positive,
        threshold=threshold,
        band=band,
        sensitivity=proportion(hits, groups, of=is_positive),
        specificity=proportion(hits, groups, of=~is_positive),
        ppv=proportion(hits, groups, of=called),
        npv=proportion(hits, groups, of=~called),
        average_precision=average_precision.value if average_precision else None,
        roc=roc,
        precision_recall=precision_recall,
        calibration=forecasts.reliability(probability, is_positive, min(bins, POSITIVE_BINS)),
    )
