"""How often each 95% interval holds the truth, and how wide it is, in seeded simulations.

For steadier figures, and to see them: SIMULATIONS=1000 pytest -s tests/evaluation/test_coverage.py
"""

import os
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from calitune import fit_temperature, proportions
from calitune.core.task import UNKNOWN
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


def estimates_of(scored):
    return {name: (getattr(scored, name), ends) for name, ends in scored.intervals.items()}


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


def undetected(trials):
    """The highest rate of an event that so many trials never showed (Clopper and Pearson)."""
    return 1 - 0.025 ** (1 / trials)


def widest_allowed(population, rows, name, spread):
    """The `spread` of a score over the repeats, plus what mistakes that no sample showed could add.

    A score such as an AUROC of 0.99 hardly varies, and yet a small sample cannot vouch for it.
    """
    if name == "temperature":
        return 2 * spread
    if name.startswith("ece"):  # its interval also spans its upward bias, which is no spread
        return 3 * spread
    units = rows * proportions.independent_units(population.groups, len(population))
    units /= len(population)
    if name.startswith("nll"):  # a mistake costs about the log odds against it
        logits = population.logits if "before" in name else population.logits / 2
        if population.task.name == "single":
            logits = np.diff(np.sort(logits)[:, -2:])
        known = np.mean(population.targets != UNKNOWN)
        return 1.25 * (spread + np.median(np.abs(logits)) * undetected(known * units))
    if re.search("auroc|precision|f1|balanced", name):  # these rest on their rarest class
        prevalences = (population.task.one_hot(population.targets) == 1).mean(axis=0)
        _, is_one_label, label = name.partition(" of ")
        # In a mean over K classes, a mistake counts in at most 2 of them.
        of_mean = prevalences.min() * len(prevalences) / 2
        units = min(units, rows * (prevalences[int(label)] if is_one_label else of_mean))
    return 1.25 * (spread + undetected(int(units)))  # can pass 1 for a class of a few rows


def check(case, runs, truth, widest):
    """`runs` has each score's (estimate, low, high) per repeat. Gives the median widths."""
    print(f"\n{case}")
    widths, faults = {}, []
    for name, repeats in runs.items():
        estimates, lows, highs = np.transpose(repeats)
        coverage = np.mean((lows <= truth[name]) & (truth[name] <= highs))
        # The spread is the width of a normal interval with the true standard error.
        widths[name], spread = np.median(highs - lows), 2 * 1.96 * estimates.std()
        limit = widest(name, spread)
        line = (
            f"  {name:24} {coverage:6.1%} of {len(repeats)}, {widths[name]:.3f} wide; "
            f"spread {spread:.3f}, limit {limit:.3f}"
        )
        print(line)
        if coverage < 0.9 or not widths[name] <= limit:
            faults.append(line)
    assert faults == []
    return widths


@pytest.mark.parametrize("case", CASES)
def test_single_label_intervals_cover_and_are_not_too_wide(case):
    rows, model = CASES[case]
    calibration = fitted(model(0, rows)).replace(temperature=2.0, outcome="minimum")
    population = model(10**6, POPULATION, scale=2)
    truth = truth_of(population, calibration)
    runs = defaultdict(list)
    for seed in range(RUNS):
        split = model(seed, rows, scale=2)
        found = estimates_of(split_scores(calibration, split, SETTINGS))
        found |= {name: (x.value, x.interval) for name, x in proportions_of(split).items()}
        fit = fit_temperature(split.logits, split.targets)
        if fit.outcome == "minimum" and not no_temperature_interval(calibration, split):
            low, high = temperature_interval(split, fit.temperature)
            found["temperature"] = fit.temperature, (low, high or np.inf)
        for name, (value, interval) in found.items():
            if interval is not None:
                runs[name].append((value, *interval))

    widths = check(case, runs, truth, partial(widest_allowed, population, rows))
    assert set(truth) - set(runs) == ({"temperature"} if "10 groups" in case else set())
    if rows == 1000:
        assert widths["nll_after"] < 0.13 and widths["auroc_after"] < 0.02
        assert widths["balanced_accuracy"] < 1.15 * widths["accuracy"]


LABEL_CASES = {
    "50 rows of 5 labels": (50, several_labels),
    "300 rows of 4 labels, 30% unknown": (
        300,
        partial(several_labels, proportions=np.geomspace(0.5, 0.03, 4), apart=4, unknown=0.3),
    ),
}


@pytest.mark.parametrize("case", LABEL_CASES)
def test_multi_label_intervals_cover_and_are_not_too_wide(case):
    def estimates(split):
        evaluation, _ = evaluate_model(calibration, None, split, SETTINGS)
        found = estimates_of(evaluation.regimes["model"].test)
        for label in (0, -1):  # the commonest and the rarest
            by_score = evaluation.shipped.labels[label].scores.items()
            found |= {f"{name} of {label}": (x.value, x.interval) for name, x in by_score}
        return found

    rows, model = LABEL_CASES[case]
    calibration = fitted(model(0, rows)).replace(temperature=2.0, scales=None, offsets=None)
    population = model(10**6, 20_000 if RUNS < 500 else POPULATION, scale=2)
    truth = {
        name: 0 if name.startswith(("ece_after", "ece of")) else value
        for name, (value, _) in estimates(population).items()
    }
    runs = defaultdict(list)
    for seed in range(RUNS):
        for name, (value, interval) in estimates(model(seed, rows, scale=2)).items():
            if interval is not None:
                runs[name].append((value, *interval))
    check(case, runs, truth, partial(widest_allowed, population, rows))
    assert {"mean_average_precision", "average_precision of -1"} <= set(runs)


@pytest.mark.parametrize("case", CASES)
def test_the_interval_of_a_difference_covers_and_is_not_too_wide(case):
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
    truth |= {name: 0 for name in truth if "alike" in name}
    runs = defaultdict(list)
    for seed in range(RUNS):
        split = model(seed, rows)
        for name, pair in pairs(split, seed).items():
            found = compare(*pair, split.groups, higher_is_better=False)
            runs[name].append((found.difference, *found.interval))
    check(case, runs, truth, lambda name, spread: 2 * spread)
