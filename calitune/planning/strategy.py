"""Which layers to train where time is no limit: a rule of thumb, and a quick probe."""

from collections.abc import Collection

import numpy as np

from calitune.core.callers import caller
from calitune.core.pool import Pool
from calitune.core.task import MAIN_SCORE
from calitune.evaluation.metrics import main_score
from calitune.network.classifier import Classifier
from calitune.network.inference import features_of, fuse_batchnorm
from calitune.network.norms import batch_norms
from calitune.pipeline.params import Params
from calitune.probe.ridge import as_head_reads, fresh_probe

Changes = dict[str, object]  # to the `finetune` section

STRATEGIES: dict[str, Changes] = {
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
SAMPLE = 800  # images for the quick probe
PENALTIES = (0.1, 1.0)
FAR = 0.85  # the loss of a head on every backbone stage, at most, over that of a head on the last


def choose_strategy(
    params: Params, given: Collection[str], model: Classifier, pool: Pool, domain: str | None
) -> tuple[str, str, list[str], Changes]:
    """The strategy, the domain, the reasons, and what to change. `given` are keys just set."""
    sample, task = pool.split.sample(SAMPLE), model.card.task
    features = features_of(fuse_batchnorm(model), sample.images, "features")
    trials = {
        stages: [
            fresh_probe(as_head_reads(model.card, features, stages), sample, task, penalty)
            for penalty in PENALTIES
        ]
        for stages in ("last", "all")
    }
    losses = np.array([[trial.least_nll() for trial in each] for each in trials.values()])
    score = main_score([*trials["last"], *trials["all"]][losses.argmin()])

    reasons = []
    if domain is None:
        domain = "far" if losses[1].min() < FAR * losses[0].min() else "near"
        reasons += [f"{SIGNS[domain]} --domain overrules this."] * model.card.pretrained
    reasons.append(
        f"From {len(sample):,} images, a quick probe of {params.model.backbone} at {model.size} "
        f"reaches {score:.0%} {MAIN_SCORE[task.name]}."
    )
    if params.finetune.epochs == 0 and "finetune.epochs" in given:
        strategy, why = "probe", "You set finetune.epochs to 0."
    elif not model.card.pretrained:
        strategy, why = "scratch", "model.weights is random, so there is nothing to transfer."
    elif score >= 0.99:
        strategy, why = "probe", "That leaves fine-tuning nothing to gain."
    else:
        strategy, why = rule_of_thumb(len(pool.training), domain)
    # Epochs of 0 may be an earlier plan's, and would keep any other strategy from running.
    changes: Changes = {"epochs": "auto"} if params.finetune.epochs == 0 else {}
    changes |= STRATEGIES[strategy]
    if not batch_norms(model):
        changes.pop("bn_policy", None)
    return strategy, domain, [*reasons, why], changes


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
