"""The planner: race quick probes, then give the time that is left to fine-tuning the winner.

Without a limit on the time, the project's own backbone and size are the only entrant, and a rule
of thumb says what to train.
"""

import math
import os
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from calitune.core import progress
from calitune.core.callers import as_typed, caller
from calitune.core.errors import CalituneError
from calitune.core.files import scratch_folder
from calitune.core.params import dotted
from calitune.core.pool import Pool
from calitune.core.task import MAIN_SCORE
from calitune.core.workspace import Workspace
from calitune.dataset.prepare import prepare
from calitune.evaluation.metrics import main_score
from calitune.finetune.recipe import Recipe, resolve
from calitune.network.classifier import Classifier
from calitune.network.hub import fetch_weights
from calitune.network.norms import batch_norms
from calitune.network.params import ModelParams
from calitune.pipeline.params import Params
from calitune.planning.race import (
    CANDIDATES,
    FOR_PHONES,
    SIZES,
    Candidate,
    Entrant,
    enter,
    first_sample,
    race,
)
from calitune.planning.timing import SECONDS_A_FILE, Estimate, Job, Speed, time_an_epoch
from calitune.probe.self_training import images_used

Overrides = dict[str, str | int | None]

# What each sets in the `finetune` section.
STRATEGIES: dict[str, Overrides] = {
    "probe": {"epochs": 0},
    "partial": {"freeze_stages": 2, "unfreeze": "all"},
    "progressive": {"freeze_stages": 0, "unfreeze": "progressive", "bn_policy": "frozen_stats"},
    "full": {"freeze_stages": 0, "unfreeze": "all"},
    "scratch": {"freeze_stages": 0, "unfreeze": "all"},
}
SIGNS = {
    "near": "The images look near to pretraining: earlier layers add little to the top features.",
    "far": "The images look far from pretraining: earlier layers add much to the top features.",
}

RACE_PROPORTION = 0.15  # of a budget
SLACK = 0.05  # of a budget: an entrant that proves this much too slow is not worth replacing
LONE_SAMPLE = 800  # images for the quick probe where there is no race
USEFUL_EPOCHS = 3  # a size is raced for fine-tuning if this many fit
LONGEST_RUN = 3  # times the automatic number of epochs
FINETUNE_GAIN = {"near": 0.2, "far": 0.35}  # how much of a probe's loss a long fine-tune removes


@dataclass(frozen=True)
class Budget:
    minutes: float = math.inf  # for planning and the run together
    started: float = 0.0  # a time of `time.perf_counter`
    most_milliseconds: float = math.inf  # of the model, an image
    candidates: Sequence[str] = ()  # backbones to race beside the project's own and the usual ones
    given: Collection[str] = ()  # parameters that the user has just set, such as model.backbone
    startup: float = 0.0  # seconds for a DVC stage to import torch and build a network

    @property
    def is_limited(self) -> bool:
        return math.isfinite(self.minutes)

    def usual_backbones(self) -> Sequence[str]:
        if "model.backbone" in self.given:
            return ()
        return (FOR_PHONES, *CANDIDATES) if math.isfinite(self.most_milliseconds) else CANDIDATES

    def seconds_left(self, slack: float = 0.0) -> float:
        return self.started + 60 * self.minutes * (1 + slack) - time.perf_counter()


@dataclass(frozen=True)
class RaceResult:
    backbone: str
    size: int
    images: int  # of its last quick probe
    score: float
    nll: float
    milliseconds: float  # an image
    epochs: int  # of fine-tuning that would fit
    seconds: float  # of that whole run


@dataclass(frozen=True)
class Plan:
    strategy: str
    domain: str
    reasons: list[str]
    overrides: Overrides
    training_seconds: float  # as `seconds` in the fine-tune's cost.json
    total_seconds: float  # the whole run
    candidates: list[RaceResult]  # the best first


