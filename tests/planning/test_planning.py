import io
import math
import time
from dataclasses import replace

import numpy as np
import pytest

from calitune.core import progress
from calitune.core.card import Cost
from calitune.core.dataset import DatasetInfo, Preprocessing
from calitune.core.errors import CalituneError
from calitune.core.params import with_values
from calitune.core.pool import Pool
from calitune.core.workspace import Workspace
from calitune.finetune.recipe import resolve
from calitune.network.classifier import Classifier
from calitune.network.params import RESNET_18, ModelParams
from calitune.pipeline.params import parse_params
from calitune.planning.learning_curve import Point, catch_up_size
from calitune.planning.plan import STRATEGIES, Budget, Planner, make_plan, rule_of_thumb
from calitune.planning.race import CANDIDATES, FOR_PHONES, Candidate, Entrant, race
from calitune.planning.timing import Estimate, Job, Speed

pytestmark = pytest.mark.slow


def test_the_rules_of_thumb_train_more_with_more_images_and_further_from_pretraining(
    tiny, recipe_for
):
    def trained_share(images, domain):
        """How much of the backbone trains, on average over the steps of the advised run."""
        strategy, _ = rule_of_thumb(images, domain)
        recipe = recipe_for(tiny, **{"epochs": 10} | STRATEGIES[strategy])
        steps, stages = recipe.epochs * recipe.steps_per_epoch(320), len(tiny.stages())
        trained = [len(recipe.stages_at(step, 320, stages)) - 1 for step in range(steps)]
        return sum(trained) / max(steps, 1) / (stages - 1)

    sizes = [30, 300, 3000, 30_000, 300_000]
    near, far = ([trained_share(images, domain) for images in sizes] for domain in ("near", "far"))
    assert near == sorted(near) and far == sorted(far)
    assert all(np.array(far) >= near)
    assert 0 == near[0] < far[0] < far[-1] == near[-1] == 1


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
    estimate = Estimate(epoch=1, folds=folds, most_fold_epochs=6, **others)
    assert estimate.training(epochs) == pytest.approx(seconds)


@pytest.mark.parametrize(("seconds", "epochs"), [(4, 0), (7.9, 0), (8, 1), (11, 4), (99, 6)])
def test_epochs_fill_what_the_probe_and_the_overhead_leave(seconds, epochs):
    estimate = Estimate(5, 2, refitting=0, epoch=1, validation=0, folds=0, most_fold_epochs=0)
    assert estimate.epochs_within(seconds, most=6) == epochs


def entrant(model):
    return Entrant(model, Speed(model.card.backbone.size, 1.0, sum(model.widths)))


def by_loss(entrant):
    return 0.0, entrant.trial.nll


def test_losers_leave_the_race_early_and_a_deadline_ends_it(create, probe, pool):
    def entrants():
        blurred = [create(size=size) for size in (2, 3)]  # too few pixels to tell digits apart
        return [entrant(model) for model in (*blurred, probe.model)]

    ranked = race(entrants(), pool.split, "auto", by_loss, deadline=math.inf)
    assert ranked[0].model is probe.model
    assert [len(each.features) for each in ranked] == [200, 200, 100]
    hurried = race(entrants(), pool.split, "auto", by_loss, deadline=0)
    assert [len(each.features) for each in hurried] == [100, 100, 100]


def test_the_strongest_entrant_goes_on_at_a_smaller_size_if_it_proves_too_slow(create, probe, pool):
    weak, strong, smaller = (entrant(m) for m in (create(size=2), probe.model, probe.model))

    def rank(each):
        return float(each is strong), each.trial.nll

    assert race([weak, strong], pool.split, "auto", rank, deadline=0) == [weak, strong]
    ranked = race([weak, strong], pool.split, "auto", rank, 0, shrink={strong: smaller}.get)
    assert ranked == [smaller, weak, strong]


def test_a_size_that_fits_by_a_guess_but_not_when_it_is_timed_does_not_enter():
    params = ModelParams(backbone="timm:test_resnet", weights="random")
    info = DatasetInfo(classes=["a", "b"], preprocessing=Preprocessing(size=32, fit="squash"))
    candidate = Candidate(params, info, seed=0, sizes=(32, 48, 64))

    def fits(model, speed):
        return model.card.backbone.size < 64  # a guess is made with the model of another size

    assert candidate.largest(fits).speed.size == 48
    assert sorted(candidate.timed) == [48, 64]
    assert candidate.largest(lambda model, speed: False) is None


@pytest.mark.parametrize(("telling", "domain"), [(slice(10), "far"), (slice(-10, None), "near")])
def test_images_are_far_where_only_the_early_stages_tell_them_apart(tiny, pool, telling, domain):
    features = np.random.default_rng(0).normal(size=(520, sum(tiny.widths)))
    features[:, telling] += 5 * np.eye(10)[pool.split.targets]
    planted = entrant(tiny)
    planted.features = dict(enumerate(features))
    planted.run(pool.split, 520, "auto")
    assert planted.trial.domain == domain


