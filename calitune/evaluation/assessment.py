"""One model's scores, intervals and decisions, before and after calibration."""

from typing import get_args

import numpy as np

from calitune.calibration.decisions import decide
from calitune.calibration.shares import Interval, independent_units, share_interval
from calitune.evaluation import curves, scores
from calitune.evaluation.bootstrap import Bootstrap
from calitune.evaluation.intervals import ece_interval, share, temperature_interval
from calitune.evaluation.scores import Predictions
from calitune.evaluation.significance import compare
from calitune.params.calibration import CalibrationParams
from calitune.params.decision import Rule
from calitune.records.calibration import Calibration
from calitune.records.evaluation import (
    Assessment,
    HeldOut,
    Mistakes,
    Referral,
    RuleScores,
    Scores,
    Sets,
    Side,
)
from calitune.records.outputs import Outputs

MISTAKES_KEPT = 12
FEWEST_GROUPS_FOR_TEMPERATURE = 30  # with fewer, its interval covers too seldom
RULE_KEYS = {"sensitivity": "target_sensitivity"}  # as details.json names that rule
NO_MINIMUM = {
    "no_mistakes": "validation has no mistake",
    "no_signal": "the logits say nothing about the labels",
}


def assess(
    calibration: Calibration, val: Outputs | None, test: Outputs | None, settings: CalibrationParams
) -> Assessment:
    """Held-out rows are only measured here: nothing in `calibration` changes with them."""
    splits: dict[str, Scores] = {}
    targets = calibration.targets
    for name, split, measure in (("val", val, split_scores), ("test", test, _held_out)):
        if split is None:
            continue
        splits[name] = measure(calibration, split, settings)
        if calibration.positive is not None:
            positive_class = split.classes[calibration.positive]
            targets = targets.model_copy(update={"positive_class": positive_class})

    withheld = no_temperature_interval(calibration, val)
    interval = None
    if val is not None and withheld is None:
        interval = temperature_interval(val, calibration.temperature)
    temperature = {
        "temperature": calibration.temperature,
        "temperature_interval": interval,
        "temperature_withheld": withheld,
    }
    return Assessment.model_validate(temperature | {"targets": targets} | splits)


def no_temperature_interval(calibration: Calibration, val: Outputs | None) -> str | None:
    """Why the temperature gets no interval, if it gets none."""
    if val is None:
        return "it was fitted on other images"
    if calibration.offsets is not None:
        return "it was fitted together with offsets"
    units = independent_units(val.groups, len(val))
    if units < min(FEWEST_GROUPS_FOR_TEMPERATURE, len(val)):
        return f"there are fewer than {FEWEST_GROUPS_FOR_TEMPERATURE} groups"
    return NO_MINIMUM.get(calibration.outcome) or Bootstrap(None, len(val), 0).too_few


def split_scores(calibration: Calibration, split: Outputs, settings: CalibrationParams) -> Scores:
    sides = {"before": Predictions.of(split), "after": Predictions.of(split, calibration)}
    after, classes = sides["after"], len(split.classes)
    bootstrap = Bootstrap(split.groups, len(split), settings.resamples, after.correct)
    means = {
        "balanced_accuracy": scores.mean_recall(after.labels, after.correct),
        "macro_f1": scores.macro_f1(after.labels, after.predicted, classes),
    }
    figures: dict[str, float | None] = {"accuracy": float(after.correct.mean())}
    intervals: dict[str, Interval | None] = {}
    for when, side in sides.items():
        means |= {f"nll_{when}": scores.nll(side), f"brier_{when}": scores.brier(side)}
        figures[f"auroc_{when}"] = None
        if (auroc := scores.auroc(side)) is not None:
            means[f"auroc_{when}"] = auroc
        by_width = scores.equal_width_bins(side.confidence, settings.bins)
        by_mass = scores.equal_mass_bins(side.confidence, settings.bins)
        perfect = scores.perfect_eces(side.confidence, by_width)
        figures[f"ece_{when}"] = scores.ece(side.confidence, side.correct, by_width)
        figures[f"ece_equal_mass_{when}"] = scores.ece(side.confidence, side.correct, by_mass)
        figures[f"ece_floor_{when}"] = float(perfect.mean())
        intervals[f"ece_{when}"] = ece_interval(side, by_width, perfect, bootstrap)
    figures |= {name: mean.value for name, mean in means.items()}
    intervals |= dict(zip(means, bootstrap.intervals(list(means.values())), strict=True))

    withheld = dict.fromkeys(intervals, bootstrap.too_few) if bootstrap.too_few else {}
    accuracy = {"accuracy": share_interval(after.correct, split.groups)}
    return Scores.model_validate(
        {
            "rows": len(split),
            **figures,
            "intervals": accuracy | intervals | dict.fromkeys(withheld),
            "withheld": withheld,
            "per_class": scores.per_class(after.labels, after.predicted, classes),
            "confusion": scores.confusion(after.labels, after.predicted),
        }
    )


