"""A bundle's folder, run by torch."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from calitune.calibration.bundle import open_bundle, read_statistics
from calitune.calibration.familiarity import FeatureStatistics
from calitune.network.classifier import Classifier
from calitune.network.heatmaps import heat_of
from calitune.network.inference import batch_size, fuse_batchnorm, in_batches
from calitune.prediction.engine import Scored


class Scorer(nn.Module):
    """Maps the features of every stage to logits and distances, so one pass gives both."""

    def __init__(self, model: Classifier, statistics: FeatureStatistics[np.ndarray] | None) -> None:
        super().__init__()
        self.model = model
        self.statistics: FeatureStatistics[Tensor] | None = None
        if statistics is not None:
            parts = {k: torch.tensor(v, device=model.device) for k, v in vars(statistics).items()}
            self.statistics = FeatureStatistics(**parts)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model.classify(features)
        if self.statistics is None:
            return logits, torch.zeros_like(logits[:, 0])
        return logits, self.statistics.squared_distances(features).amin(1).relu().sqrt()


class TorchEngine:
    has_gradients = True

    def __init__(self, folder: Path) -> None:
        self.bundle = open_bundle(folder)
        self.model = fuse_batchnorm(Classifier.load(folder).place()).eval()
        self.scorer = Scorer(self.model, read_statistics(folder, self.bundle))
        self.batch_size = batch_size(self.bundle.preprocessing.size, self.model.device)

    def score(self, pictures: np.ndarray) -> Scored:
        def side_by_side(batch: Tensor) -> Tensor:
            return torch.column_stack(self.scorer(self.model.embed(batch)))

        both = in_batches(self.model, side_by_side, pictures)
        return Scored(logits=both[:, :-1], distances=both[:, -1])

    def heat(self, pictures: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return heat_of(self.model, pictures, labels)
