import numpy as np
import pytest

from calitune.advice.learning_curve import Point, catch_up_size
from calitune.advice.plan import estimate_domain, rule_of_thumb
from calitune.advice.timing import Estimate
from calitune.records.rows import numbered_rows
from calitune.records.split import Split
from calitune.records.training import Cost, FlipTest


@pytest.mark.parametrize(
    ("images", "near", "far"),
    [(999, "probe", "progressive"), (1000, "partial", "full"), (10_000, "full", "full")],
)
def test_rules_of_thumb(images, near, far):
    assert [rule_of_thumb(images, domain)[0] for domain in ("near", "far")] == [near, far]


@pytest.mark.parametrize(
    ("colour", "safe", "domain"),
    [
        ((200, 90, 10), ["mirror"], "near"),
        ((90, 90, 90), ["mirror"], "far"),
        ((200, 90, 10), [], "far"),
        ((200, 90, 10), ["mirror", "upside_down"], "far"),
    ],
)
def test_photographs_are_in_colour_and_have_an_up(colour, safe, domain):
    sample = Split(np.full((2, 4, 4, 3), colour, np.uint8), np.arange(2), numbered_rows(2))
    assert estimate_domain(sample, FlipTest(accuracy={}, safe=safe))[0] == domain


@pytest.mark.parametrize(
    ("scratch", "size"), [([0.5, 0.8, 0.9], 200), ([0.9, 0.5, 0.8], 400), ([0.9, 0.9, 0.7], None)]
)
def test_scratch_has_caught_up_only_if_it_stays_level(scratch, size):
    points = [
        Point(images, regime, accuracy, accuracy, Cost())
        for images, own in zip((100, 200, 400), scratch, strict=True)
        for regime, accuracy in {"probe": 0.6, "finetune": 0.8, "scratch": own}.items()
    ]
    assert catch_up_size(points) == size


@pytest.mark.parametrize(("folds", "epochs", "seconds"), [(0, 10, 10), (5, 6, 30), (5, 10, 34)])
def test_an_estimate_counts_the_folds_runs(folds, epochs, seconds):
    others = {"probe": 0, "overhead": 0, "refitting": 0, "validation": 0}
    assert Estimate(epoch=1, folds=folds, most_fold_epochs=6, **others).training(epochs) == seconds
