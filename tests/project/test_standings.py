"""Which run `compare` recommends, and what it says of a sweep. No run here is read from git."""

from dataclasses import replace
from functools import cache

import numpy as np

from calitune.evaluation.stored import ShippedFigures, Training
from calitune.project.revisions import Regime, RegimeScores, Revision, StoredRun, Summary
from calitune.project.standings import standings_of
from calitune.project.standings_text import standings_text
from tests.evaluation.simulated import softmax_model
from tests.evaluation.test_ranking import judged, known, run_on

DEFAULTS = {"finetune.decay": "auto", "finetune.bn_policy": "auto", "finetune.base_lr": "auto"}


@cache
def table(noise, **decision):
    return judged(run_on(known(softmax_model(0, 300)), np.random.default_rng(1), noise), **decision)


def run(name, val, ships="finetune", tuned_nll=0.5, params=(), **training):
    shipped = dict.fromkeys(["val", "test"], ShippedFigures(nll_after=val["nll"].mean()))
    tuned = Regime(val=RegimeScores(accuracy=0.8, nll_after=tuned_nll))
    return StoredRun(
        Revision(name, name, "success"),
        DEFAULTS | dict(params),
        Summary(bundled=ships, shipped=shipped, finetune=tuned),
        Training(**training),
        "single",
        val,
    )


def recommended(*runs):
    return [each.name for each in standings_of(runs) if each.recommended]


def test_the_lowest_nll_wins_whatever_it_cost():
    slow = replace(run("slow", table(0)), seconds={"finetune": 900.0})
    quick = replace(run("quick", table(0.3)), seconds={"finetune": 1.0})
    assert recommended(run("HEAD", table(3)), quick, slow) == ["slow"]
    assert recommended(replace(slow, revision=Revision("HEAD", "", "commit")), quick) == ["HEAD"]
    assert recommended(run("HEAD", table(0)), run("poor", table(6))) == ["HEAD"]
    assert recommended(run("HEAD", table(0))) == []


def test_a_failed_run_is_never_recommended_nor_one_below_a_failed_baseline():
    failed = {"ships": "probe", "faults": ["finetune_below_probe"]}
    runs = run("HEAD", table(0.3)), run("diverged", table(0), **failed)
    assert recommended(*runs) == ["HEAD"]
    assert "diverged: its fine-tune failed" in standings_text(standings_of(runs), False)
    runs = run("HEAD", table(0), **failed), run("near", table(0.3))
    assert standings_of(runs)[1].verdict == "cannot tell" and recommended(*runs) == []
    assert "No run is recommended" in standings_text(standings_of(runs), False)
    assert recommended(runs[0], run("no epochs", table(0), "probe")) == ["no epochs"]


def test_labelled_images_are_given_up_only_for_a_run_that_is_shown_to_be_better():
    def with_images(name, noise, count):
        return replace(run(name, table(noise)[:count]), pictures=set(table(0)["picture"][:count]))

    assert recommended(with_images("HEAD", 0.3, 300), with_images("main", 0, 240)) == ["HEAD"]
    assert recommended(with_images("HEAD", 0, 240), with_images("more", 0.3, 300)) == ["more"]
    assert recommended(with_images("HEAD", 6, 300), with_images("main", 0, 240)) == ["main"]


def test_a_run_that_refers_everything_is_not_recommended_for_its_nll():
    baseline = run("HEAD", table(0.3))
    assert recommended(baseline, run("idle", table(0).assign(referred=1, missed=""))) == ["HEAD"]
    standings = standings_of([baseline, run("strict", table(0.3, min_confidence=0.999))])
    assert standings[1].verdict == "a trade-off" and not any(s.recommended for s in standings)


def test_a_sweep_shows_each_fine_tune_and_says_why_it_changed_nothing():
    runs = [
        run("HEAD", table(1), "probe", 0.459),
        run("decay", table(1), "probe", 0.424, {"finetune.decay": 0.3}),
        run("norms", table(1), params={"finetune.bn_policy": "train"}, has_batchnorm=False),
    ]
    _, decay, norms = standings = standings_of(runs)
    assert decay.verdict == norms.verdict == "the same"
    assert "the probe ships" in decay.reason and "BatchNorm" in norms.reason
    assert all(nll in standings_text(standings, False) for nll in ("0.459", "0.424"))


def test_each_auto_is_shown_as_the_value_that_it_took():
    used = {"finetune.bn_policy": "frozen_stats", "finetune.base_lr": 0.004, "finetune.decay": 0.5}
    other = used | {"finetune.bn_policy": "train", "finetune.base_lr": 0.016}
    changed = run("train", table(1), params={"finetune.bn_policy": "train"}, used=other)
    assert [each.params for each in standings_of([run("HEAD", table(0), used=used), changed])] == [
        {"finetune.bn_policy": "frozen_stats", "finetune.base_lr": 0.004},
        {"finetune.bn_policy": "train", "finetune.base_lr": 0.016},
    ]


def test_another_task_or_other_images_are_not_compared_and_contend_with_each_other():
    baseline = run("HEAD", table(1)[:100])
    multi = replace(run("multi", table(0)), scored_as="multi, with 4 labels")
    elsewhere = [run(name, table(noise)[100:]) for name, noise in {"a": 1, "b": 0}.items()]
    _, task, images, _ = standings_of([baseline, multi, *elsewhere])
    assert task.verdict == images.verdict == "not comparable"
    assert "multi, with 4 labels, against single" in task.reason and "too few" in images.reason
    assert recommended(baseline, *elsewhere) == ["b"]
    assert recommended(baseline, *elsewhere, run("c", table(0.3)[:100])) == ["c"]
