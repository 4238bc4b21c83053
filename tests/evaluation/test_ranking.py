"""Several runs against a baseline, on simulated logits.

For the figures of the docs: SIMULATIONS=1000 pytest -s tests/evaluation/test_ranking.py -m slow
"""

import os
from dataclasses import replace

import numpy as np
import pytest

from calitune import fit_temperature
from calitune.core.task import MultiLabel, SingleLabel
from calitune.evaluation import ranking
from tests.evaluation.simulated import several_labels, softmax_model, two_classes

SWEEPS = int(os.environ.get("SIMULATIONS", 200))


def run_on(split, rng, noise=1.0):
    """A model that sees the true logits through noise of its own, calibrated on the same rows."""
    logits = split.logits + noise * rng.normal(size=split.logits.shape)
    return replace(split, logits=logits / fit_temperature(logits, split.targets).temperature)


def sweep(seed, last_noise=2.0):
    """The verdicts of ten runs on 100 images. All but the last are as good as the baseline."""
    split, rng = softmax_model(seed, 100), np.random.default_rng([seed, 1])
    baseline, *runs = (run_on(split, rng, noise) for noise in [*[2.0] * 10, last_noise])
    return [each.verdict for each in ranking.against(baseline, dict(enumerate(runs))).values()]


@pytest.mark.parametrize("sweeps", [20, pytest.param(SWEEPS, marks=pytest.mark.slow)])
def test_equally_good_runs_are_seldom_called_better(sweeps):
    verdicts = [sweep(seed) for seed in range(sweeps)]
    better, worse = (sum(word in each for each in verdicts) for word in ("better", "worse"))
    print(f"\nOf {sweeps} sweeps, {better} have a false `better` and {worse} a false `worse`.")
    assert better <= 0.05 * sweeps


@pytest.mark.slow
def test_a_clearly_better_run_is_found():
    found = sum(sweep(seed, last_noise=0)[-1] == "better" for seed in range(SWEEPS // 5))
    population, rng = softmax_model(0, 50_000), np.random.default_rng(1)
    for run in (run_on(population, rng, noise) for noise in (2, 0)):
        print(f"\nNLL {run.nll().mean():.2f}, accuracy {run.hits().mean():.1%}")
    print(f"The better run was found in {found} of {SWEEPS // 5} sweeps.")
    assert found >= 0.3 * (SWEEPS // 5)


def test_more_runs_need_more_evidence():
    split, rng = softmax_model(0, 200), np.random.default_rng(2)
    old, new = run_on(split, rng, 1.5), run_on(split, rng, 0.5)
    alone, among_ten = (ranking.against(old, dict.fromkeys(range(n), new))[0] for n in (1, 10))
    assert among_ten.interval[0] < alone.interval[0] < alone.interval[1] < among_ten.interval[1]


def with_rows(split, **columns):
    return replace(split, rows=split.rows.assign(**columns))


@pytest.mark.parametrize("split", [two_classes(0, 60, group_size=3), several_labels(0, 60)])
def test_rows_are_paired_by_content_or_else_by_id(split):
    order = np.random.default_rng(0).permutation(60)
    known = with_rows(split, content=[f"c{row}" for row in range(60)])
    renamed = with_rows(known.take(order), id=[f"new {row}" for row in range(60)])
    by_picture = with_rows(split, content=[f"p{row}" for row in range(60)])  # since 0.4.0
    for new, old in [(renamed, known), (known.take(order), split), (by_picture.take(order), known)]:
        assert ranking.why_not_comparable(new, old) is None
        assert ranking.against(old, {"new": new})["new"].interval == (0, 0)


def test_the_order_of_the_classes_does_not_matter():
    old = two_classes(0, 40)
    task = SingleLabel(old.classes[::-1])
    new = replace(old, logits=old.logits[:, ::-1], targets=1 - old.targets, task=task)
    assert ranking.why_not_comparable(new, old) is None


def test_groups_count_once_even_if_only_one_run_knows_them():
    plain = two_classes(0, 200)
    better = replace(plain, logits=5.0 * np.eye(2)[plain.targets])
    grouped = with_rows(better, group=(np.arange(200) // 50).astype(str))
    assert ranking.against(plain, {"new": better})["new"].verdict == "better"
    assert ranking.against(plain, {"new": grouped})["new"].verdict == "cannot tell"


def test_other_images_or_labels_are_named():
    old = with_rows(two_classes(0, 40), content=list(map(str, range(40))))
    reasons = {
        "39 images in one split, against 40": old.take(np.arange(39)),
        "80 images in folds, against 40 images in one split": with_rows(two_classes(0, 80), fold=0),
        "have other labels": replace(old, targets=np.roll(old.targets, 1)),
        "are other ones": with_rows(old, content=list(map(str, range(1, 41)))),
    }
    for reason, new in reasons.items():
        assert reason in ranking.why_not_comparable(new, old)


def test_nlls_of_another_task_or_over_more_labels_are_not_compared():
    single = softmax_model(0, 40)

    def as_labels(*unseen):
        more = (0, 0), (0, len(unseen))
        return replace(
            single,
            logits=np.pad(single.logits, more, constant_values=-9),
            targets=np.pad(np.eye(4, dtype=np.int8)[single.targets], more),
            task=MultiLabel((*single.classes, *unseen)),
        )

    assert "task is multi, against single" in ranking.why_not_comparable(as_labels(), single)
    assert "5 labels, against 4" in ranking.why_not_comparable(as_labels("rare"), as_labels())


def test_the_cheapest_run_wins_unless_it_is_significantly_worse():
    split, rng = softmax_model(0, 300), np.random.default_rng(1)
    exact = run_on(split, rng, 0)
    runs = {"best": exact, "near": replace(exact, logits=1.1 * exact.logits)}
    runs["poor"] = run_on(split, rng, 6)
    cheapest, best, gap = ranking.cheapest_good_run(runs, {"best": 9, "near": 5, "poor": 1})
    assert (cheapest, best, gap.verdict) == ("near", "best", "cannot tell")
    assert ranking.cheapest_good_run(runs, {"best": 2, "near": 5, "poor": 1})[0] == "best"
    assert ranking.cheapest_good_run(runs, {"best": 9, "near": 5, "poor": 1}, ["near"])[0] == "best"


def test_runs_on_new_data_contend_with_each_other():
    old, new = softmax_model(0, 50), softmax_model(0, 90)
    assert list(ranking.contenders({"HEAD": old, "a": new, "b": new})) == ["a", "b"]
    runs = {"HEAD": old, "a": new, "b": new, "c": new, "d": old}
    assert list(ranking.contenders(runs)) == ["HEAD", "d"]
