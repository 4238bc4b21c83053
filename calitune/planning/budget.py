"""The best run that fits a budget: race the candidates, then fine-tune in the time that is left."""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from calitune.core import progress
from calitune.core.errors import CalituneError
from calitune.core.pool import Pool
from calitune.dataset.prepare import prepare
from calitune.finetune.recipe import Recipe
from calitune.network.classifier import Classifier
from calitune.network.params import ModelParams
from calitune.pipeline.params import Params
from calitune.planning.plan import Overrides, Plan, Planner, Standing, settled_strategy
from calitune.planning.race import CANDIDATES, SIZES, Candidate, Entrant, enter, first_sample, race
from calitune.planning.timing import Estimate, Job, Speed

RACE_SHARE = 0.15  # of a budget
SLACK = 0.05  # of a budget: an entrant that proves this much too slow is not worth replacing
USEFUL_EPOCHS = 3  # a size is raced for fine-tuning if this many fit
LONGEST_RUN = 3  # times the automatic number of epochs
FINETUNE_GAIN = {"near": 0.2, "far": 0.35}  # the share of a probe's loss that a long one removes


@dataclass(frozen=True)
class Budget:
    minutes: float  # for planning and the run together
    started: float  # a time of `time.perf_counter`
    most_milliseconds: float = math.inf  # of the model, an image
    candidates: Sequence[str] = ()  # backbones to race beside the project's own and the usual ones
    given: Collection[str] = ()  # parameters that the user has just set, such as model.backbone
    startup: float = 0.0  # seconds for a stage to import torch and build a network
    hashing: float = 0.0  # seconds for DVC to read the source

    def seconds_left(self) -> float:
        return self.started + 60 * self.minutes - time.perf_counter()


def plan_within(
    budget: Budget,
    params: Params,
    frame: pd.DataFrame | None = None,
    corrections: Path | None = None,
    domain: str | None = None,
) -> Plan:
    """The images are prepared afresh, since a project's own may have lost detail to its size."""
    started = time.perf_counter()
    with TemporaryDirectory(prefix="calitune-", ignore_cleanup_errors=True) as scratch:
        with progress.shown(None):
            at_own_size = params.data.model_copy(update={"image_size": "auto"})
            prepared = prepare(at_own_size, Path(scratch), frame, corrections)
        info, preparing = prepared.info, budget.hashing + time.perf_counter() - started
        params.check_classes(info.classes, info.task_name)
        pool = Pool.of(prepared.train, prepared.val, cross_validate=info.folds > 0)
        job = Job(pool, len(prepared.test), budget.startup, preparing)
        if "finetune.epochs" not in budget.given:  # it may be an earlier plan's
            any_length = params.finetune.model_copy(update={"epochs": "auto"})
            params = params.model_copy(update={"finetune": any_length})
        return _race_and_spend(Planner(params, info, job, domain), budget)


def _most_epochs(planner: Planner, recipe: Recipe) -> int:
    return recipe.epochs * (LONGEST_RUN if planner.params.finetune.epochs == "auto" else 1)


def _race_and_spend(planner: Planner, budget: Budget) -> Plan:
    race_seconds = RACE_SHARE * 60 * budget.minutes
    deadline = time.perf_counter() + race_seconds
    for_run = budget.seconds_left() - race_seconds

    def prospects(entrant: Entrant) -> tuple[Estimate, int]:
        recipe = planner.recipe(entrant.model, "full")
        estimate = entrant.speed.estimate(planner.job, recipe)
        return estimate, estimate.epochs_within(for_run, _most_epochs(planner, recipe))

    def allowed_seconds() -> float:
        return budget.seconds_left() + SLACK * 60 * budget.minutes

    def rank(entrant: Entrant) -> tuple[float, float]:
        """Last come those that are slower than they were first timed, and no longer fit."""
        estimate, epochs = prospects(entrant)
        too_long = estimate.probe - allowed_seconds()
        too_slow = entrant.speed.milliseconds - budget.most_milliseconds
        gain = FINETUNE_GAIN[planner.domain_of(entrant)] * epochs / (epochs + 1)
        return max(0.0, too_long, too_slow), entrant.trial.nll * (1 - gain)

    def shrink(entrant: Entrant) -> Entrant | None:
        catching_up = len(entrant.features) * entrant.speed.an_image  # at most
        fits = partial(_affords, planner, budget, allowed_seconds() - catching_up, 0)
        candidate = candidates.get(entrant.model.card.backbone.name)
        return candidate.largest(fits) if candidate else None

    entrants, candidates = _entrants(planner, budget, for_run, deadline)
    pool, stages = planner.job.pool.split, planner.params.model.features
    ranked = race(entrants, pool, stages, rank, deadline, shrink)
    best = ranked[0]
    if best.speed.milliseconds > budget.most_milliseconds:
        raise CalituneError(
            f"no candidate takes under {budget.most_milliseconds:g} ms an image here. The nearest "
            f"is {best.name}, with {best.speed.milliseconds:.2g}."
        )
    standings = [Standing.of(entrant, *prospects(entrant)) for entrant in ranked]
    return replace(_spend(planner, best, budget), candidates=standings)


