"""What training gives, whichever the regime."""

from dataclasses import dataclass

import numpy as np

from calitune.core import paths
from calitune.network.classifier import Classifier
from calitune.records.features import load_features, save_features
from calitune.records.outputs import Outputs


@dataclass(frozen=True)
class Trained:
    model: Classifier
    features: np.ndarray  # the model's own, of every row of the pool
    val: Outputs  # out of fold under cross-validation

    def save(self, regime: str) -> None:
        self.model.save(paths.model(regime))
        save_features(paths.features(regime, "pool"), self.features)
        self.val.save(paths.logits(regime, "val"))

    @staticmethod
    def load(regime: str) -> "Trained":
        model = Classifier.load(paths.model(regime)).place()
        features = load_features(paths.features(regime, "pool"))
        return Trained(model, features, Outputs.load(paths.logits(regime, "val")))
