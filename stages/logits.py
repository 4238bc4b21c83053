"""Run both models on the held-out images, for their logits, features and heatmaps of mistakes.

The validation logits come from the stages that train, since cross-validation needs each fold's
own model.
"""

from functools import partial

from calitune.core import paths
from calitune.core.workspace import Workspace
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage


def main(params: Params, workspace: Workspace) -> None:
    dump(workspace, "probe")
    if workspace.history():
        dump(workspace, "finetune")
    else:
        workspace.copy_from_probe(partial(paths.logits, split="test"))
        workspace.copy_from_probe(partial(paths.features, split="test"))
        workspace.copy_from_probe(paths.heatmaps)


def dump(workspace: Workspace, regime: str) -> None:
    # torch takes seconds to import, so the parameters are checked first.
    from calitune.network.classifier import Classifier
    from calitune.network.feature_cache import apply_model
    from calitune.network.heatmaps import of_worst_mistakes

    model = Classifier.load(workspace / paths.model(regime)).place()
    held_out = workspace.split("test")
    # Only the probe's backbone is the same from one run to the next.
    cache = workspace.between_runs(paths.FEATURE_CACHE) if regime == "probe" else None
    outputs, features = apply_model(model, held_out, cache)

    workspace.save_logits(regime, "test", outputs)
    workspace.save_features(regime, "test", features)
    of_worst_mistakes(model, held_out, outputs).save(workspace / paths.heatmaps(regime))


if __name__ == "__main__":
    run_stage(main)
