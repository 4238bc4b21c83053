"""What a model is asked to do, and so what its logits mean."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")


@dataclass(frozen=True)
class SingleLabel:
    """One class an image. Logits are (N, K), and targets (N,) indices into `classes`."""

    classes: tuple[str, ...]

    def log_probabilities(self, logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        scaled = np.array(logits, dtype=np.float64)
        scaled -= scaled.max(axis=1, keepdims=True)  # before dividing, so that nothing overflows
        scaled /= temperature
        return scaled - np.log(np.exp(scaled).sum(axis=1, keepdims=True))

    def probabilities(self, logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        return np.exp(self.log_probabilities(logits, temperature))

    def nll(self, logits: np.ndarray, targets: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        """(N,) minus the log of the probability that each row's own class gets."""
        of_targets = self.log_probabilities(logits, temperature)[np.arange(len(targets)), targets]
        return 0.0 - of_targets  # not -0.0

    def hits(self, logits: Array, targets: Array) -> Array:
        """(N,) whether each row is classified rightly."""
        return logits.argmax(1) == targets

    def training_loss(self, logits: "Tensor", targets: "Tensor", smoothing: float) -> "Tensor":
        """The batch's summed loss."""
        from torch.nn.functional import cross_entropy  # whoever has tensors has imported torch

        return cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)


Task = SingleLabel
