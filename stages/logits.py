"""Run a regime's model on the held-out images: logits, features, and heatmaps of its mistakes."""

from functools import partial

from calitune.core import paths
from calitune.core.outputs import save_features
from calitune.core.split import Split
from calitune.pipeline.params import Params
from calitune.pipeline.stage import reuse_probe, run_stage


def main(params: Params, regime: str) -> None:
    logits_of = partial(paths.logits, split="test")
    features_of = partial(paths.features, split="test")
    if reuse_probe(regime, paths.model, logits_of, features_of, paths.heatmaps):
        return
    # Only now, since torch takes seconds to import.
    from calitune.network.classifier import Classifier
    from calitune.network.heatmaps import of_worst_mistakes
    from calitune.network.inference import apply_model

    model = Classifier.load(paths.model(regime)).place()
    test = Split.load(paths.store("test"))

    outputs, features = apply_model(model, test)
    heatmaps = of_worst_mistakes(model, test, outputs)

    outputs.save(logits_of(regime))
    save_features(features_of(regime), features)
    heatmaps.save(paths.heatmaps(regime))


if __name__ == "__main__":
    run_stage(main)
