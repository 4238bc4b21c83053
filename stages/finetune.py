"""The ceiling of transfer learning: train every layer, starting from the probe's head.

Early layers hold general features, so the learning rate falls with each step down from the head
(finetune/learning_rates.py). Few images cannot support new BatchNorm statistics, so a policy says
which parts of those layers learn (finetune/batchnorm.py).
"""

import os
from functools import partial

import numpy as np

from calitune.core import paths, progress
from calitune.core.card import Cost
from calitune.core.records import write
from calitune.core.workspace import Workspace
from calitune.finetune.stored import Changes
from calitune.pipeline.early_checks import check_decision
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage


def main(params: Params, workspace: Workspace) -> None:
    check_decision(params, workspace)
    if params.finetune.epochs == 0:
        keep_the_probe(workspace)
    else:
        train(params, workspace)


def train(params: Params, workspace: Workspace) -> None:
    # torch takes seconds to import, which a run of no epochs is spared.
    from calitune.finetune import processes
    from calitune.finetune.changes import measure_changes
    from calitune.finetune.run import choose_recipe, finetune
    from calitune.probe.probe import Trained
    from calitune.probe.self_training import load_teachers

    checkpoints = workspace.between_runs(paths.CHECKPOINTS)
    with processes.joined(workspace.is_project):  # under torchrun, a project has several
        probe, pool = Trained.load(workspace, "probe"), workspace.pool()
        cache = workspace.between_runs(paths.FEATURE_CACHE)
        recipe = choose_recipe(probe, pool, params.finetune, cache)
        tuned = finetune(probe, pool, recipe, params.seed, checkpoints, load_teachers(workspace))

        if processes.is_first():
            tuned.save(workspace, "finetune")
            workspace.save_features("finetune", "folds", tuned.fold_features)
            tuned.cost.save(workspace / paths.cost("finetune"), exact=False)
            write(workspace / paths.HISTORY, tuned.history, exact=False)
            measure_changes(probe.model, tuned, pool).save(workspace / paths.CHANGES)


def keep_the_probe(workspace: Workspace) -> None:
    """DVC has no optional stage, so the probe's files take the place of the fine-tune's."""
    if workspace.is_project and os.environ.get("RANK", "0") != "0":
        return  # under torchrun, the first process alone writes
    progress.say("finetune.epochs is 0, so the probe stays as it is.")
    workspace.copy_from_probe(paths.model)
    workspace.copy_from_probe(partial(paths.logits, split="val"))
    workspace.copy_from_probe(partial(paths.features, split="pool"))
    workspace.save_features("finetune", "folds", np.empty(0, np.float32))
    Cost().save(workspace / paths.cost("finetune"))
    write(workspace / paths.HISTORY, [])
    Changes().save(workspace / paths.CHANGES)


if __name__ == "__main__":
    run_stage(main)
