"""`calitune plan`: the size and the epochs that fit a time or, without one, what to train."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, replace

from calitune.core import progress
from calitune.core.callers import as_typed
from calitune.core.dataset import DatasetInfo, Preprocessing
from calitune.core.errors import CalituneError
from calitune.core.params import dotted
from calitune.core.shape import Shape
from calitune.core.work import (
    GENEROUS,
    SMALLEST_SIDE,
    THRIFTY,
    USUAL_WORK,
    Workload,
    size_and_epochs,
)
from calitune.core.workspace import Workspace
from calitune.finetune.families import family_of
from calitune.finetune.recipe import resolve
from calitune.network.classifier import Classifier
from calitune.network.hub import fetch_weights
from calitune.network.params import RESNET_18, ModelParams
from calitune.pipeline.params import Params
from calitune.planning.strategy import STRATEGIES, choose_strategy
from calitune.planning.timing import Speed, measure_speed, time_a_pass
from calitune.planning.workload import workload_of
from calitune.probe.self_training import images_used

SMALLER = (RESNET_18, "timm:mobilenetv3_small_100.lamb_in1k")  # tried in turn, for --max-ms
# A run's fixed cost, in start-ups of a stage that imports torch: three such, the others, and DVC.
STARTUPS = 5.5
SECONDS_PER_IMAGE = 0.004  # outside the network: hashing, decoding and solving the probe's head


@dataclass(frozen=True)
class Budget:
    minutes: float = math.inf  # for planning and the run together
    started: float = 0.0  # a time of `time.perf_counter`
    most_milliseconds: float = math.inf  # of the model, per image
    given: Collection[str] = ()  # parameters that the user has just set, such as model.backbone
    startup: float = 0.0  # seconds for a DVC stage to import torch and build a network

    def fixed_seconds(self, load: Workload) -> float:
        return STARTUPS * self.startup + SECONDS_PER_IMAGE * (load.images + load.others)

    def work(self, load: Workload, speed: Speed) -> float:
        """The pixels that can pass through the network in the time that is left."""
        left = self.started + 60 * self.minutes - time.perf_counter()
        return (left - self.fixed_seconds(load)) / speed.forward


@dataclass(frozen=True)
class Plan:
    strategy: str
    domain: str | None  # None where it played no part
    reasons: list[str]
    overrides: dict[str, object]
    training_seconds: float  # as `seconds` in the fine-tune's cost.json
    total_seconds: float  # the whole run
    milliseconds: float  # of the model, per image


def make_plan(
    params: Params, budget: Budget, workspace: Workspace, domain: str | None = None
) -> Plan:
    """`domain` overrules the measured one. Without a limit, the workspace's prepared data serve."""
    if math.isfinite(budget.minutes):
        load = workload_of(params.data, workspace.frame, workspace.corrections)
        return _for_a_time(params, budget, load)
    info, pool, asked = workspace.dataset(), workspace.pool(), params.data.image_size
    size = info.input_size if asked == "auto" else Shape.of(asked)  # it may have changed since
    model = Classifier.create(params.model, info.replace(input_size=size), params.seed).place()
    strategy, domain, reasons, changes = choose_strategy(params, budget.given, model, pool, domain)
    settings = params.finetune.model_copy(update=changes)
    recipe = resolve(settings, model, len(pool.training), [], pool.is_cross_validated)
    speed = measure_speed(_blank(params.model, size), recipe)
    used = images_used(params.model.self_training, info.task, len(workspace.unlabelled()))
    load = Workload(
        len(pool.split), len(workspace.split("test")), info.folds, size, unlabelled=used
    )
    overrides = dotted({"finetune": changes})
    if strategy == "scratch":
        overrides["model.weights"] = "random"
    times = _times(load, budget, speed, size, recipe.epochs)
    return Plan(strategy, domain, reasons + _replaced(params, overrides), overrides, *times)


