"""The probe and the recipe that a fine-tune would start from, found without running a stage."""

from dataclasses import dataclass

from calitune.core import paths
from calitune.core.pool import Pool
from calitune.core.workspace import Workspace
from calitune.finetune.flips import safe_flips
from calitune.finetune.recipe import Recipe, resolve
from calitune.finetune.run import leaves_little_to_gain
from calitune.network.classifier import Classifier
from calitune.pipeline.params import Params
from calitune.probe.probe import train_probe
from calitune.probe.self_training import try_self_training


@dataclass(frozen=True)
class Preview:
    probe: Classifier
    pool: Pool  # what the probe learnt from, which may be a subsample
    recipe: Recipe  # for all the images


def preview(params: Params, workspace: Workspace) -> Preview:
    """Under cross-validation the recipe depends on how good the probe is, so that is the real one.

    Otherwise a rough probe of a subsample serves.
    """
    whole, model = workspace.pool(), params.model
    pool = whole if whole.is_cross_validated else whole.cut_down()
    cache = workspace.between_runs(paths.FEATURE_CACHE)
    blank = Classifier.create(model, workspace.dataset(), params.seed).place()
    probe = train_probe(blank, pool, model.features, cache, model.pooling)
    if whole.is_cross_validated:
        unlabelled = workspace.unlabelled()
        probe, _ = try_self_training(probe, pool, unlabelled, model.self_training, cache)
    flips = safe_flips(probe, pool, cache) if params.finetune.flips == "auto" else []
    images, is_good = len(whole.training), leaves_little_to_gain(probe.val)
    recipe = resolve(params.finetune, probe.model, images, flips, whole.is_cross_validated, is_good)
    return Preview(probe.model, pool, recipe)
