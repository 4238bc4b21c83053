import io
import math
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from calitune.core import progress
from calitune.core.card import Cost
from calitune.core.dataset import DatasetInfo, Preprocessing
from calitune.core.errors import CalituneError
from calitune.core.params import with_values
from calitune.core.pool import Pool
from calitune.core.shape import Shape
from calitune.core.workspace import Workspace
from calitune.finetune.recipe import resolve
from calitune.network.classifier import Classifier
from calitune.pipeline.params import Params, parse_params
from calitune.planning import plan as planning
from calitune.planning.learning_curve import Point, catch_up_size
from calitune.planning.plan import SMALLER, Budget, make_plan
from calitune.planning.strategy import STRATEGIES, choose_strategy, rule_of_thumb
from calitune.planning.timing import Speed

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


@pytest.mark.parametrize(("telling", "domain"), [(slice(10), "far"), (slice(-10, None), "near")])
def test_images_are_far_where_only_the_early_stages_tell_them_apart(
    tiny, pool, monkeypatch, telling, domain
):
    features = np.random.default_rng(0).normal(size=(520, sum(tiny.widths)))
    features[:, telling] += 5 * np.eye(10)[pool.split.sample(800).targets]
    monkeypatch.setattr("calitune.planning.strategy.features_of", lambda *arguments: features)
    assert choose_strategy(Params(), (), tiny, pool, None)[1] == domain


@pytest.fixture
def plan(tmp_path):
    """Plan for 150 tall images, none of which is prepared. `left` is already in params.yaml."""
    images = np.zeros((150, 500, 200), np.uint8)
    np.savez_compressed(tmp_path / "a.npz", images=images, labels=np.arange(150) % 2)

    def plan(minutes, given=None, left=None, corrections=None, **options):
        workspace = Workspace(tmp_path, is_project=False, corrections=corrections)
        values = {"data.source": str(tmp_path / "a.npz"), **(left or {}), **(given or {})}
        budget = Budget(minutes, time.perf_counter(), given=list(given or {}), **options)
        result = make_plan(parse_params(with_values({}, values)), budget, workspace)
        return result, parse_params(with_values({}, values | result.overrides))

    return plan


@pytest.fixture
def speeds(tiny, monkeypatch):
    """No clock runs and nothing downloads. Each backbone takes these seconds per pixel."""
    speeds = {"timm:large": 1e-6, SMALLER[0]: 4e-7, SMALLER[1]: 1e-7}

    def blank(params, size):
        model = tiny.rebuilt()
        model.update_card(backbone=tiny.card.backbone.replace(name=params.backbone, size=size))
        return model

    def a_pass(model):
        return speeds[model.card.backbone.name]

    monkeypatch.setattr(planning, "_blank", blank)
    monkeypatch.setattr(planning, "fetch_weights", lambda name: None)
    monkeypatch.setattr(planning, "time_a_pass", a_pass)
    monkeypatch.setattr(planning, "measure_speed", lambda model, recipe: Speed(a_pass(model), 3))
    monkeypatch.setattr(time, "perf_counter", lambda: 0.0)
    return speeds


LARGE = {"model.backbone": "timm:large"}


def test_a_real_step_is_timed_and_a_long_budget_buys_training(plan):
    tiny = {"model.backbone": "timm:test_resnet", "model.weights": "random"}
    result, params = plan(600, tiny | {"data.image_size": [80, 32]})
    assert result.strategy == "scratch" and params.finetune.epochs > 3
    assert Shape.of(params.data.image_size) == (80, 32) and "model.backbone" not in result.overrides
    assert 0 < result.training_seconds < result.total_seconds < 36_000
    assert not any("changes" in reason for reason in result.reasons)


def test_more_time_buys_a_larger_size_in_the_images_shape_and_then_epochs(plan, speeds):
    minutes = [1, 3, 10, 100]
    results, params = zip(*(plan(each, left=LARGE) for each in minutes), strict=True)
    assert all(r.total_seconds <= 60 * m for r, m in zip(results, minutes, strict=True))
    sizes = [Shape.of(each.data.image_size) for each in params]
    assert sizes == sorted(set(sizes)) and sizes[-1] == (500, 200)
    assert [size.height / size.width for size in sizes] == pytest.approx([2.5] * 4, rel=0.1)
    assert params[-1].finetune.epochs == 30 > params[-2].finetune.epochs > 0


def test_a_budget_pays_for_every_epoch_of_every_fold(plan, speeds):
    result, params = plan(600, {"data.image_size": 100, "data.folds": 4}, LARGE)
    # 120 images, of 0.03 s each. Four folds train on each three times, and the last run once.
    assert result.training_seconds == pytest.approx(params.finetune.epochs * 120 * 0.03 * 4)


