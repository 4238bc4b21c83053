"""The model that a fine-tune starts from."""

import copy

from torch import nn

from calitune.dataset.store import Store
from calitune.network import norms
from calitune.network.classifier import Classifier
from calitune.network.device import send
from calitune.network.heads import start_from
from calitune.training.probe import fit_probe
from calitune.training.recipe import Recipe

REFITTING = ("train", "groupnorm")  # policies that change the features before the first step
NORM_FIT_PIXELS = 2**21  # 512 images of 64 px


def starting_model(probe: Classifier, recipe: Recipe, train: Store, val: Store) -> Classifier:
    """A copy of the probe with the norm layers and the head that `recipe` asks for."""
    model = copy.deepcopy(probe)
    if recipe.bn_policy in REFITTING and norms.batch_norms(model):
        _adapt_norms(model, recipe, train)
        if recipe.head_init == "probe":
            fit_probe(model, train, val)
    solved = model.head
    hidden = (recipe.head_width, recipe.head_dropout) if recipe.head == "mlp" else (0, 0.0)
    model.replace_head(*hidden)
    if recipe.head_init == "probe":
        assert isinstance(solved, nn.Linear)
        start_from(model.head, solved)
    model.describe(training=recipe.model_dump())
    return model


def _adapt_norms(model: Classifier, recipe: Recipe, train: Store) -> None:
    sample = train.sample(max(16, NORM_FIT_PIXELS // model.card.backbone.size**2))
    images = send(sample.images, model.device)
    if recipe.bn_policy == "groupnorm":
        if model.card.pretrained:
            norms.convert_to_groupnorm(model, images)
        else:
            norms.swap_in_groupnorm(model)
        model.to(model.device).describe(groupnorm=True)
    elif recipe.head_init == "probe":
        stages = model.stages()
        first = [stages[index] for index in recipe.stages_at(0, len(train), len(stages))]
        owners = {name.rpartition(".")[0] for stage in first for name in stage.parameters}
        updated = [norm for name, norm in norms.batch_norms(model).items() if name in owners]
        norms.estimate_statistics(model, updated, images)