def make_plan(
    params: Params, budget: Budget, workspace: Workspace, domain: str | None = None
) -> Plan:
    """`domain` overrules the measured one. Without a limit, the workspace's prepared data serve."""
    if not budget.is_limited:
        info, held_out = workspace.dataset(), len(workspace.split("test"))
        used = images_used(params.model.self_training, info.task, len(workspace.unlabelled()))
        job = Job(info, workspace.pool(), held_out, budget.startup, unlabelled=used)
        return Planner(params, budget, job, domain).plan()
    with scratch_folder() as folder:  # no variable here may hold the job, which maps its files
        return Planner(params, budget, _fresh_job(params, budget, workspace, folder), domain).plan()


def _fresh_job(params: Params, budget: Budget, workspace: Workspace, folder: Path) -> Job:
    """At the images' own size, since a project's prepared ones may have lost detail."""
    started = time.perf_counter()
    with progress.shown(None):
        at_own_size = params.data.model_copy(
            update={"image_size": "auto", "max_auto_size": max(SIZES)}
        )
        prepared = prepare(at_own_size, folder, workspace.frame, workspace.corrections)
    info, preparing = prepared.info, time.perf_counter() - started
    if workspace.is_project:  # DVC reads the source too
        preparing += SECONDS_A_FILE * sum(len(names) for *_, names in os.walk(params.data.source))
    params.decision.check_classes(info.classes, info.task_name)
    pool = Pool.of(prepared.train, prepared.val, cross_validate=info.folds > 0)
    used = images_used(params.model.self_training, info.task, prepared.unlabelled)
    return Job(info, pool, len(prepared.test), budget.startup, preparing, used)


def rule_of_thumb(images: int, domain: str) -> tuple[str, str]:
    """The strategy for a run that may take any time, and its reason."""
    size = f"{images:,} training images"
    if images > 100_000 and domain == "far":
        from_scratch = caller().overrides({"model.weights": "random"})
        return "full", f"{size} can train every layer. Compare with {from_scratch}."
    if images >= 10_000:
        return "full", f"{size} can train every layer."
    if images >= 1000 and domain == "far":
        return "full", f"Far from pretraining every layer must adapt, and {size} allow it."
    if images >= 1000:
        return "partial", f"Near pretraining the early layers fit, and {size} can train the rest."
    if domain == "far":
        return "progressive", f"Every layer must adapt, but {size} call for doing it gently."
    return "probe", f"Near pretraining, {size} are too few to improve on the features."