def _held_out(calibration: Calibration, test: Outputs, settings: CalibrationParams) -> HeldOut:
    before, after = Predictions.of(test), Predictions.of(test, calibration)
    verdict = compare(
        after.nll,
        before.nll,
        test.groups,
        higher_is_better=False,
        resamples=settings.resamples,
        unseen=scores.nll(after).unseen[1] - scores.nll(before).unseen[1],
    )
    return HeldOut(
        **dict(split_scores(calibration, test, settings)),
        calibration_verdict=verdict,
        before=_side(calibration.uncalibrated(), before, test, settings.bins),
        after=_side(calibration, after, test, settings.bins),
        mistakes=confident_mistakes(after.labels, after.predicted, after.confidence),
    )


def _side(calibration: Calibration, predictions: Predictions, test: Outputs, bins: int) -> Side:
    thresholds = calibration.thresholds
    decisions = decide(calibration, test.task, test.logits)
    hits = decisions.labels == test.targets
    kept = share(hits, test.groups, of=~decisions.unsure)
    sizes = decisions.sets.sum(axis=1)
    rules = [r for r in get_args(Rule) if r != "sensitivity" or thresholds.sensitivity is not None]
    return Side(
        referral=Referral(
            threshold=thresholds.referral,
            kept=kept.rows / len(test),
            accuracy=kept.value,
            interval=kept.interval,
        ),
        sets=Sets(
            threshold=thresholds.conformal,
            coverage=decisions.sets[np.arange(len(test)), test.targets].mean(),
            size=sizes.mean(),
            empty=(sizes == 0).mean(),
        ),
        sensitivity_threshold=thresholds.sensitivity,
        rules={RULE_KEYS.get(rule, rule): _rule_scores(rule, calibration, test) for rule in rules},
        reliability=curves.reliability(predictions.confidence, predictions.correct, bins),
        risk_coverage=curves.risk_coverage(decisions.confidence, hits),
    )


def hits_under(rule: Rule, calibration: Calibration, test: Outputs) -> np.ndarray:
    """(N,) whether each row would be labelled rightly if this rule were the one that ships."""
    targets = calibration.targets.model_copy(update={"rule": rule})
    decisions = decide(calibration.replace(targets=targets), test.task, test.logits)
    return np.asarray(decisions.labels == test.targets)


def _rule_scores(rule: Rule, calibration: Calibration, test: Outputs) -> RuleScores:
    hits = hits_under(rule, calibration, test)
    accuracy, balanced = float(hits.mean()), scores.mean_recall(test.targets, hits).value
    if calibration.positive is None:
        return RuleScores(accuracy=accuracy, balanced_accuracy=balanced)
    positives = test.targets == calibration.positive
    sensitivity, specificity = (share(hits, test.groups, of) for of in (positives, ~positives))
    return RuleScores(
        accuracy=accuracy,
        balanced_accuracy=balanced,
        sensitivity=sensitivity.value,
        specificity=specificity.value,
        intervals={"sensitivity": sensitivity.interval, "specificity": specificity.interval},
    )


def confident_mistakes(truth: np.ndarray, labels: np.ndarray, confidence: np.ndarray) -> Mistakes:
    wrong = np.flatnonzero(labels != truth)
    rows = wrong[np.argsort(-confidence[wrong], kind="stable")][:MISTAKES_KEPT]
    return Mistakes(
        row=rows.tolist(),
        true=truth[rows].tolist(),
        predicted=labels[rows].tolist(),
        confidence=confidence[rows].tolist(),
    )
