"""Curves as short lists of points, so that the report draws them and computes nothing."""

import numpy as np

from calitune.calibration.thresholds import candidate_thresholds
from calitune.evaluation.scores import equal_width_bins
from calitune.records.evaluation import Curve, Reliability, RiskCoverage

RISK_POINTS = 40
CURVE_POINTS = 200


def reliability(probability: np.ndarray, came_true: np.ndarray, bins: int) -> Reliability:
    bin_ = equal_width_bins(probability, bins)
    rows = np.bincount(bin_)
    used = rows > 0
    return Reliability(
        confidence=(np.bincount(bin_, probability)[used] / rows[used]).tolist(),
        accuracy=(np.bincount(bin_, came_true)[used] / rows[used]).tolist(),
        rows=rows[used].tolist(),
    )


def risk_coverage(confidence: np.ndarray, hits: np.ndarray) -> RiskCoverage:
    """The error rate among the most confident rows, against the share of rows kept."""
    kept = [confidence >= threshold for threshold in candidate_thresholds(confidence, RISK_POINTS)]
    return RiskCoverage(
        coverage=[float(rows.mean()) for rows in kept],
        risk=[1 - float(hits[rows].mean()) for rows in kept],
    )


def ranking_curves(score: np.ndarray, positive: np.ndarray) -> tuple[Curve, Curve, float]:
    """The ROC curve, the precision-recall curve and average precision. Both classes need rows."""
    level = np.unique(-score, return_inverse=True)[1]  # rows that tie pass a threshold together
    caught = np.bincount(level, positive).cumsum()
    false_alarms = np.bincount(level, ~positive).cumsum()
    recall, precision = caught / caught[-1], caught / (caught + false_alarms)
    alarm_rate = false_alarms / false_alarms[-1]
    average_precision = float(np.diff(recall, prepend=0) @ precision)

    # Even steps along the ROC curve keep its shape where one class is rare.
    along = recall + alarm_rate
    kept = np.unique(np.searchsorted(along, np.linspace(0, 2, CURVE_POINTS)))
    roc = Curve(x=[0.0, *alarm_rate[kept]], y=[0.0, *recall[kept]])
    return roc, Curve(x=recall[kept].tolist(), y=precision[kept].tolist()), average_precision
