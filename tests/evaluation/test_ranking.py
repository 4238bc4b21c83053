"""Several runs against a baseline, on simulated logits.

For the figures of the docs: SIMULATIONS=1000 pytest -s tests/evaluation/test_ranking.py -m slow
"""

import os
from dataclasses import replace

import numpy as np
import pytest

from calitune import fit_temperature
from calitune.core.split import Split
from calitune.core.tables import write_table
from calitune.core.task import SingleLabel
from calitune.evaluation import ranking
from calitune.evaluation.shipped import DecidedRows
from calitune.migrations.runs import comparable
from tests.evaluation.simulated import fitted, several_labels, softmax_model, two_classes

SWEEPS = int(os.environ.get("SIMULATIONS", 200))


def with_rows(split, **columns):
    return replace(split, rows=split.rows.assign(**columns))


def known(split):
    """With a picture's digest for each row."""
    return with_rows(split, content=[f"p{row:012x}" for row in range(len(split))])


def run_on(split, rng, noise=1.0):
    """A model that sees the true logits through noise of its own."""
    return replace(split, logits=split.logits + noise * rng.normal(size=split.logits.shape))


def judged(split, **decision):
    return ranking.judged_images(fitted(split, **decision), split)


def judge(new, old, runs=1):
    return ranking.judge(*ranking.shared([new, old]), runs)


def sweep(seed, last_noise=2.0):
    """The verdicts of ten runs on 100 images. All but the last are as good as the baseline."""
    split, rng = known(softmax_model(seed, 100)), np.random.default_rng([seed, 1])
    table = judged(split)

    def calibrated(noise):  # the thresholds take time, and play no part
        run = run_on(split, rng, noise)
        logits = run.logits / fit_temperature(run.logits, run.targets).temperature
        return table.assign(nll=replace(run, logits=logits).nll())

    baseline, *runs = map(calibrated, [*[2.0] * 10, last_noise])
    return [ranking.judge(run, baseline, len(runs))[0] for run in runs]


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
        run = replace(run, logits=run.logits / fit_temperature(run.logits, run.targets).temperature)
        print(f"\nNLL {run.nll().mean():.2f}, accuracy {run.hits().mean():.1%}")
    print(f"The better run was found in {found} of {SWEEPS // 5} sweeps.")
    assert found >= 0.3 * (SWEEPS // 5)


def test_more_runs_need_more_evidence():
    split, rng = known(softmax_model(0, 200)), np.random.default_rng(2)
    old, new = judged(run_on(split, rng, 1.5)), judged(run_on(split, rng, 0.5))
    alone, among_ten = (judge(new, old, n)[1] for n in (1, 10))
    assert among_ten.interval[0] < alone.interval[0] < alone.interval[1] < among_ten.interval[1]


@pytest.mark.parametrize("split", [two_classes(0, 60, group_size=3), several_labels(0, 60)])
def test_rows_are_paired_by_picture_or_else_by_id(split):
    order, calibration = np.random.default_rng(0).permutation(60), fitted(split)
    by_file = with_rows(split, content=[f"c{row}" for row in range(60)])  # as in 0.3.0
    unknown = with_rows(split, content="")  # as in 0.2.0
    renamed = with_rows(known(split).take(order), id=[f"new {row}" for row in range(60)])
    pairs = [(renamed, known(split)), (by_file.take(order), unknown)]
    for sides in [*pairs, (known(split).take(order), by_file), (unknown.take(order), unknown)]:
        tables = (ranking.judged_images(calibration, each).assign(id=each.ids) for each in sides)
        new, old = ranking.shared(comparable(*tables))
        verdict, comparison = ranking.judge(new, old)
        assert (len(new), verdict, comparison.interval) == (60, "the same", (0, 0))


def test_the_order_of_the_classes_does_not_matter():
    old = known(two_classes(0, 40))
    task = SingleLabel(old.classes[::-1])
    new = replace(old, logits=old.logits[:, ::-1], targets=1 - old.targets, task=task)
    assert judge(judged(new), judged(old))[0] == "the same"


def test_groups_count_once_even_if_only_one_run_knows_them():
    plain = known(two_classes(0, 200))
    better = replace(plain, logits=5.0 * np.eye(2)[plain.targets])
    grouped = with_rows(better, group=(np.arange(200) // 50).astype(str))
    assert judge(judged(better), judged(plain))[0] == "better"
    assert judge(judged(grouped), judged(plain))[0] == "cannot tell"


def test_only_images_that_both_runs_judged_under_one_label_count():
    split = known(two_classes(0, 100))
    relabelled = replace(split, targets=np.r_[split.targets[:50], 1 - split.targets[50:]])
    old, new = judged(split.take(np.arange(70))), judged(relabelled.take(np.arange(20, 100)))
    after, before = ranking.shared([new, old])
    assert list(after["picture"]) == list(before["picture"]) == list(split.rows["content"][20:50])
    difference = new["nll"][:30].mean() - old["nll"][20:50].mean()
    assert ranking.judge(after, before)[1].difference == pytest.approx(difference)
    assert ranking.shared([new, old[:25]]) is None


def test_one_models_policies_are_compared_by_what_they_miss_and_refer():
    split = known(two_classes(0, 400))
    usual, strict = judged(split), judged(split, min_confidence=1 - 1e-12)
    assert strict["referred"].all() and 0 == ranking.most_missed(strict) < ranking.most_missed(
        usual
    )
    assert judge(strict, usual)[0] == judge(usual, strict)[0] == "a trade-off"
    needless = usual.assign(referred=usual["referred"] | usual["right"])
    assert (judge(needless, usual)[0], judge(usual, needless)[0]) == ("worse", "better")


@pytest.mark.parametrize("split", [softmax_model(0, 80), several_labels(0, 80)])
def test_the_committed_table_gives_the_same_verdict_and_names_no_file(split, tmp_path):
    classes = ("NA", "=sum", "007", "a, b", "é")[: len(split.classes)]
    split = replace(known(split), task=type(split.task)(classes))
    split = with_rows(split, id=[f"Smith {row}.png" for row in range(80)], group="Smith")
    val, test = split.take(np.arange(60)), split.take(np.arange(60, 80))
    table = judged(val, min_confidence=0.6, max_missed=None, target_accuracy=0.6)
    others = {"test": Split(np.zeros((20, 1, 1, 3), np.uint8), test.targets, test.rows)}
    write_table(tmp_path / "images.csv", [ranking.every_image(table, others, split.task)])

    stored = ranking.read_images(tmp_path / "images.csv")
    assert b"Smith" not in (tmp_path / "images.csv").read_bytes()
    assert list(stored["picture"]) == list(split.rows["content"])
    new, old = ranking.shared([stored[stored["split"] == "val"], table])
    assert len(new) == 60 and ranking.judge(new, old)[0] == "the same"
    rows = DecidedRows.of(
        fitted(val, min_confidence=0.6, max_missed=None, target_accuracy=0.6), val
    )
    assert ranking.most_missed(new) == pytest.approx(rows.missed().max()) != 0
