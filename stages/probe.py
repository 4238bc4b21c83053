"""Solve a linear head on the frozen backbone."""

from pathlib import Path

from calitune.core import paths, progress
from calitune.core.dataset import DatasetInfo
from calitune.core.pool import Pool
from calitune.network.classifier import Classifier
from calitune.pipeline.params import Params
from calitune.pipeline.stage import run_stage
from calitune.probe.probe import train_probe


def main(params: Params) -> None:
    info = DatasetInfo.load(paths.DATASET)
    params.check_classes(info.classes, info.task_name)
    pool = Pool.load(paths.store("train"), paths.store("val"), info)
    blank = Classifier.create(params.model, info, params.seed).place()
    weights = Path(params.model.weights).resolve()
    if params.model.is_local and not weights.is_relative_to(paths.WEIGHTS.resolve()):
        progress.say(f"model.weights is outside {paths.WEIGHTS}/, so DVC will miss a changed file.")

    probe = train_probe(blank, pool, params.model.features)

    probe.save("probe")
    probe.out_of_fold.save(paths.OUT_OF_FOLD)
    probe.cost.save(paths.cost("probe"), exact=False)


if __name__ == "__main__":
    run_stage(main)
