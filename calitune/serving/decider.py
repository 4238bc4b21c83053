"""What `calibration.decisions.decide` does, in the operators that an exported graph can hold."""

import numpy as np
import torch
from torch import Tensor, nn

from calitune.records.bundle import Bundle
from calitune.records.calibration import Calibration
from calitune.serving.on_torch import Scorer

DETAILS = ("label", "confidence", "refer", "unfamiliar", "set")


class Decider(nn.Module):
    """Maps features to the probabilities, then DETAILS, then the logits and the distances."""

    def __init__(self, scorer: Scorer, bundle: Bundle) -> None:
        super().__init__()
        calibration = bundle.calibration
        self.scorer, self.temperature = scorer, calibration.temperature
        self.scales = torch.tensor(calibration.scales or 1.0)
        self.offsets = torch.tensor(calibration.offsets or 0.0)
        self.far = bundle.familiarity.threshold if bundle.familiarity else np.inf
        self.rule = (_EachLabel if bundle.task_name == "multi" else _OneClass)(calibration)

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        logits, distances = self.scorer(features)
        calibrated = self.scales * logits / self.temperature + self.offsets
        probabilities, label, confidence, unsure, in_set = self.rule.decide(calibrated)
        unfamiliar = distances > self.far
        refer = unsure | unfamiliar
        return probabilities, label, confidence, refer, unfamiliar, in_set, logits, distances


class _OneClass:
    def __init__(self, calibration: Calibration) -> None:
        thresholds = calibration.thresholds
        self.metadata = {"label_weights": _label_weights(calibration)}
        self.weights = torch.tensor(self.metadata["label_weights"])
        self.referral = np.inf if thresholds.referral is None else thresholds.referral
        self.in_set = torch.tensor(thresholds.conformal_by_class or thresholds.conformal or 0.0)

    def decide(self, logits: Tensor) -> tuple[Tensor, ...]:
        probabilities = logits.softmax(1)
        label = (probabilities * self.weights).argmax(1)
        confidence = probabilities.gather(1, label[:, None])[:, 0]
        unsure = confidence < self.referral
        return probabilities, label, confidence, unsure, probabilities >= self.in_set


class _EachLabel:
    def __init__(self, calibration: Calibration) -> None:
        thresholds = calibration.thresholds
        assert thresholds.present is not None
        self.metadata = {"label_thresholds": thresholds.present}
        self.present = torch.tensor(thresholds.present)
        self.referral = np.inf if thresholds.referral is None else thresholds.referral

    def decide(self, logits: Tensor) -> tuple[Tensor, ...]:
        probabilities = logits.sigmoid()
        given = probabilities >= self.present
        confidence = torch.where(given, probabilities, 1 - probabilities)
        unsure = confidence < self.referral
        return probabilities, given, confidence.amin(1), unsure.any(1), given | unsure


def _label_weights(calibration: Calibration) -> list[float]:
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
