"""One model's full marks: scores, intervals, decisions and the verdict on its calibration."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from calitune.calibration import cautions, decisions, scores
from calitune.calibration.fitted import Calibration
from calitune.calibration.intervals import Bootstrap, accuracy_interval, percentiles
from calitune.calibration.scores import ClassCounts, Predictions
from calitune.core.logits import Logits
from calitune.params.calibration import CalibrationParams
from calitune.records.findings import Finding

MISTAKES_KEPT = 12

Assessment = dict[str, Any]  # plain values, ready for JSON; docs/calibration.md lists the keys


def assess(
    calibration: Calibration, val: Logits, test: Logits | None, settings: CalibrationParams
) -> Assessment:
    """Held-out rows are only measured here: nothing in `calibration` changes with them."""
    interval = None
    if calibration.outcome == "minimum":
        bootstrap = Bootstrap(len(val.labels), val.groups, settings.resamples)
        interval = bootstrap.temperature_interval(val.logits, val.labels, calibration.temperature)
    positive = calibration.positive
    assessment = {
        "temperature": calibration.temperature,
        "temperature_interval": interval,
        "targets": calibration.targets.model_dump()
        | {"positive_class": None if positive is None else str(val.classes[positive])},
        "val": _scores(*_before_and_after(val, calibration), val.groups, settings),
    }
    if test is not None:
        before, after = _before_and_after(test, calibration)
        bootstrap = Bootstrap(len(test.labels), test.groups, settings.resamples)
        verdict = bootstrap.compare(after.nll, before.nll, higher_is_better=False)
        assessment["test"] = _scores(before, after, test.groups, settings) | {
            "calibration_verdict": asdict(verdict),
            "before": _decisions(before, test, calibration, calibrated=False, bins=settings.bins),
            "after": _decisions(after, test, calibration, calibrated=True, bins=settings.bins),
            "mistakes": _confident_mistakes(after),
        }
    return assessment


def held_out_findings(
    assessment: Assessment, test: Logits, regime: str | None
) -> Iterator[Finding]:
    yield from cautions.about_held_out(test)
    figures = assessment["test"]
    comparison = figures["calibration_verdict"]
    if comparison["difference"] > 1e-9:
        noise = "beyond" if comparison["verdict"] == "worse" else "within"
        yield Finding(
            "calibration_hurt",
            regime,
            f"Calibration raised held-out NLL from {figures['nll_before']:.4f} to "
            f"{figures['nll_after']:.4f}, which is {noise} noise. The temperature stays: held-out "
            "data only judges. Validation may be too small, or unlike the held-out data.",
        )


def _before_and_after(split: Logits, calibration: Calibration) -> tuple[Predictions, Predictions]:
    return (
        Predictions.of(split.logits, split.labels),
        Predictions.of(split.logits, split.labels, calibration.temperature),
    )


def _scores(
    before: Predictions, after: Predictions, groups: np.ndarray | None, settings: CalibrationParams
) -> dict[str, Any]:
    rows, classes = after.probabilities.shape
    sides = {"before": before, "after": after}
    bin_ = {when: scores.equal_width_bins(p.confidence, settings.bins) for when, p in sides.items()}

    def headline(weights: np.ndarray) -> dict[str, float]:
        counts = ClassCounts.of(after.labels, after.predicted, classes, weights)
        found = {"balanced_accuracy": counts.balanced_accuracy(), "macro_f1": counts.macro_f1()}
        for when, p in sides.items():
            found[f"nll_{when}"] = scores.mean(p.nll, weights)
            found[f"brier_{when}"] = scores.mean(p.brier, weights)
            found[f"ece_{when}"] = scores.ece(p.confidence, p.correct, bin_[when], weights)
        return found

    once = np.ones(rows)
    figures: dict[str, Any] = {"rows": rows, "accuracy": float(after.correct.mean())}
    figures |= headline(once)
    for when, p in sides.items():
        mass = scores.equal_mass_bins(p.confidence, settings.bins)
        figures[f"ece_equal_mass_{when}"] = scores.ece(p.confidence, p.correct, mass, once)
        figures[f"ece_floor_{when}"] = scores.ece_floor(p.confidence, bin_[when])
        figures[f"auroc_{when}"] = scores.auroc(p)

    intervals = {"accuracy": accuracy_interval(after.correct, groups)}
    for name, draws in Bootstrap(rows, groups, settings.resamples).draws(headline).items():
        if name.startswith("ece"):
            # Resampling adds noise and noise adds to ECE, so centre the draws on the measured one.
            draws = np.clip(draws - np.median(draws) + figures[name], 0, 1)
        intervals[name] = percentiles(draws)
    return figures | {
        "intervals": intervals,
        "per_class": _per_class(ClassCounts.of(after.labels, after.predicted, classes, once)),
        "confusion": scores.confusion(after),
    }


def _per_class(counts: ClassCounts) -> dict[str, list[Any]]:
    ratios = {"recall": counts.recall(), "precision": counts.precision(), "f1": counts.f1()}
    return {"rows": counts.support.astype(int).tolist()} | {
        name: [None if np.isnan(value) else float(value) for value in values]
        for name, values in ratios.items()
    }


def _decisions(
    predictions: Predictions, test: Logits, calibration: Calibration, calibrated: bool, bins: int
) -> dict[str, Any]:
    chosen = calibration.thresholds if calibrated else calibration.uncalibrated_thresholds
    return {
        "referral": decisions.measure_referral(predictions, test.groups, chosen.referral),
        "sets": decisions.measure_sets(predictions, chosen.conformal),
        "sensitivity_threshold": chosen.sensitivity,
        "rules": decisions.measure_rules(
            predictions, calibration.frequencies, calibration.positive, chosen.sensitivity
        ),
        "reliability": scores.reliability(predictions, bins),
        "risk_coverage": scores.risk_coverage(predictions),
    }


def _confident_mistakes(predictions: Predictions) -> dict[str, list[Any]]:
    wrong = np.flatnonzero(~predictions.correct)
    rows = wrong[np.argsort(-predictions.confidence[wrong], kind="stable")][:MISTAKES_KEPT]
    return {
        "row": rows.tolist(),
        "true": predictions.labels[rows].tolist(),
        "predicted": predictions.predicted[rows].tolist(),
        "confidence": predictions.confidence[rows].tolist(),
    }