def _affords(
    planner: Planner, budget: Budget, seconds: float, epochs: int, model: Classifier, speed: Speed
) -> bool:
    estimate = speed.estimate(planner.job, planner.recipe(model, "full", speed.size))
    return speed.milliseconds <= budget.most_milliseconds and estimate.total(epochs) <= seconds


def _entrants(
    planner: Planner, budget: Budget, for_run: float, deadline: float
) -> tuple[list[Entrant], dict[str, Candidate]]:
    """Each backbone at the largest size that a probe affords, and that a fine-tune does."""
    own, seed, info = planner.params.model, planner.params.seed, planner.info
    sample = first_sample(planner.job.pool.split, len(info.classes))
    conditions = [partial(_affords, planner, budget, for_run, n) for n in (0, USEFUL_EPOCHS)]
    usual = () if "model.backbone" in budget.given else CANDIDATES
    names = dict.fromkeys([*budget.candidates, *usual])
    others = [ModelParams(backbone=name) for name in names if name != own.backbone]
    size = planner.params.data.image_size
    sizes = (size,) if "data.image_size" in budget.given and size != "auto" else SIZES
    entrants: list[Entrant] = []
    candidates: dict[str, Candidate] = {}
    # Weights of the user's own, or none, are a choice that other backbones cannot honour.
    for model in [own, *others] if own.weights == "pretrained" else [own]:
        first_round = sample * sum(entrant.speed.an_image for entrant in entrants)
        if model is not own and time.perf_counter() + first_round > deadline:
            progress.say(f"{model.backbone} is skipped: there is no time to race it.")
            continue
        try:
            candidate = candidates[model.backbone] = Candidate(model, info, seed, sizes)
        except CalituneError as error:
            progress.say(f"{model.backbone} is skipped: {error}")
            continue
        found = dict.fromkeys(filter(None, map(candidate.largest, conditions)))
        if not found:
            progress.say(f"{model.backbone} is too slow for the budget at every size.")
        entrants += found
    return entrants or [enter(own, info, min(sizes), seed)], candidates


def _spend(planner: Planner, winner: Entrant, budget: Budget) -> Plan:
    """Give the time that is left to fine-tuning: of every layer, or else of the top ones."""
    settled = settled_strategy(winner)
    reasons, options = ([settled[1]], [settled[0]]) if settled else ([], ["full", "partial"])
    strategy, epochs = "probe", 0
    estimate = planner.timed(winner, planner.recipe(winner.model, "probe"))
    for option in options:
        recipe = planner.recipe(winner.model, option)
        if recipe.epochs == 0 or estimate.probe + estimate.overhead > budget.seconds_left():
            break
        timed = planner.timed(winner, recipe)
        fitting = timed.epochs_within(budget.seconds_left(), _most_epochs(planner, recipe))
        if fitting > epochs:
            strategy, epochs, estimate = option, fitting, timed
        if epochs >= 2:
            break
    if epochs:
        reasons.append(f"The time that is left goes to fine-tuning. Epochs: {epochs}.")
    elif estimate.probe > budget.seconds_left():
        reasons.append("Even this probe is over the budget.")
    elif options != ["probe"]:
        reasons.append("The time that is left allows no fine-tuning.")

    changes: Overrides = {"finetune.epochs": epochs, "data.image_size": winner.speed.size}
    if (backbone := winner.model.card.backbone.name) != planner.params.model.backbone:
        changes |= {"model.backbone": backbone, "model.revision": None}
    plan = planner.plan(winner, strategy, reasons, estimate, epochs)
    return replace(plan, overrides=plan.overrides | changes)
