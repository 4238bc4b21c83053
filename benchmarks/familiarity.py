"""How often a new class is flagged, and a batch warned of, on a frozen backbone's features.

    python -m benchmarks.familiarity DATA CACHE

DATA holds the folders eurosat, flowers, cifar10, cinic10 and dermamnist. The baseline is the
Mahalanobis distance alone, on the same features and at the same `unfamiliar_share`.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.features import Features, cached_features
from benchmarks.harness import show
from calitune.bundle import Bundle
from calitune.core.pool import Pool
from calitune.core.split import Split, numbered_rows
from calitune.decisions.params import DecisionParams
from calitune.decisions.stored import Calibration
from calitune.familiarity.mahalanobis import FeatureStatistics, Novelty, taken
from calitune.familiarity.thresholds import Familiarity, PoolFeatures, choose_thresholds

BACKBONES = ["timm:resnet18.a1_in1k", "timm:convnext_tiny.fb_in22k"]
SETS = ["eurosat", "flowers", "cifar10"]
SHARE = DecisionParams().unfamiliar_share
BATCH, NEW_IN_BATCH, BATCHES = 300, 60, 200

Loader = Callable[[str], Features]


@dataclass(frozen=True)
class Trained:
    statistics: FeatureStatistics[np.ndarray]
    familiarity: Familiarity
    baseline: Familiarity

    @classmethod
    def on(cls, data: Features, left_out: str | None) -> "Trained":
        labels = data.table["label"].where(data.table["label"] != left_out)
        targets = pd.Categorical(labels).codes.astype(int)
        rows = [
            np.flatnonzero(labels.notna() & (data.table["split"] == x)) for x in ("train", "val")
        ]
        pooled = np.concatenate(rows)
        about = numbered_rows(len(pooled)).assign(fold=np.arange(len(pooled)) % 5)
        split = Split(pooled, targets[pooled], about)
        train, val = map(split.take, np.split(np.arange(len(pooled)), [len(rows[0])]))
        known = PoolFeatures(Pool.of(train, val), data.values[pooled], data.widths)
        fitted = known.fit(SHARE)
        baseline = choose_thresholds(
            known.out_of_fold_novelty(known.for_thresholds(SHARE)), None, SHARE, False
        )
        assert fitted and baseline
        return cls(fitted[1], fitted[0], baseline)

    def flagged(self, features: np.ndarray) -> np.ndarray:
        """The proportion that is unfamiliar, and the same for the baseline."""
        novelty = self.statistics.novelty(features)
        return np.array(
            [x.is_unfamiliar(novelty).mean() for x in (self.familiarity, self.baseline)]
        )

    def warned(self, novelty: Novelty[np.ndarray], draw: Callable[[], np.ndarray]) -> float:
        """The proportion of batches that have drifted. `draw` gives the rows of one."""
        calibration = Calibration.model_construct(decision=DecisionParams())
        bundle = Bundle.model_construct(calibration=calibration, familiarity=self.familiarity)
        batches = (bundle.new_batch().add(taken(novelty, draw())) for _ in range(BATCHES))
        return sum(batch.drift() is not None for batch in batches) / BATCHES


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.familiarity", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path, help="where the features are kept between runs")
    parser.add_argument("--backbones", nargs="+", default=BACKBONES)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--split", choices=["design", "test"], default="test")
    given = parser.parse_args()
    for backbone in given.backbones:
        load = cache(partial(cached_features, given.data, backbone=backbone, cache=given.cache))
        for name in given.sets:
            print(f"{name}, {backbone}, on the {given.split} split", flush=True)
            measure = {"eurosat": _eurosat, "flowers": _flowers, "cifar10": _cifar10}[name]
            measure(load, given.split)


def _eurosat(load: Loader, split: str) -> None:
    figures = _each_left_out(load("eurosat"), split)
    by_class = figures["new class warned"]
    detail = f"the lowest is {by_class.idxmin()}, {by_class.min():.0%}"
    show("batches with a fifth of a new class, warned of", by_class.mean(), detail, least=0.8)
    for kind in ("ordinary", "other proportions"):
        warned = figures[f"{kind} warned"]
        show(f"batches warned of, {kind}", warned.mean(), f"at most {warned.max():.1%}", most=0.05)
    trained = Trained.on(load("eurosat"), None)
    for other in ("cifar10", "dermamnist"):
        now, before = trained.flagged(load(other).part(split))
        show(f"{other}, unfamiliar", now, f"{before:.1%} by distance alone", least=0.95)


def _flowers(load: Loader, split: str) -> None:
    _each_left_out(load("flowers"), split)


def _cifar10(load: Loader, split: str) -> None:
    trained, random = Trained.on(load("cifar10"), None), np.random.default_rng(0)
    for name, goal in {"cinic10": {"least": 0.8}, "cifar10": {"most": 0.05}}.items():
        features = load(name).part(split)
        draw: Callable[..., Any] = partial(random.choice, np.arange(len(features)), size=BATCH)
        warned = trained.warned(trained.statistics.novelty(features), draw)
        detail = f"{trained.flagged(features)[0]:.1%} of the images are unfamiliar"
        show(f"batches of {name}, warned of", warned, detail, **goal)


def _each_left_out(data: Features, split: str) -> pd.DataFrame:
    names = sorted(set(data.table["label"]))
    figures = pd.DataFrame([_left_out(data, split, name) for name in names], names)
    print(figures.round(3).to_string())
    mean = figures.mean()
    detail = (
        f"{mean['new']:.1%} against {mean['new before']:.1%}, and of ordinary images "
        f"{mean['ordinary']:.1%} against {mean['ordinary before']:.1%}"
    )
    show("a new class flagged, of the baseline", mean["new"] / mean["new before"], detail, 1.5)
    return figures


def _left_out(data: Features, split: str, name: str) -> dict[str, float]:
    trained, features = Trained.on(data, name), data.part(split)
    labels = data.table["label"][data.table["split"] == split].to_numpy()
    new, ordinary = np.flatnonzero(labels == name), np.flatnonzero(labels != name)
    classes = np.unique(labels[ordinary], return_inverse=True)[1]
    random, novelty = np.random.default_rng(0), trained.statistics.novelty(features)

    def with_new() -> np.ndarray:
        return np.r_[
            random.choice(ordinary, BATCH - NEW_IN_BATCH), random.choice(new, NEW_IN_BATCH)
        ]

    def with_other_proportions() -> np.ndarray:
        weights = random.dirichlet(np.full(classes.max() + 1, 0.5))[classes]
        return random.choice(ordinary, BATCH, p=weights / weights.sum())

    return {
        **dict(zip(("new", "new before"), trained.flagged(features[new]), strict=True)),
        **dict(
            zip(("ordinary", "ordinary before"), trained.flagged(features[ordinary]), strict=True)
        ),
        "new class warned": trained.warned(novelty, with_new),
        "ordinary warned": trained.warned(novelty, lambda: random.choice(ordinary, BATCH)),
        "other proportions warned": trained.warned(novelty, with_other_proportions),
    }


if __name__ == "__main__":
    main()