def test_a_plan_allows_for_the_unlabelled_images_and_for_their_answers(plan, speeds, tmp_path):
    (tmp_path / "new").mkdir()
    for number in range(400):
        Image.new("RGB", (2, 5), (number // 2, number % 2, 9)).save(tmp_path / f"new/{number}.png")
    given = {"data.image_size": 100, "data.folds": 3, "finetune.epochs": 1}
    given |= {"data.unlabelled": str(tmp_path / "new")}
    off = LARGE | {"model.self_training": False}
    without, some = plan(60, given, off)[0], plan(60, given, LARGE)[0]
    # A pass takes 0.01 s, and training 0.03 s. Four runs each train on 256 guesses.
    guessing = some.training_seconds - without.training_seconds
    assert guessing == pytest.approx(4 * 256 * 0.03)
    assert some.total_seconds - without.total_seconds == pytest.approx(guessing + 400 * 0.01)
    answers = pd.DataFrame({"id": [f"unlabelled/{n}.png" for n in range(350)], "new_label": "1"})
    answered, _ = plan(60, given, off, answers)
    assert answered.training_seconds == pytest.approx(0.8 * (150 + 350) * 3 * 0.03)


@pytest.mark.parametrize(
    ("most", "backbone"), [(20, "timm:large"), (3, SMALLER[0]), (1, SMALLER[1])]
)
def test_a_latency_limit_bounds_the_size_or_takes_a_smaller_backbone(plan, speeds, most, backbone):
    result, params = plan(600, left=LARGE, most_milliseconds=most)
    milliseconds = 1000 * speeds[backbone] * Shape.of(params.data.image_size).area
    assert params.model.backbone == backbone
    assert most / 2 < milliseconds == pytest.approx(result.milliseconds) and milliseconds <= most


@pytest.mark.parametrize(
    ("given", "left", "nearest"),
    [
        (LARGE, {}, r"timm:large, with 4\.1"),
        ({}, LARGE | {"model.weights": "random"}, r"timm:large, with 4\.1"),
        ({}, LARGE, rf"{SMALLER[1]}, with 0\.41"),
    ],
)
@pytest.mark.parametrize("most", [0, 0.1])
def test_a_latency_limit_that_nothing_meets_names_the_nearest(
    plan, speeds, given, left, nearest, most
):
    with pytest.raises(CalituneError, match=f"under {most} ms .* nearest is {nearest}"):
        plan(60, given, left, most_milliseconds=most)


def test_a_smaller_backbone_that_does_not_download_is_skipped_and_named(plan, speeds, monkeypatch):
    def fetch_weights(name):
        if name == SMALLER[0]:
            raise CalituneError(f"{name} could not be fetched")

    monkeypatch.setattr(planning, "fetch_weights", fetch_weights)
    with progress.shown(said := io.StringIO()):
        _, params = plan(600, left=LARGE, most_milliseconds=3)
    assert params.model.backbone == SMALLER[1] and SMALLER[0] in said.getvalue()


def test_a_budget_that_nothing_meets_is_reported(plan, speeds):
    result, params = plan(0, LARGE)
    assert (result.strategy, params.finetune.epochs) == ("probe", 0)
    assert "over the budget" in result.reasons[-1]


@pytest.fixture
def replan(tiny, digits, monkeypatch, plan, speeds):
    """Plan for 1,200 far images, which call for every layer, and give the recipe that then runs."""
    monkeypatch.setattr(Classifier, "create", lambda *arguments: tiny)
    info = DatasetInfo(
        classes=list("0123456789"), preprocessing=Preprocessing(size=32, fit="squash")
    )
    random = np.random.default_rng(0)
    train = digits[0].take(random.integers(320, size=1200))
    train = replace(train, targets=random.integers(10, size=1200))  # so that no probe is perfect
    pool = Pool.of(train, digits[1])
    prepared = SimpleNamespace(
        dataset=lambda: info, pool=lambda: pool, split=lambda name: [], unlabelled=list
    )

    def replan(left, minutes, given=()):
        left = LARGE | left
        if math.isfinite(minutes):
            result, _ = plan(minutes, {key: left[key] for key in given}, left)
        else:
            budget = Budget(given=given)
            result = make_plan(parse_params(with_values({}, left)), budget, prepared, "far")
        params = parse_params(with_values({}, left | result.overrides))
        return result, resolve(params.finetune, tiny, 1200, [])

    return replan


@pytest.mark.parametrize(("minutes", "epochs"), [(math.inf, 0), (600, 0), (600, 1)])
def test_what_an_earlier_plan_left_is_replaced_and_named(replan, minutes, epochs):
    left = {"epochs": epochs, "freeze_stages": 2, "unfreeze": "progressive"}
    plan, recipe = replan({f"finetune.{key}": value for key, value in left.items()}, minutes)
    assert plan.strategy == "full" and recipe.epochs > 1
    assert (recipe.freeze_stages, recipe.unfreeze) == (0, "all")
    assert all(
        f"finetune.{key} from {value} to " in plan.reasons[-1] for key, value in left.items()
    )


def test_a_plan_keeps_the_users_values_that_let_its_strategy_run(replan):
    plan, recipe = replan({"finetune.epochs": 3, "finetune.bn_policy": "frozen_stats"}, math.inf)
    assert (plan.strategy, recipe.epochs) == ("full", 3)
    assert "finetune.bn_policy" not in plan.overrides and "changes" not in plan.reasons[-1]
    given = {"finetune.epochs": 3, "finetune.freeze_stages": 1}
    _, recipe = replan(given, 600, given=list(given))
    assert (recipe.epochs, recipe.freeze_stages) == (3, 1)
    plan, recipe = replan({"finetune.epochs": 0}, math.inf, given=["finetune.epochs"])
    assert (plan.strategy, plan.training_seconds, recipe.epochs) == ("probe", 0, 0)
