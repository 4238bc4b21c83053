"""From features to decisions, in the operators that an exported graph can hold."""

import numpy as np
import torch
from torch import Tensor, nn

from calitune.records.bundle import Bundle
from calitune.records.calibration import Calibration
from calitune.serving.on_torch import Scorer

DETAILS = ("label", "confidence", "refer", "unfamiliar", "set")


class Decider(nn.Module):
    """What `calibration.decisions.decide` does. It gives probabilities, DETAILS and scores."""

    def __init__(self, scorer: Scorer, bundle: Bundle) -> None:
        super().__init__()
        calibration, thresholds = bundle.calibration, bundle.calibration.thresholds
        self.scorer, self.temperature = scorer, calibration.temperature
        self.offsets = torch.tensor(calibration.offsets or 0.0)
        self.weights = torch.tensor(label_weights(calibration))
        self.referral = np.inf if thresholds.referral is None else thresholds.referral
        self.in_set = torch.tensor(thresholds.conformal_by_class or thresholds.conformal or 0.0)
        self.far = bundle.familiarity.threshold if bundle.familiarity else np.inf

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        logits, distances = self.scorer(features)
        probabilities = (logits / self.temperature + self.offsets).softmax(1)
        label = (probabilities * self.weights).argmax(1)
        confidence = probabilities.gather(1, label[:, None])[:, 0]
        unfamiliar = distances > self.far
        refer = (confidence < self.referral) | unfamiliar
        in_set = probabilities >= self.in_set
        return probabilities, label, confidence, refer, unfamiliar, in_set, logits, distances


def label_weights(calibration: Calibration) -> list[float]:
    """Under every rule, the label is the class whose probability times its weight is largest."""
    rule = calibration.targets.rule
    if rule == "most_probable":
        return [1.0 for _ in calibration.frequencies]
    if rule == "balanced":
        return [1 / frequency for frequency in calibration.frequencies]
    # p >= t is p (1 - t) >= (1 - p) t. The rule gives a tie to the positive class, so t yields a
    # little: it is some validation row's own p, which a copy of that image would tie with.
    least = (calibration.thresholds.sensitivity or 0.0) * (1 - 1e-6) - 1e-30
    return [least, 1 - least] if calibration.positive == 1 else [1 - least, least]
