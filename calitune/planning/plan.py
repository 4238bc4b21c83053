"""Which way to transfer: rules of thumb, which a quick probe may overrule."""

from dataclasses import dataclass

from calitune.core.dataset import DatasetInfo
from calitune.evaluation.scores import MAIN_SCORE, main_score
from calitune.finetune.recipe import Recipe, resolve
from calitune.network.classifier import Classifier
from calitune.pipeline.params import Params
from calitune.planning.race import Entrant, enter
from calitune.planning.timing import Estimate, Job, time_an_epoch

Overrides = dict[str, str | int | None]

STRATEGIES: dict[str, Overrides] = {
    "probe": {"epochs": 0},
    "partial": {"freeze_stages": 2, "unfreeze": "all"},
    "progressive": {"freeze_stages": 0, "unfreeze": "progressive", "bn_policy": "frozen_stats"},
    "full": {"freeze_stages": 0, "unfreeze": "all"},
    "scratch": {"freeze_stages": 0, "unfreeze": "all"},
}
QUICK_PROBE_IMAGES = 800
FAR = 0.85  # the loss of a head on every stage, at most, as a share of the last stage's
SIGNS = {
    "near": "The images look near to pretraining: earlier stages add little to the top features.",
    "far": "The images look far from pretraining: earlier stages add much to the top features.",
}


@dataclass(frozen=True)
class Standing:
    backbone: str
    size: int
    images: int  # of its last quick probe
    score: float
    nll: float
    milliseconds: float  # an image
    epochs: int  # of fine-tuning that would fit
    seconds: float  # of that whole run

    @classmethod
    def of(cls, entrant: Entrant, estimate: Estimate, epochs: int) -> "Standing":
        return cls(
            backbone=entrant.model.card.backbone.name,
            size=entrant.speed.size,
            images=len(entrant.trial.outputs),
            score=main_score(entrant.trial.outputs),
            nll=entrant.trial.nll,
            milliseconds=entrant.speed.milliseconds,
            epochs=epochs,
            seconds=estimate.total(epochs),
        )


@dataclass(frozen=True)
class Plan:
    strategy: str
    domain: str
    reasons: list[str]
    overrides: Overrides
    training_seconds: float  # as `seconds` in the fine-tune's cost.json
    total_seconds: float  # the whole run
    candidates: list[Standing]  # the best first


def rule_of_thumb(images: int, domain: str) -> tuple[str, str]:
    size = f"{images:,} training images"
    if images > 100_000 and domain == "far":
        return "full", f"{size} can train every layer. Compare with -S model.weights=random."
    if images >= 10_000:
        return "full", f"{size} can train every layer."
    if images >= 1000 and domain == "far":
        return "full", f"Far from pretraining every layer must adapt, and {size} allow it."
    if images >= 1000:
        return "partial", f"Near pretraining the early layers fit, and {size} can train the rest."
    if domain == "far":
        return "progressive", f"Every layer must adapt, but {size} call for doing it gently."
    return "probe", f"Near pretraining, {size} are too few to improve on the features."


def settled_strategy(entrant: Entrant) -> tuple[str, str] | None:
    """One that holds whatever the domain and the time, and its reason."""
    if not entrant.model.card.pretrained:
        return "scratch", "model.weights is random, so there is nothing to transfer."
    if main_score(entrant.trial.outputs) >= 0.99:
        return "probe", "That leaves fine-tuning nothing to gain."
    return None


@dataclass(frozen=True)
class Planner:
    params: Params
    info: DatasetInfo
    job: Job
    domain: str | None = None  # the user's word, which overrules the measured one

    def by_rules(self) -> Plan:
        """For the project's own backbone and size, however long it takes."""
        params, pool = self.params, self.job.pool
        own = enter(params.model, self.info, self.info.preprocessing.size, params.seed)
        own.run(pool.split, QUICK_PROBE_IMAGES, "auto")
        by_rule = rule_of_thumb(len(pool.training), self.domain_of(own))
        strategy, why = settled_strategy(own) or by_rule
        recipe = self.recipe(own.model, strategy)
        return self.plan(own, strategy, [why], self.timed(own, recipe), recipe.epochs)

    def domain_of(self, entrant: Entrant) -> str:
        """Top features that suit the images leave the earlier stages little to add."""
        is_far = entrant.trial.nll < FAR * entrant.trial.last_stage_nll
        return self.domain or ("far" if is_far else "near")

    def recipe(self, model: Classifier, strategy: str, size: int | None = None) -> Recipe:
        pool, settings = self.job.pool, self.params.finetune.model_copy(update=STRATEGIES[strategy])
        return resolve(settings, model, len(pool.training), [], pool.is_cross_validated, size)

    def timed(self, entrant: Entrant, recipe: Recipe) -> Estimate:
        epoch = time_an_epoch(entrant.model, recipe, self.job.pool) if recipe.epochs else 0.0
        return entrant.speed.estimate(self.job, recipe, epoch)

    def plan(
        self, chosen: Entrant, strategy: str, why: list[str], estimate: Estimate, epochs: int
    ) -> Plan:
        standing, domain = Standing.of(chosen, estimate, epochs), self.domain_of(chosen)
        reasons = [
            f"From {standing.images:,} images, a quick probe of {chosen.name} reaches "
            f"{standing.score:.0%} {MAIN_SCORE[self.info.task_name]}.",
            *why,
        ]
        overrides = {f"finetune.{key}": value for key, value in STRATEGIES[strategy].items()}
        if strategy == "scratch":
            overrides["model.weights"] = "random"
        elif self.domain is None:
            reasons.insert(0, f"{SIGNS[domain]} --domain overrules this.")
        seconds = estimate.training(epochs), estimate.total(epochs)
        return Plan(strategy, domain, reasons, overrides, *seconds, [standing])
