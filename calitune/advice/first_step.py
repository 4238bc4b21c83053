"""The fine-tune as it stands before its first step, for `calitune inspect`."""

from calitune.network.classifier import Classifier
from calitune.params.schema import Params
from calitune.records.dataset import DatasetInfo
from calitune.records.pool import Pool
from calitune.records.split import Split
from calitune.training.probe import pool_features, solve_probe
from calitune.training.recipe import describe, resolve
from calitune.training.start import starting_model
from calitune.training.trainer import Trainer


def first_step(params: Params, info: DatasetInfo, train: Split, val: Split) -> tuple[Trainer, str]:
    """The trainer, and what each `auto` became."""
    pool = Pool.of(train, val, cross_validate=info.folds > 0)
    model = Classifier.create(params.model, info, params.seed).place()
    if params.model.features == "auto":  # it sets the head's size, and only a probe can settle it
        quick = pool.cut_down()
        model, _ = solve_probe(model, pool_features(model, quick), quick, "auto")
    else:
        model = model.rebuilt(features=params.model.features)
    # Neither the head's values nor the flips change what trains.
    settings = params.finetune.model_copy(update={"head_init": "random", "flips": "none"})
    images = len(pool.training)
    recipe = resolve(settings, model, images, [], pool.is_cross_validated)
    trainer = Trainer(starting_model(model, recipe, Pool.of(train.sample(16), val)), recipe)
    trainer.open_stages(recipe.stages_at(0, images, len(trainer.stages)))
    stages = "every stage" if model.card.features == "all" else "the last stage"
    notes = f"The head reads {model.width:,} features, of {stages}."
    return trainer, f"{notes}\n{describe(settings, recipe, model)}"
