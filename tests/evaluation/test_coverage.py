"""How often each 95% interval holds the truth, in seeded simulations.

For steadier figures, and to see them: SIMULATIONS=1000 pytest -s tests/evaluation/test_coverage.py
"""

import os
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from calitune import fit_temperature
from calitune.evaluation import forecasts, metrics, scores
from calitune.evaluation.comparison import compare
from calitune.evaluation.intervals import proportion, temperature_interval
from calitune.evaluation.params import CalibrationParams
from calitune.evaluation.run import evaluate_model, no_temperature_interval, split_scores
from calitune.evaluation.scores import Predictions
from tests.evaluation.simulated import fitted, several_labels, softmax_model, two_classes

pytestmark = pytest.mark.slow

RUNS = int(os.environ.get("SIMULATIONS", 100))
SETTINGS = CalibrationParams(resamples=1000 if RUNS > 500 else 300)
POPULATION = 100_000

# Every model is twice too sure before calibration, and perfect after it.
CASES = {
    "50 rows at 97%": (50, partial(two_classes, apart=3.76)),
    "50 rows of 10 classes": (50, partial(softmax_model, classes=10, spread=6)),
    "400 rows at 99:1": (400, partial(two_classes, positives=0.01, apart=3)),
    "200 rows in 10 groups": (200, partial(two_classes, group_size=20)),
    "30 groups, one class each": (150, partial(two_classes, group_size=5, label_by_group=True)),
    "1000 rows at 85%": (1000, softmax_model),
}


def proportions_of(split):
    hits, positive = split.hits(), split.targets == 1
    scopes = {
        "sensitivity": positive,
        "specificity": ~positive,
        "ppv": split.logits.argmax(axis=1) == 1,
        "npv": split.logits.argmax(axis=1) == 0,
    }
    if len(split.classes) > 2:
        return {}
    return {name: proportion(hits, split.groups, of) for name, of in scopes.items()}


def truth_of(population, calibration):
    truth = {name: found.value for name, found in proportions_of(population).items()}
    for when, side in (("before", None), ("after", calibration)):
        p = Predictions.of(population, side)
        bins = forecasts.equal_width_bins(p.confidence, SETTINGS.bins)
        truth[f"ece_{when}"] = forecasts.ece(p.confidence, p.correct, bins)
        for score in (scores.nll, scores.brier, scores.auroc):
            truth[f"{score.__name__}_{when}"] = score(p).value
    return truth | {
        "accuracy": p.correct.mean(),
        "balanced_accuracy": metrics.balanced_accuracy(population),
        "macro_f1": scores.macro_f1(p.labels, p.predicted, len(population.classes)).value,
        "ece_after": 0.0,
        "temperature": 2.0,
    }


def check(case, covered, widths):
    print(f"\n{case}")
    for name, hits in covered.items():
        print(
            f"  {name:24} {np.mean(hits):6.1%} of {len(hits)}, {np.median(widths[name]):.3f} wide"
        )
    assert {name: np.mean(hits) for name, hits in covered.items() if np.mean(hits) < 0.9} == {}


@pytest.mark.parametrize("case", CASES)
def test_every_interval_covers(case):
    rows, model = CASES[case]
    calibration = fitted(model(0, rows)).replace(temperature=2.0, outcome="minimum")
    truth = truth_of(model(10**6, POPULATION, scale=2), calibration)
    covered, widths = defaultdict(list), defaultdict(list)
    for seed in range(RUNS):
        split = model(seed, rows, scale=2)
        intervals = dict(split_scores(calibration, split, SETTINGS).intervals)
        intervals |= {name: found.interval for name, found in proportions_of(split).items()}
        fit = fit_temperature(split.logits, split.targets)
        if fit.outcome == "minimum" and not no_temperature_interval(calibration, split):
            low, high = temperature_interval(split, fit.temperature)
            intervals["temperature"] = low, high or np.inf
        for name, interval in intervals.items():
            if interval is not None:
                covered[name].append(interval[0] <= truth[name] <= interval[1])
                widths[name].append(interval[1] - interval[0])

    check(case, covered, widths)
    assert set(truth) - set(covered) == ({"temperature"} if "10 groups" in case else set())
    if rows == 1000:  # with enough rows, covering does not come from being wide
        assert np.median(widths["nll_after"]) < 0.13 and np.median(widths["auroc_after"]) < 0.02
        assert np.median(widths["balanced_accuracy"]) < 1.15 * np.median(widths["accuracy"])


LABEL_CASES = {
    "50 rows of 5 labels": (50, several_labels),
    "300 rows of 4 labels, 30% unknown": (
        300,
        partial(several_labels, proportions=np.geomspace(0.5, 0.03, 4), apart=4, unknown=0.3),
    ),
}


@pytest.mark.parametrize("case", LABEL_CASES)
def test_every_interval_covers_with_several_labels(case):
    def estimates(split):
        evaluation, _ = evaluate_model(calibration, None, split, SETTINGS)
        overall = evaluation.regimes["model"].test
        found = {name: (getattr(overall, name), ends) for name, ends in overall.intervals.items()}
        for label in (0, -1):  # the commonest and the rarest
            by_score = evaluation.shipped.labels[label].scores.items()
            found |= {f"{name} of {label}": (x.value, x.interval) for name, x in by_score}
        return found

    rows, model = LABEL_CASES[case]
    calibration = fitted(model(0, rows)).replace(temperature=2.0, scales=None, offsets=None)
    truth = estimates(model(10**6, 20_000 if RUNS < 500 else POPULATION, scale=2))
    covered, widths = defaultdict(list), defaultdict(list)
    for seed in range(RUNS):
        for name, (_, interval) in estimates(model(seed, rows, scale=2)).items():
            if interval is not None:
                value = 0 if name.startswith(("ece_after", "ece of")) else truth[name][0]
                covered[name].append(interval[0] <= value <= interval[1])
                widths[name].append(interval[1] - interval[0])
    check(case, covered, widths)
    assert {"mean_average_precision", "average_precision of -1"} <= set(covered)


@pytest.mark.parametrize("case", CASES)
def test_the_interval_of_a_difference_covers(case):
    """Where the truth is no difference, a miss is a false verdict."""

    def pairs(split, seed):
        rng = np.random.default_rng([seed, 1])
        noises = np.array([1, 1, 2])[:, None, None] * rng.normal(size=(3, *split.logits.shape))
        first, alike, worse = (replace(split, logits=split.logits + noise) for noise in noises)
        return {
            "nll, alike": (alike.nll(), first.nll()),
            "nll, worse": (worse.nll(), first.nll()),
            "accuracy, alike": (alike.hits(), first.hits()),
            "accuracy, worse": (worse.hits(), first.hits()),
        }

    rows, model = CASES[case]
    population = pairs(model(10**6, POPULATION), 10**6)
    truth = {name: new.mean() - old.mean() for name, (new, old) in population.items()}
    covered, widths = defaultdict(list), defaultdict(list)
    for seed in range(RUNS):
        split = model(seed, rows)
        for name, pair in pairs(split, seed).items():
            low, high = compare(*pair, split.groups, higher_is_better=False).interval
            covered[name].append(low <= (0 if "alike" in name else truth[name]) <= high)
            widths[name].append(high - low)
    check(case, covered, widths)
