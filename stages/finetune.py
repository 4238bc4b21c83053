"""The ceiling of transfer learning: train every layer, starting from the probe's head.

Early layers hold general features, so the learning rate falls with each step down from the head
(finetune/learning_rates.py). Few images cannot support new BatchNorm statistics, so a policy says
which parts of those layers learn (finetune/batchnorm.py).
"""

from calitune.core import paths
from calitune.core.records import write
from calitune.core.workspace import Workspace
from calitune.finetune import processes
from calitune.finetune.changes import measure_changes
from calitune.finetune.run import choose_recipe, finetune
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage
from calitune.probe.probe import Trained
from calitune.probe.self_training import load_teachers


def main(params: Params, workspace: Workspace) -> None:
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


if __name__ == "__main__":
    run_stage(main)