@dataclass
class Planner:
    params: Params
    budget: Budget
    job: Job
    domain: str | None
    candidates: dict[str, Candidate] = field(default_factory=dict)  # by backbone
    run_seconds: float = math.inf  # that the race is expected to leave

    def plan(self) -> Plan:
        ranked = self.race()
        winner = ranked[0]
        options, why = self.options(winner)
        strategy, epochs, estimate = self.best_that_fits(winner, options)
        standings = [_standing(winner, estimate, epochs)]
        if self.budget.is_limited:
            standings = [_standing(entrant, *self.prospects(entrant)) for entrant in ranked]

        domain, reasons = self.domain_of(winner), []
        if strategy != "scratch" and self.domain is None:
            option = " --domain overrules this." if caller().has_dvc else ""
            reasons.append(SIGNS[domain] + option)
        reasons.append(
            f"From {standings[0].images:,} images, a quick probe of {winner.name} reaches "
            f"{standings[0].score:.0%} {MAIN_SCORE[self.job.info.task_name]}."
        )
        overrides = self.overrides(winner, strategy, epochs)
        reasons += why + self.use_of_time(options, epochs, estimate) + self.replaced(overrides)
        seconds = estimate.training(epochs), estimate.total(epochs)
        return Plan(strategy, domain, reasons, overrides, *seconds, standings)

    def race(self) -> list[Entrant]:
        """The entrants, the best first."""
        params, budget, info, split = self.params, self.budget, self.job.info, self.job.pool.split
        if not budget.is_limited:
            size = params.data.image_size  # an earlier plan may have changed it since `prepare`
            size = info.preprocessing.size if size == "auto" else size
            own = enter(params.model, info, size, params.seed)
            own.run(split, LONE_SAMPLE, "auto")
            return [own]
        race_seconds = RACE_PROPORTION * 60 * budget.minutes
        deadline = time.perf_counter() + race_seconds
        self.run_seconds = budget.seconds_left() - race_seconds
        entrants = self.entrants(deadline)
        ranked = race(entrants, split, params.model.features, self.rank, deadline, self.shrink)
        if (milliseconds := ranked[0].speed.milliseconds) > budget.most_milliseconds:
            raise CalituneError(
                f"no candidate takes under {budget.most_milliseconds:g} ms an image here. The "
                f"nearest is {ranked[0].name}, with {milliseconds:.2g}."
            )
        return ranked

    def entrants(self, deadline: float) -> list[Entrant]:
        """Each backbone at the largest size that a probe affords, and that a fine-tune does."""
        own, seed = self.params.model, self.params.seed
        info, given = self.job.info, self.budget.given
        sample = first_sample(self.job.pool.split, len(info.classes))
        conditions = [partial(self.affords, self.run_seconds, n) for n in (0, USEFUL_EPOCHS)]
        usual = self.budget.usual_backbones()
        names = dict.fromkeys([*self.budget.candidates, *usual])
        others = [ModelParams(backbone=name) for name in names if name != own.backbone]
        size = self.params.data.image_size
        sizes = (size,) if "data.image_size" in given and size != "auto" else SIZES
        entrants: list[Entrant] = []
        # Weights of the user's own, or none, are a choice that other backbones cannot honour.
        for model in [own, *others] if own.weights == "pretrained" else [own]:
            first_round = sample * sum(entrant.speed.an_image for entrant in entrants)
            if entrants and time.perf_counter() + first_round > deadline:
                progress.say(f"{model.backbone} is skipped: there is no time to race it.")
                continue
            try:
                if model is not own and model.backbone in usual:
                    fetch_weights(model.backbone)
                candidate = self.candidates[model.backbone] = Candidate(model, info, seed, sizes)
            except CalituneError as error:
                progress.say(f"{model.backbone} is skipped: {error}")
                continue
            found = dict.fromkeys(filter(None, map(candidate.largest, conditions)))
            if not found:
                progress.say(f"{model.backbone} is too slow for the budget at every size.")
            entrants += found
        return entrants or [enter(own, info, min(sizes), seed)]

    def affords(self, seconds: float, epochs: int, model: Classifier, speed: Speed) -> bool:
        estimate = speed.estimate(self.job, self.recipe(model, "full", speed.size))
        is_fast_enough = speed.milliseconds <= self.budget.most_milliseconds
        return is_fast_enough and estimate.total(epochs) <= seconds

    def prospects(self, entrant: Entrant) -> tuple[Estimate, int]:
        """A guess at the time of its run, and the epochs that would fit."""
        recipe = self.recipe(entrant.model, "full")
        estimate = entrant.speed.estimate(self.job, recipe)
        return estimate, estimate.epochs_within(self.run_seconds, recipe.epochs)

    def rank(self, entrant: Entrant) -> tuple[float, float]:
        """Last come those that are slower than they were first timed, and no longer fit."""
        estimate, epochs = self.prospects(entrant)
        too_long = estimate.probe - self.budget.seconds_left(SLACK)
        too_slow = entrant.speed.milliseconds - self.budget.most_milliseconds
        gain = FINETUNE_GAIN[self.domain_of(entrant)] * epochs / (epochs + 1)
        return max(0.0, too_long, too_slow), entrant.trial.nll * (1 - gain)

    def shrink(self, entrant: Entrant) -> Entrant | None:
        catching_up = len(entrant.features) * entrant.speed.an_image  # at most
        fits = partial(self.affords, self.budget.seconds_left(SLACK) - catching_up, 0)
        candidate = self.candidates.get(entrant.model.card.backbone.name)
        return candidate.largest(fits) if candidate else None

    def domain_of(self, entrant: Entrant) -> str:
        return self.domain or entrant.trial.domain

    def options(self, winner: Entrant) -> tuple[list[str], list[str]]:
        """The strategies to try, in order, and the reasons for them."""
        if self.recipe(winner.model, "full").epochs == 0:
            return ["probe"], ["You set finetune.epochs to 0."]
        if not winner.model.card.pretrained:
            return ["scratch"], ["model.weights is random, so there is nothing to transfer."]
        if main_score(winner.trial.outputs) >= 0.99:
            return ["probe"], ["That leaves fine-tuning nothing to gain."]
        if self.budget.is_limited:
            return ["full", "partial"], []
        strategy, why = rule_of_thumb(len(self.job.pool.training), self.domain_of(winner))
        return [strategy], [why]

    def best_that_fits(self, winner: Entrant, options: list[str]) -> tuple[str, int, Estimate]:
        """The first option that gets two epochs, or else the one that gets most, or the probe."""
        strategy, epochs = "probe", 0
        estimate = winner.speed.estimate(self.job, self.recipe(winner.model, "probe"))
        for option in options:
            recipe = self.recipe(winner.model, option)
            has_no_time = estimate.probe + estimate.overhead > self.budget.seconds_left()
            if recipe.epochs == 0 or has_no_time:
                break
            epoch = time_an_epoch(winner.model, recipe, self.job.pool)
            timed = winner.speed.estimate(self.job, recipe, epoch)
            fitting = timed.epochs_within(self.budget.seconds_left(), recipe.epochs)
            if fitting > epochs:
                strategy, epochs, estimate = option, fitting, timed
            if epochs >= 2:
                break
        return strategy, epochs, estimate

    def recipe(self, model: Classifier, strategy: str, size: int | None = None) -> Recipe:
        """Its epochs are the most that the plan may choose."""
        pool = self.job.pool
        settings = self.params.finetune.model_copy(update=self.changes(strategy))
        recipe = resolve(settings, model, len(pool.training), [], pool.is_cross_validated, size)
        if self.budget.is_limited and settings.epochs == "auto":
            most = LONGEST_RUN * recipe.epochs  # the plan gives a number, which the folds honour
            return recipe.model_copy(update={"epochs": most, "fold_epochs": most})
        return recipe

    def changes(self, strategy: str) -> Overrides:
        """To the `finetune` section. Epochs that the user has just set stay.

        Those in params.yaml may be an earlier plan's. A budget chooses them anew, and 0 would
        keep any other strategy from running.
        """
        epochs = self.params.finetune.epochs
        is_in_the_way = epochs == 0 or (self.budget.is_limited and epochs != "auto")
        if is_in_the_way and "finetune.epochs" not in self.budget.given:
            return {"epochs": "auto", **STRATEGIES[strategy]}
        return STRATEGIES[strategy]

    def use_of_time(self, options: list[str], epochs: int, estimate: Estimate) -> list[str]:
        if not self.budget.is_limited:
            return []
        if epochs:
            return [f"The time that is left goes to fine-tuning. Epochs: {epochs}."]
        if estimate.probe > self.budget.seconds_left():
            return ["Even this probe is over the budget."]
        return [] if options == ["probe"] else ["The time that is left allows no fine-tuning."]

    def overrides(self, winner: Entrant, strategy: str, epochs: int) -> Overrides:
        overrides = {f"finetune.{key}": value for key, value in self.changes(strategy).items()}
        if not batch_norms(winner.model):
            overrides.pop("finetune.bn_policy", None)
        if strategy == "scratch":
            overrides["model.weights"] = "random"
        if self.budget.is_limited:
            overrides |= {"finetune.epochs": epochs, "data.image_size": winner.speed.size}
            if (backbone := winner.model.card.backbone.name) != self.params.model.backbone:
                overrides |= {"model.backbone": backbone, "model.revision": None}
        return overrides

    def replaced(self, overrides: Overrides) -> list[str]:
        """A reason that names each value, other than a default, that the plan replaces."""
        now, defaults = dotted(self.params.model_dump()), dotted(Params().model_dump())
        changes = [
            f"{key} from {as_typed(now[key])} to {as_typed(value)}"
            for key, value in overrides.items()
            if now[key] not in (value, defaults[key])
        ]
        return [f"This plan changes {', '.join(changes)}."] if changes else []


def _standing(entrant: Entrant, estimate: Estimate, epochs: int) -> RaceResult:
    return RaceResult(
        backbone=entrant.model.card.backbone.name,
        size=entrant.speed.size,
        images=len(entrant.trial.outputs),
        score=main_score(entrant.trial.outputs),
        nll=entrant.trial.nll,
        milliseconds=entrant.speed.milliseconds,
        epochs=epochs,
        seconds=estimate.total(epochs),
    )
