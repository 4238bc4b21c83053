"""One model's scores, intervals and decisions, before and after calibration."""

import numpy as np

from calitune.calibration.decisions import Decisions, decide
from calitune.calibration.proportions import Interval, independent_units, share_interval
from calitune.calibration.rules import RULES, MostProbable, Rule
from calitune.calibration.stored import Calibration
from calitune.core.outputs import Outputs
from calitune.core.task import UNKNOWN, MultiLabel
from calitune.evaluation import forecasts, scores
from calitune.evaluation.comparison import compare
from calitune.evaluation.forecasts import Forecasts, Measures, measure
from calitune.evaluation.intervals import Bootstrap, share, temperature_interval
from calitune.evaluation.params import CalibrationParams
from calitune.evaluation.stored import (
    Assessment,
    DecisionScores,
    HeldOut,
    Mistakes,
    Referral,
    RuleScores,
    Scores,
    Sets,
)

MISTAKES_KEPT = 12
FEWEST_GROUPS_FOR_TEMPERATURE = 30  # with fewer, its interval covers too seldom
NO_MINIMUM = {
    "no_mistakes": "validation has no mistake",
    "no_signal": "the logits say nothing about the labels",
}


def assess(
    calibration: Calibration, val: Outputs | None, test: Outputs | None, settings: CalibrationParams
) -> Assessment:
    """Held-out rows are only measured here: nothing in `calibration` changes with them."""
    splits: dict[str, Scores] = {}
    targets = calibration.decision
    for name, split, score in (("val", val, split_scores), ("test", test, _held_out)):
        if split is None:
            continue
        splits[name] = score(calibration, split, settings)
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
        return "it has offsets"
    units = independent_units(val.groups, len(val))
    if units < min(FEWEST_GROUPS_FOR_TEMPERATURE, len(val)):
        return f"there are fewer than {FEWEST_GROUPS_FOR_TEMPERATURE} groups"
    return NO_MINIMUM.get(calibration.outcome) or Bootstrap(None, len(val), 0).too_few


def split_scores(calibration: Calibration, split: Outputs, settings: CalibrationParams) -> Scores:
    return _scores(measure(split), measure(split, calibration), split, settings)


def _scores(
    before: Measures, after: Measures, split: Outputs, settings: CalibrationParams
) -> Scores:
    figures: dict[str, float | None] = {"accuracy": float(after.correct.mean())}
    intervals: dict[str, Interval | None] = {}
    means = dict(after.once)
    for when, side in (("before", before), ("after", after)):
        means |= {f"nll_{when}": side.nll, f"brier_{when}": side.brier, f"auroc_{when}": side.auroc}
        claims = side.claims
        by_mass = scores.equal_mass_bins(claims.probability, settings.bins)
        interval, floor = claims.ece_interval(settings.bins, settings.resamples)
        figures[f"ece_{when}"], intervals[f"ece_{when}"] = claims.ece(settings.bins), interval
        figures[f"ece_equal_mass_{when}"] = scores.ece(
            claims.probability, claims.came_true, by_mass
        )
        figures[f"ece_floor_{when}"] = floor
    figures |= {name: mean.value if mean else None for name, mean in means.items()}
    defined = {name: mean for name, mean in means.items() if mean}
    bootstrap = Bootstrap(split.groups, len(split), settings.resamples, after.correct)
    intervals |= dict(zip(defined, bootstrap.intervals(list(defined.values())), strict=True))

    withheld = dict.fromkeys(intervals, bootstrap.too_few) if bootstrap.too_few else {}
    accuracy = {"accuracy": share_interval(after.correct, split.groups)}
    return Scores.model_validate(
        {
            "rows": len(split),
            **figures,
            "intervals": accuracy | intervals | dict.fromkeys(withheld),
            "withheld": withheld,
            "per_class": after.per_class,
            "confusion": after.confusion,
        }
    )


def _held_out(calibration: Calibration, test: Outputs, settings: CalibrationParams) -> HeldOut:
    before, after = measure(test), measure(test, calibration)
    verdict = compare(
        after.nll.values,
        before.nll.values,
        test.groups,
        higher_is_better=False,
        resamples=settings.resamples,
        unseen=after.nll.unseen[1] - before.nll.unseen[1],
    )
    most_probable = decide(calibration.under(MostProbable()), test.task, test.logits)
    return HeldOut(
        **dict(_scores(before, after, test, settings)),
        calibration_verdict=verdict,
        before=_side(calibration.uncalibrated(), before.claims, test, settings.bins),
        after=_side(calibration, after.claims, test, settings.bins),
        mistakes=confident_mistakes(test, most_probable),
    )


def _side(calibration: Calibration, claims: Forecasts, test: Outputs, bins: int) -> DecisionScores:
    thresholds = calibration.thresholds
    decisions = decide(calibration, test.task, test.logits)
    hits = row_hits(decisions.labels, test.targets)
    kept = share(hits, test.groups, of=~decisions.unsure)
    sets, rules = None, []
    if not isinstance(test.task, MultiLabel):
        sizes = decisions.sets.sum(axis=1)
        sets = Sets(
            threshold=thresholds.conformal,
            coverage=decisions.sets[np.arange(len(test)), test.targets].mean(),
            size=sizes.mean(),
            empty=(sizes == 0).mean(),
        )
        suited = (rule for rule in RULES.values() if rule.suits(len(test.classes)))
        rules = [rule for rule in suited if rule.is_supported(thresholds)]
    return DecisionScores(
        referral=Referral(
            threshold=thresholds.referral,
            kept=kept.rows / len(test),
            accuracy=kept.value,
            interval=kept.interval,
        ),
        sets=sets,
        sensitivity_threshold=thresholds.sensitivity,
        rules={rule.details_key: _rule_scores(rule, calibration, test) for rule in rules},
        reliability=forecasts.reliability(claims.probability, claims.came_true, bins),
        risk_coverage=forecasts.risk_coverage(decisions.confidence, hits),
    )


def row_hits(labels: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """(N,) whether each row's label is right or, with several, all of its known ones."""
    right = (labels == targets) | (targets == UNKNOWN)
    return np.asarray(right.reshape(len(right), -1).all(axis=1))


def hits_under(rule: Rule, calibration: Calibration, test: Outputs) -> np.ndarray:
    """(N,) whether each row would be labelled rightly if this rule were the one that ships."""
    return row_hits(decide(calibration.under(rule), test.task, test.logits).labels, test.targets)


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


def confident_mistakes(test: Outputs, decisions: Decisions) -> Mistakes:
    """With several labels, each row's surest false alarm."""
    if isinstance(test.task, MultiLabel):
        alarms = decisions.probabilities * ((decisions.labels == 1) & (test.targets == 0))
        labels, confidence = alarms.argmax(axis=1), alarms.max(axis=1)
        wrong = np.flatnonzero(confidence > 0)
    else:
        labels, confidence = decisions.labels, decisions.confidence
        wrong = np.flatnonzero(labels != test.targets)
    rows = wrong[np.argsort(-confidence[wrong], kind="stable")][:MISTAKES_KEPT]
    return Mistakes(
        row=rows.tolist(),
        true=test.targets[rows].tolist() if test.targets.ndim == 1 else [],
        predicted=labels[rows].tolist(),
        confidence=confidence[rows].tolist(),
    )
