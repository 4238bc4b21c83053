"""Dump a regime's uncalibrated logits on the validation and held-out images."""

import numpy as np
from calitune.core.logits import Logits
from calitune.dataset.store import Store

from calitune.core import paths
from calitune.core.stage import run_stage
from calitune.network.classifier import Classifier
from calitune.network.device import place, tune_process
from calitune.network.inference import accelerated, logits_of
from calitune.params.schema import Params


def main(params: Params, regime: str) -> None:
    tune_process()
    model = accelerated(place(Classifier.load(paths.model(regime))))
    classes = np.array(model.card.classes)
    for split in ("val", "test"):
        store = Store.open(paths.store(split))
        logits = logits_of(model, store.images, split)
        dump = Logits(logits, store.labels, classes, store.ids, store.groups)
        dump.save(paths.logits(regime, split))


if __name__ == "__main__":
    run_stage(main)
