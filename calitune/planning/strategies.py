"""The ways to transfer, and rules of thumb for choosing among them."""

from calitune.core.callers import caller
from calitune.evaluation.metrics import main_score
from calitune.finetune.params import FinetuneParams
from calitune.planning.race import Entrant, Trial

Overrides = dict[str, str | int | None]

# What each sets in the `finetune` section.
STRATEGIES: dict[str, Overrides] = {
    "probe": {"epochs": 0},
    "partial": {"freeze_stages": 2, "unfreeze": "all"},
    "progressive": {"freeze_stages": 0, "unfreeze": "progressive", "bn_policy": "frozen_stats"},
    "full": {"freeze_stages": 0, "unfreeze": "all"},
    "scratch": {"freeze_stages": 0, "unfreeze": "all"},
}
FAR = 0.85  # the loss of a head on every backbone stage, at most, over that of a head on the last
SIGNS = {
    "near": "The images look near to pretraining: earlier layers add little to the top features.",
    "far": "The images look far from pretraining: earlier layers add much to the top features.",
}


def left_by_a_plan(settings: FinetuneParams) -> list[str]:
    """The settings that an earlier plan may have written, and that not every strategy sets."""
    left = [] if settings.epochs == "auto" else ["epochs"]
    if settings.bn_policy in {strategy.get("bn_policy") for strategy in STRATEGIES.values()}:
        left.append("bn_policy")
    return left


def measured_domain(trial: Trial) -> str:
    """Top features that suit the images leave the earlier backbone stages little to add."""
    return "far" if trial.nll < FAR * trial.last_stage_nll else "near"


def settled_strategy(entrant: Entrant) -> tuple[str, str] | None:
    """One that holds whatever the domain and the time, and its reason."""
    if not entrant.model.card.pretrained:
        return "scratch", "model.weights is random, so there is nothing to transfer."
    if main_score(entrant.trial.outputs) >= 0.99:
        return "probe", "That leaves fine-tuning nothing to gain."
    return None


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
