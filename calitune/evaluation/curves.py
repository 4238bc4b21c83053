"""Curves as short lists of points, so that the report draws them and computes nothing."""

import numpy as np

from calitune.calibration.thresholds import candidate_thresholds
from calitune.evaluation.scores import equal_width_bins, ranked_counts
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


def ranking_curves(score: np.ndarray, positive: np.ndarray) -> tuple[Curve, Curve]:
    """The ROC curve and the precision-recall curve. Both classes need rows."""
    _, caught, called = ranked_counts(score, positive)
    recall, precision = caught / caught[-1], caught / called
    alarm_rate = (called - caught) / np.count_nonzero(~positive)

    # Even steps along the ROC curve keep its shape where one class is rare.
    along = recall + alarm_rate
    kept = np.unique(np.searchsorted(along, np.linspace(0, 2, CURVE_POINTS)))
    roc = Curve(x=[0.0, *alarm_rate[kept]], y=[0.0, *recall[kept]])
    return roc, Curve(x=recall[kept].tolist(), y=precision[kept].tolist())
