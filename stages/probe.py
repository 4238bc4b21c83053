"""Solve a linear head on the frozen backbone, and see which flips it survives."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
from calitune.dataset.store import DatasetInfo, Store

from calitune.core import paths
from calitune.core.files import write_json
from calitune.core.stage import run_stage
from calitune.network.classifier import Classifier
from calitune.network.device import place, tune_process
from calitune.params.schema import Params
from calitune.training.probe import fit_probe, try_flips


def main(params: Params) -> None:
    tune_process()
    info = DatasetInfo.load(paths.DATASET)
    train, val = Store.open(paths.store("train")), Store.open(paths.store("val"))
    model = place(Classifier.create(params.model, info, params.seed))
    weights = Path(params.model.weights).resolve()
    if params.model.is_local and not weights.is_relative_to(paths.WEIGHTS.resolve()):
        print(f"model.weights is outside {paths.WEIGHTS}/, so DVC will not notice a changed file.")

    val_logits, cost = fit_probe(model, train, val)
    flips = try_flips(model, val)
    print(flips)

    mistakes = np.flatnonzero(val_logits.argmax(1) != val.labels).tolist()
    model.save(paths.model("probe"))
    write_json(paths.PROBE_VALIDATION, {"flips": asdict(flips), "mistakes": mistakes})
    write_json(paths.cost("probe"), asdict(cost))


if __name__ == "__main__":
    run_stage(main)
