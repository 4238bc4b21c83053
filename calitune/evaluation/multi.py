"""Multi-label evaluation. `single.py` has the same methods.

Each label is a binary problem, scored on the rows where it is known.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from calitune import proportions
from calitune.core.outputs import Outputs
from calitune.core.task import UNKNOWN
from calitune.decisions.decide import Decisions
from calitune.decisions.stored import Calibration
from calitune.evaluation import scores
from calitune.evaluation.forecasts import Forecasts, LabelForecasts
from calitune.evaluation.intervals import (
    Bootstrap,
    Figure,
    Mean,
    check_classes,
    check_target,
    proportion,
)
from calitune.evaluation.params import CalibrationParams
from calitune.evaluation.scores import Predictions
from calitune.evaluation.stored import (
    Confusion,
    Estimate,
    LabelFigures,
    Mistakes,
    RuleScores,
    Sets,
    Worst,
)

WORST_KEPT = 3  # misses of a label, and false alarms
LABEL_SCORES = (scores.average_precision, scores.auroc, scores.f1, scores.nll)


@dataclass(frozen=True)
class MultiLabelResults:
    """A split's predictions, calibrated unless `calibration` is None."""

    outputs: Outputs
    calibration: Calibration | None
    settings: CalibrationParams

    @cached_property
    def _log_odds(self) -> np.ndarray:
        return np.asfortranarray(scores.calibrated(self.outputs, self.calibration))  # by label

    @cached_property
    def _by_label(self) -> dict[int, tuple[np.ndarray, Predictions]]:
        """For each label that is known anywhere, those rows and their predictions."""
        truth = np.asfortranarray(self.outputs.targets)
        return {
            label: (known, Predictions.of_label(self._log_odds[known, label], truth[known, label]))
            for label, known in enumerate(truth.T != UNKNOWN)
            if known.any()
        }

    @property
    def predicted(self) -> np.ndarray:
        """(N, K) the most probable answers."""
        return self.outputs.task.most_probable(self._log_odds)

    @property
    def correct(self) -> np.ndarray:
        """(N,) whether those are right in all of a row's known labels."""
        return self.outputs.task.hits(self._log_odds, self.outputs.targets)

    @cached_property
    def nll(self) -> Mean:
        mean = self.average(scores.nll, pooled=True)
        assert mean is not None
        return mean

    @cached_property
    def forecasts(self) -> Forecasts:
        truth, known = self.outputs.targets, self.outputs.targets != UNKNOWN
        probability = self.outputs.task.probabilities(self._log_odds)[known]
        groups = proportions.of_cells(self.outputs.groups, known)
        return LabelForecasts.of(probability, truth[known] == 1, groups, self.settings)

    def average(
        self, score: Callable[[Predictions], Mean | None], pooled: bool = False
    ) -> Mean | None:
        """The macro average over the labels that have the score; if `pooled`, the micro average."""
        by_label = self._by_label.values()
        parts = [(known, mean) for known, each in by_label if (mean := score(each))]
        if not parts:
            return None
        sizes = np.array([known.sum() if pooled else 1 for known, _ in parts])
        rows = len(self.outputs)
        total, influence, extremes = 0.0, np.zeros(rows), []
        for (known, mean), part in zip(parts, sizes / sizes.sum(), strict=True):
            weights = part * mean.row_weights / mean.row_weights.sum()
            total += part * mean.value
            influence[known] += weights * (mean.values - mean.value)
            extremes += [weights.max() * (end - mean.value) for end in mean.unseen]
        # The worst-case row is extreme in the one label where that moves the average most.
        unseen = total + rows * min(extremes), total + rows * max(extremes)
        return Mean(total + rows * influence, unseen, limits=parts[0][1].limits)

    def macro_f1(self) -> Mean | None:
        return self.average(scores.f1)

    def balanced_accuracy(self, given: np.ndarray) -> Mean:
        answers = replace(self, outputs=replace(self.outputs, logits=given - 0.5), calibration=None)
        mean = answers.average(scores.balanced_accuracy)
        assert mean is not None
        return mean

    def main_score_by_row(self) -> np.ndarray:
        """(N,) mean average precision linearised by row: the values' mean is the score."""
        mean = self.average(scores.average_precision)
        return mean.values if mean else np.zeros(len(self.outputs))

    def confusion(self) -> Confusion | None:
        return None

    def mistakes(self, decisions: Decisions, referred: np.ndarray | None = None) -> Mistakes:
        """The most confident false positives, at most one per row."""
        alarms = decisions.probabilities * ((decisions.labels == 1) & (self.outputs.targets == 0))
        labels, confidence = alarms.argmax(axis=1), alarms.max(axis=1)
        rows = scores.worst(confidence, confidence > 0, labels, referred)
        return Mistakes(
            row=rows.tolist(),
            true=[],
            predicted=labels[rows].tolist(),
            confidence=confidence[rows].tolist(),
            escaped=[] if referred is None else (~referred[rows]).tolist(),
        )

    def sets(self, calibration: Calibration, decisions: Decisions) -> Sets | None:
        return None

    def rule_scores(self, calibration: Calibration) -> dict[str, RuleScores]:
        """Empty: the labels' thresholds were fitted only for the rule in use."""
        return {}

    def shipped_fields(
        self, calibration: Calibration, decisions: Decisions, referred: np.ndarray
    ) -> dict[str, object]:
        """The fields of `Shipped` that depend on the task."""
        test, wanted, thresholds = self.outputs, calibration.decision, calibration.thresholds
        hits = decisions.labels == test.targets
        decided = (test.targets != UNKNOWN) & ~referred[:, None]
        answers = proportion(hits[decided], proportions.of_cells(test.groups, decided))
        targets = {"accuracy": check_target(wanted.target_accuracy, thresholds.referral, answers)}
        if calibration.rule.targets_sensitivity:
            each = np.full(len(test.classes), wanted.target_sensitivity)
            targets["sensitivity"] = check_classes(each, hits, test.targets == 1, test.groups)
        assert thresholds.present is not None
        labels = [
            self._label_figures(label, threshold, decisions, referred)
            for label, threshold in enumerate(thresholds.present)
        ]
        return {"targets": targets, "labels": labels}

    def _label_figures(
        self, label: int, threshold: float, decisions: Decisions, referred: np.ndarray
    ) -> LabelFigures:
        cells = self.outputs.targets, decisions.labels, decisions.probabilities
        truth, given, probability = (each[:, label].copy() for each in cells)
        known, hits, groups = truth != UNKNOWN, given == truth, self.outputs.groups
        estimates = {}
        if known.any():
            binary = replace(self._by_label[label][1], predicted=given[known].astype(int))
            estimates = _estimates(binary, proportions.among(groups, known), self.settings)
        misses = scores.highest(-probability, (truth == 1) & ~hits, WORST_KEPT)
        alarms = scores.highest(probability, (truth == 0) & ~hits, WORST_KEPT)
        return LabelFigures(
            threshold=threshold,
            sensitivity=proportion(hits, groups, of=truth == 1),
            specificity=proportion(hits, groups, of=truth == 0),
            ppv=proportion(hits, groups, of=known & (given == 1)),
            decided_accuracy=proportion(hits, groups, of=known & ~referred),
            scores=estimates,
            misses=Worst(row=misses.tolist(), probability=probability[misses].tolist()),
            false_alarms=Worst(row=alarms.tolist(), probability=probability[alarms].tolist()),
        )


def _estimates(
    binary: Predictions, groups: np.ndarray | None, settings: CalibrationParams
) -> dict[str, Estimate]:
    probability, present = np.exp(binary.log_probabilities[:, 1]), binary.labels == 1
    forecasts = LabelForecasts.of(probability, present, groups, settings)
    figures: dict[str, Figure | None] = {score.__name__: score(binary) for score in LABEL_SCORES}
    figures |= {"ece": forecasts.ece_estimate(), "ece_floor": forecasts.ece_floor()}
    bootstrap = Bootstrap(groups, len(present), settings.resamples, binary.correct)
    intervals = bootstrap.intervals_of(figures)
    return {
        name: Estimate.model_validate({"value": figure.value, "interval": intervals.get(name)})
        for name, figure in figures.items()
        if figure
    }
