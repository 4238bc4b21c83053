"""The floor of transfer learning: a linear head on the features of a frozen, pretrained backbone.

Each image passes through the backbone once. The head is then logistic regression, whose penalty
validation chooses. Where there are unlabelled images, it may also learn from its own guesses on
them (probe/guessing.py).
"""

from calitune.core import paths
from calitune.core.workspace import Workspace
from calitune.pipeline.early_checks import check_decision, warn_of_untracked_weights
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage, show


def main(params: Params, workspace: Workspace) -> None:
    check_decision(params, workspace)
    warn_of_untracked_weights(params.model, workspace)
    # torch takes seconds to import, so the checks come first.
    from calitune.network.classifier import Classifier
    from calitune.probe.probe import train_probe
    from calitune.probe.self_training import try_self_training

    pretrained = Classifier.create(params.model, workspace.dataset(), params.seed).place()
    cache = workspace.between_runs(paths.FEATURE_CACHE)
    pool, unlabelled = workspace.pool(), workspace.unlabelled()
    probe = train_probe(pretrained, pool, params.model.features, cache, params.model.pooling)
    probe, learnt = try_self_training(probe, pool, unlabelled, params.model.self_training, cache)

    learnt.save(workspace)
    probe.save(workspace, "probe")
    probe.out_of_fold.save(workspace / paths.OUT_OF_FOLD)
    probe.cost.save(workspace / paths.cost("probe"), exact=False)
    show(learnt.findings)


if __name__ == "__main__":
    run_stage(main)
