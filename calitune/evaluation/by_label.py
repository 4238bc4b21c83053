"""With several labels an image: each label's own figures, under the rule that ships."""

from dataclasses import replace

import numpy as np

from calitune.calibration import proportions
from calitune.calibration.decisions import Decisions
from calitune.calibration.stored import Calibration
from calitune.core.outputs import Outputs
from calitune.core.task import UNKNOWN
from calitune.evaluation import scores
from calitune.evaluation.forecasts import Forecasts
from calitune.evaluation.intervals import Bootstrap, share
from calitune.evaluation.params import CalibrationParams
from calitune.evaluation.stored import Estimate, LabelFigures, Worst

WORST_KEPT = 3  # misses of a label, and false alarms


def label_figures(
    calibration: Calibration,
    decisions: Decisions,
    referred: np.ndarray,
    test: Outputs,
    settings: CalibrationParams,
) -> list[LabelFigures]:
    assert calibration.thresholds.present is not None
    log_odds, groups, figures = scores.calibrated(test, calibration), test.groups, []
    for label, threshold in enumerate(calibration.thresholds.present):
        truth, given = test.targets[:, label], decisions.labels[:, label]
        known, hits, probability = (
            truth != UNKNOWN,
            given == truth,
            decisions.probabilities[:, label],
        )
        estimates = {}
        if known.any():
            question = scores.Predictions.of_label(log_odds[known, label], truth[known])
            question = replace(question, predicted=given[known].astype(int))
            estimates = _estimates(question, proportions.among(groups, known), settings)
        figures.append(
            LabelFigures(
                threshold=threshold,
                sensitivity=share(hits, groups, of=truth == 1),
                specificity=share(hits, groups, of=truth == 0),
                ppv=share(hits, groups, of=known & (given == 1)),
                decided_accuracy=share(hits, groups, of=known & ~referred),
                scores=estimates,
                misses=_worst((truth == 1) & ~hits, probability, order=probability),
                false_alarms=_worst((truth == 0) & ~hits, probability, order=-probability),
            )
        )
    return figures


def _estimates(
    question: scores.Predictions, groups: np.ndarray | None, settings: CalibrationParams
) -> dict[str, Estimate]:
    measured = (scores.average_precision, scores.auroc, scores.f1, scores.nll)
    means = {score.__name__: mean for score in measured if (mean := score(question))}
    bootstrap = Bootstrap(groups, len(question.labels), settings.resamples, question.correct)
    intervals = dict(zip(means, bootstrap.intervals(list(means.values())), strict=True))
    values = {name: mean.value for name, mean in means.items()}

    probability, present = np.exp(question.log_probabilities[:, 1]), question.labels == 1
    claims = Forecasts.of_presence(probability, present, groups)
    values["ece"] = claims.ece(settings.bins)
    intervals["ece"], values["ece_floor"] = claims.ece_interval(settings.bins, settings.resamples)
    return {
        name: Estimate(value=value, interval=None if bootstrap.too_few else intervals.get(name))
        for name, value in values.items()
    }


def _worst(wrong: np.ndarray, probability: np.ndarray, order: np.ndarray) -> Worst:
    rows = np.flatnonzero(wrong)
    rows = rows[np.argsort(order[rows], kind="stable")][:WORST_KEPT]
    return Worst(row=rows.tolist(), probability=probability[rows].tolist())
