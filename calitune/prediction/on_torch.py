"""A bundle's folder, run by torch."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from calitune.bundle import open_bundle, read_card, read_statistics
from calitune.decisions.stored import Calibration
from calitune.familiarity.mahalanobis import FeatureStatistics, Novelty
from calitune.network.classifier import Classifier
from calitune.network.heatmaps import heat_of
from calitune.network.inference import batch_size, features_of, fuse_batchnorm, in_batches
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


class Calibrated(nn.Module):
    """Maps pictures to calibrated logits, whose softmax or sigmoid gives the probabilities."""

    scales: Tensor
    offsets: Tensor

    def __init__(self, model: Classifier, calibration: Calibration) -> None:
        super().__init__()
        self.model = model
        scales = torch.tensor(calibration.scales or 1.0) / calibration.temperature
        self.register_buffer("scales", scales)
        self.register_buffer("offsets", torch.tensor(calibration.offsets or 0.0))

    def forward(self, pictures: Tensor) -> Tensor:
        return self.scales * self.model(pictures) + self.offsets


class TorchEngine:
    has_gradients = True

    def __init__(self, folder: Path) -> None:
        self.folder, self.bundle = folder.absolute(), open_bundle(folder)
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

    def embed(self, pictures: np.ndarray) -> np.ndarray:
        return features_of(self.model, pictures)[:, -self.model.width :]

    def calibrated_module(self) -> nn.Module:
        """From the stored weights, with no layer fused or swapped for speed."""
        model = Classifier.load(self.folder, read_card(self.folder))
        return Calibrated(model, self.bundle.calibration).eval()

    def heat(self, pictures: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return heat_of(self.model, pictures, labels)