@pytest.fixture
def plan(digits, tmp_path):
    np.savez(tmp_path / "a.npz", images=digits[0].images[:150], labels=digits[0].targets[:150])
    data = {"source": str(tmp_path / "a.npz"), "image_size": 32, "folds": 0}
    workspace = Workspace(tmp_path, is_project=False, corrections=None)

    def plan(minutes, given=("model.backbone", "data.image_size"), **options):
        budget = Budget(minutes, time.perf_counter(), given=given, **options)
        with progress.shown(said := io.StringIO()):
            return make_plan(parse_params({"data": data}), budget, workspace), said.getvalue()

    return plan


def test_a_long_budget_buys_fine_tuning_and_an_unknown_candidate_costs_a_line(plan):
    result, said = plan(60, candidates=["timm:resnet19"])
    assert "timm:resnet19 is skipped" in said and len(result.candidates) == 1
    assert result.strategy == "full" and result.overrides["finetune.epochs"] > 3
    assert result.overrides["data.image_size"] == 32 and "model.backbone" not in result.overrides
    assert 0 < result.training_seconds < result.total_seconds < 3600


def test_usual_backbones_that_do_not_download_are_skipped_and_named(plan, probe, monkeypatch):
    """The fixture `probe` has fetched ResNet-18, which is the project's own."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("calitune.network.hub.cached", lambda *arguments: None)
    result, said = plan(60, given=["data.image_size"], most_milliseconds=1e6)
    assert [each.backbone for each in result.candidates] == [RESNET_18]
    others = {FOR_PHONES, *CANDIDATES} - {RESNET_18}
    assert all(f"{name} is skipped" in said for name in others)
    assert FOR_PHONES not in Budget(60).usual_backbones()


def test_a_budget_or_latency_limit_that_nothing_meets_is_reported(plan):
    result, _ = plan(0)
    assert result.overrides["finetune.epochs"] == 0 and "over the budget" in result.reasons[-1]
    with pytest.raises(CalituneError, match="no candidate takes under 1e-06 ms"):
        plan(60, most_milliseconds=1e-6)


@pytest.fixture
def replan(tiny, digits, monkeypatch):
    """Plan for 1,200 far images, which call for every layer, and give the recipe that then runs."""
    monkeypatch.setattr(Classifier, "create", lambda *arguments: tiny)
    info = DatasetInfo(
        classes=list("0123456789"), preprocessing=Preprocessing(size=32, fit="squash")
    )
    random = np.random.default_rng(0)
    train = digits[0].take(random.integers(320, size=1200))
    train = replace(train, targets=random.integers(10, size=1200))  # so that no probe is perfect

    def replan(left, minutes, given=(), folds=False):
        job = Job(info, Pool.of(train, digits[1], folds), held_out=0)
        left = {"data.image_size": 32} | left
        given = ["model.backbone", "data.image_size", *given]
        budget = Budget(minutes, time.perf_counter(), given=given)
        plan = Planner(parse_params(with_values({}, left)), budget, job, "far").plan()
        params = parse_params(with_values({}, left | plan.overrides))
        return plan, resolve(params.finetune, tiny, len(job.pool.training), [], folds)

    return replan


@pytest.mark.parametrize(("minutes", "epochs"), [(math.inf, 0), (600, 0), (600, 1)])
def test_what_an_earlier_plan_left_is_replaced_and_named(replan, minutes, epochs):
    left = {"epochs": epochs, "freeze_stages": 2, "unfreeze": "progressive"}
    plan, recipe = replan({f"finetune.{key}": value for key, value in left.items()}, minutes)
    assert plan.strategy == "full" and recipe.epochs == plan.candidates[0].epochs > 1
    assert (recipe.freeze_stages, recipe.unfreeze) == (0, "all")
    assert all(
        f"finetune.{key} from {value} to " in plan.reasons[-1] for key, value in left.items()
    )


def test_a_plan_keeps_the_users_values_that_let_its_strategy_run(replan):
    plan, recipe = replan({"finetune.epochs": 3, "finetune.bn_policy": "frozen_stats"}, math.inf)
    assert (plan.strategy, plan.candidates[0].epochs, recipe.epochs) == ("full", 3, 3)
    assert "finetune.bn_policy" not in plan.overrides and "changes" not in plan.reasons[-1]
    _, recipe = replan({"finetune.epochs": 3}, 600, given=["finetune.epochs"])
    assert recipe.epochs == 3
    plan, recipe = replan({"finetune.epochs": 0}, math.inf, given=["finetune.epochs"])
    assert (plan.strategy, plan.training_seconds, recipe.epochs) == ("probe", 0, 0)


def test_a_budget_pays_for_every_epoch_of_every_fold(replan, monkeypatch):
    monkeypatch.setattr("calitune.planning.plan.time_an_epoch", lambda *arguments: 1.0)
    plan, recipe = replan({}, 600, folds=True)
    assert recipe.fold_epochs == recipe.epochs > 7
    assert plan.training_seconds == 3 * recipe.epochs  # three folds train on each row twice
