"""A bundle's folder, run by torch."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from calitune.bundle import open_bundle, read_card, read_statistics
from calitune.familiarity.mahalanobis import FeatureStatistics, Novelty
from calitune.network.classifier import Classifier
from calitune.network.heatmaps import heat_of
from calitune.network.inference import batch_size, fuse_batchnorm, in_batches
from calitune.prediction.engine import Scored


class Scorer(nn.Module):
    """Maps every stage's features to logits and Mahalanobis distances, so one pass gives both."""

    def __init__(self, model: Classifier, statistics: FeatureStatistics[np.ndarray] | None) -> None:
        super().__init__()
        self.model = model
        self.statistics: FeatureStatistics[Tensor] | None = None
        if statistics is not None:
            parts = {k: torch.tensor(v, device=model.device) for k, v in vars(statistics).items()}
            self.statistics = FeatureStatistics(**parts)

    def forward(self, features: Tensor) -> tuple[Tensor, Novelty[Tensor]]:
        logits = self.model.classify(features)
        if self.statistics is None:
            first = logits[:, 0]
            return logits, Novelty(*(torch.zeros_like(first) for _ in Novelty._fields))
        return logits, self.statistics.novelty(features, torch)


class TorchEngine:
    has_gradients = True

    def __init__(self, folder: Path) -> None:
        self.bundle = open_bundle(folder)
        self.model = fuse_batchnorm(Classifier.load(folder, read_card(folder)).place()).eval()
        self.scorer = Scorer(self.model, read_statistics(folder, self.bundle))
        self.batch_size = batch_size(self.model.size, self.model.device)

    def score(self, pictures: np.ndarray) -> Scored:
        def side_by_side(batch: Tensor) -> Tensor:
            logits, novelty = self.scorer(self.model.embed(batch))
            return torch.column_stack([*novelty, logits])

        columns = in_batches(self.model, side_by_side, pictures)
        distances, ratios, nearest = columns[:, :3].T
        return Scored(columns[:, 3:], Novelty(distances, ratios, nearest.astype(int)))

    def heat(self, pictures: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return heat_of(self.model, pictures, labels)
