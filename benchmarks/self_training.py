"""100 random labels: what the probe gains from the table's other images, taken as unlabelled."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import Options, show
from calitune.core.outputs import Outputs
from calitune.core.pool import Pool
from calitune.core.split import Split
from calitune.dataset.params import DataParams
from calitune.dataset.prepare import prepare
from calitune.evaluation.scores import mean_recall
from calitune.network.classifier import Classifier
from calitune.network.feature_cache import frozen_features
from calitune.network.inference import logits_from
from calitune.network.params import RESNET_18, ModelParams
from calitune.probe.probe import Probe, train_probe
from calitune.probe.self_training import Setting, try_self_training

LABELS, UNLABELLED, SIZE, DRAWS = 100, 4000, 64, 3


@dataclass(frozen=True)
class Images:
    """A table's images. Every draw's features come from one pass, through the `cache`."""

    blank: Classifier
    others: Split  # than the held-out ones
    held_out: Split
    held_out_features: np.ndarray
    cache: Path

    @classmethod
    def of(cls, table: Path, scratch: Path, cache: Path) -> "Images":
        data = DataParams(source=str(table.parent), table=table.name, image_size=SIZE)
        prepared = prepare(data, scratch)
        blank = Classifier.create(ModelParams(backbone=RESNET_18), prepared.info, seed=0).place()
        features = frozen_features(blank, prepared.test.images, cache)
        return cls(blank, Split.join(prepared.train, prepared.val), prepared.test, features, cache)

    def probes(self, labels: int, draw: int, settings: list[Setting]) -> list[Probe]:
        """A probe per value of `model.self_training`, from random labels in five folds."""
        order = np.random.default_rng(draw).permutation(len(self.others))
        drawn = self.others.take(order[:labels])
        drawn = drawn.take(np.argsort(drawn.targets, kind="stable"))  # which stratifies the folds
        drawn = replace(drawn, rows=drawn.rows.assign(fold=np.arange(len(drawn)) % 5))
        pool, rest = (
            Pool(drawn, []).cross_validated(),
            self.others.take(order[labels:][:UNLABELLED]),
        )
        plain = train_probe(self.blank, pool, "auto", self.cache)
        return [try_self_training(plain, pool, rest, each, self.cache)[0] for each in settings]

    def outputs(self, probe: Classifier) -> Outputs:
        logits = logits_from(probe, self.held_out_features)
        return Outputs(logits, self.held_out.targets, self.held_out.rows, probe.card.task)


def on_table(scratch: Path, options: Options) -> None:
    compare(Images.of(options.table, scratch / "prepared", scratch / "features"))


def compare(images: Images) -> None:
    figures = []
    for draw in range(DRAWS):
        plain, auto = (probe.model for probe in images.probes(LABELS, draw, [False, "auto"]))
        row = {"self_training": auto.card.training["self_training"]}
        for name, model in {"plain": plain, "auto": auto}.items():
            hits = images.outputs(model).hits()
            row[f"{name} accuracy"] = 100 * hits.mean()
            row[f"{name} balanced accuracy"] = (
                100 * mean_recall(images.held_out.targets, hits).value
            )
        figures.append(row)
    print(pd.DataFrame(figures).round(1).to_string())
    means = pd.DataFrame(figures).mean()
    for score in ("accuracy", "balanced accuracy"):
        before, after = means[f"plain {score}"], means[f"auto {score}"]
        detail = f"{before:.1f}% to {after:.1f}%, the mean of {DRAWS} draws"
        show(f"points of {score} gained", after - before, detail, least=-1)