def _for_a_time(params: Params, budget: Budget, load: Workload) -> Plan:
    sides = params.data.image_size if "data.image_size" in budget.given else "auto"
    fixed = None if sides == "auto" else Shape.of(sides)
    first = fixed or size_and_epochs(load, USUAL_WORK, THRIFTY)[0]
    model, largest = _quick_enough(params.model, budget, first, fixed)
    limits = replace(GENEROUS, side=int(min(largest, GENEROUS.side)))
    if "data.max_auto_size" in budget.given:
        limits = replace(limits, side=min(limits.side, params.data.max_auto_size))

    # An earlier plan may have frozen stages, and this one is for every layer.
    opened = {
        key: value
        for key, value in STRATEGIES["full"].items()
        if f"finetune.{key}" not in budget.given and getattr(params.finetune, key) != value
    }
    settings = params.finetune.model_copy(update=opened | {"flips": "none"})
    speed = measure_speed(model, resolve(settings, model, load.images, [], bool(load.folds)))
    length = family_of(model).length if model.card.pretrained else 2
    used = images_used(params.model.self_training, model.card.task, load.unlabelled)
    load = replace(load, length=length, step=speed.step, unlabelled=used)
    work = budget.work(load, speed)
    asked = params.finetune.epochs if "finetune.epochs" in budget.given else "auto"
    size, epochs = size_and_epochs(load, work, limits, fixed, None if asked == "auto" else asked)

    overrides: dict[str, object] = {"data.image_size": size.plain(), "finetune.epochs": epochs}
    overrides |= dotted({"finetune": opened}) if opened and epochs else {}
    times = _times(load, budget, speed, size, epochs)
    reasons = [f"The size is {size}, for about {load.images:,} images of {load.own}."]
    if (backbone := model.card.backbone.name) != params.model.backbone:
        overrides |= {"model.backbone": backbone, "model.revision": None}
        reasons.append(f"{params.model.backbone} is too slow for --max-ms, and {backbone} is not.")
    if load.passes(epochs) * size.area > work:
        reasons.append("Even this probe is over the budget.")
    elif epochs:
        reasons.append(f"The time that is left goes to fine-tuning. Epochs: {epochs}.")
    elif asked != 0:
        reasons.append("The time that is left allows no fine-tuning.")
    strategy = ("full" if model.card.pretrained else "scratch") if epochs else "probe"
    return Plan(strategy, None, reasons + _replaced(params, overrides), overrides, *times)


def _quick_enough(
    own: ModelParams, budget: Budget, size: Shape, fixed: Shape | None
) -> tuple[Classifier, float]:
    """The first backbone that can keep within --max-ms, and the largest side at which it does."""
    # Weights of the user's own, or none, are a choice that other backbones cannot honour.
    may_change = own.weights == "pretrained" and "model.backbone" not in budget.given
    others = [ModelParams(backbone=name) for name in SMALLER if name != own.backbone and may_change]
    smallest = fixed.side if fixed else SMALLEST_SIDE
    milliseconds = {}  # of each backbone, at the smallest size
    for params in [own, *others]:
        try:
            if params is not own:
                fetch_weights(params.backbone)
        except CalituneError as error:
            progress.say(f"{error}, so it is skipped.")
            continue
        model = _blank(params, size)
        if not math.isfinite(budget.most_milliseconds):
            return model, math.inf
        per_pixel = 1000 * time_a_pass(model)
        side = math.sqrt(budget.most_milliseconds / per_pixel)
        if smallest <= side < size.side:  # small pictures cost more per pixel
            per_pixel = 1000 * time_a_pass(_blank(params, size.within(side)))
            side = math.sqrt(budget.most_milliseconds / per_pixel)
        if side >= smallest:
            return model, side
        milliseconds[params.backbone] = per_pixel * smallest**2
    nearest = min(milliseconds, key=milliseconds.__getitem__)
    raise CalituneError(
        f"no model takes under {budget.most_milliseconds:g} ms per image here. The nearest is "
        f"{nearest}, with {milliseconds[nearest]:.2g}."
    )


def _blank(params: ModelParams, size: Shape) -> Classifier:
    preprocessing = Preprocessing(size=size, fit="squash")
    info = DatasetInfo(classes=["unused", "head"], preprocessing=preprocessing)
    return Classifier.create(params, info, seed=0).place()


def _times(
    load: Workload, budget: Budget, speed: Speed, size: Shape, epochs: int
) -> tuple[float, float, float]:
    """The seconds of fine-tuning and of the whole run, and the milliseconds per image."""
    load, per_image = replace(load, step=speed.step), speed.forward * size.area
    total = budget.fixed_seconds(load) + load.passes(epochs) * per_image
    return load.training(epochs) * per_image, total, 1000 * per_image


def _replaced(params: Params, overrides: dict[str, object]) -> list[str]:
    """A reason that names each value, other than a default, that the plan replaces."""
    now, defaults = dotted(params.model_dump()), dotted(Params().model_dump())
    changes = [
        f"{key} from {as_typed(now[key])} to {as_typed(value)}"
        for key, value in overrides.items()
        if now[key] not in (value, defaults[key])
    ]
    return [f"This plan changes {', '.join(changes)}."] if changes else []
