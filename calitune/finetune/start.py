"""The model that a fine-tune starts from."""

import copy

import torch
from torch import nn

from calitune.core.pool import Pool
from calitune.core.split import Split
from calitune.finetune.recipe import Recipe
from calitune.network import norms
from calitune.network.classifier import Classifier
from calitune.network.device import send
from calitune.network.heads import start_from
from calitune.probe.probe import pool_features, solve_probe

REFITTING = ("train", "groupnorm")  # policies that change the features before the first step
NORM_FIT_PIXELS = 2**21  # 512 images of 64 px
SMOOTHED_SCALE = 0.55  # about the temperature that a smoothed fine-tune ends with


def starting_model(probe: Classifier, recipe: Recipe, pool: Pool) -> Classifier:
    """A copy of the probe with the norm layers and the head that `recipe` asks for."""
    model = copy.deepcopy(probe)
    if recipe.bn_policy in REFITTING and norms.batch_norms(model):
        _adapt_norms(model, recipe, pool.split.take(pool.training))
        if recipe.head_init == "probe":
            model, _ = solve_probe(model, pool_features(model, pool), pool, model.card.features)
    solved = model.head
    if recipe.head == "mlp":
        model.replace_head(recipe.head_width, recipe.head_dropout)
    else:
        model.replace_head(width=0, dropout=0.0)
    if recipe.head_init == "probe":
        assert isinstance(solved, nn.Linear)
        if model.card.features == "all" and recipe.label_smoothing:
            _soften(solved)
        start_from(model.head, solved)
    model.update_card(training=recipe.model_dump())
    return model


@torch.no_grad()
def _soften(head: nn.Linear) -> None:
    """Label smoothing asks for smaller logits than a probe gives, and changes no label by that.

    Left to the optimizer, the first steps would bend the backbone to shrink them.
    """
    head.weight.mul_(SMOOTHED_SCALE)
    head.bias.mul_(SMOOTHED_SCALE)


def _adapt_norms(model: Classifier, recipe: Recipe, train: Split) -> None:
    sample = train.sample(max(16, NORM_FIT_PIXELS // model.card.backbone.size**2))
    images = send(sample.batch(), model.device)
    if recipe.bn_policy == "groupnorm":
        if model.card.pretrained:
            norms.convert_to_groupnorm(model, images)
        else:
            norms.swap_in_groupnorm(model)
        model.update_card(groupnorm=True)
    elif recipe.head_init == "probe":
        stages = model.stages()
        first_to_train = [stages[i] for i in recipe.stages_at(0, len(train), len(stages))]
        norms.estimate_statistics(model, model.norms_of(first_to_train), images)
