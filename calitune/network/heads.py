"""Classification heads."""

import torch
from torch import Tensor, nn

from calitune.core.errors import CalituneError


class Standardise(nn.Module):
    """Standardises several stages' features, as a StandardScaler that training leaves fixed."""

    centre: Tensor
    spread: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.centre) / self.spread


def new_head(features: int, classes: int, width: int = 0, dropout: float = 0.0) -> nn.Module:
    """One linear layer or, with a `width`, an MLP with one hidden layer and dropout."""
    if not width:
        return nn.Linear(features, classes)
    return nn.Sequential(
        nn.Linear(features, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, classes)
    )


@torch.no_grad()
def start_from(head: nn.Module, probe: nn.Linear) -> None:
    """Give `head` weights with which it computes the same logits as `probe`."""
    if not isinstance(head, nn.Sequential):
        head.load_state_dict(probe.state_dict())
        return
    hidden, output = (layer for layer in head if isinstance(layer, nn.Linear))
    pairs, classes = hidden.out_features // 2, probe.out_features
    if pairs < classes:
        raise CalituneError(
            f"finetune.head_width must be at least {2 * classes}, twice the number of classes, "
            "for the head to start from the probe's."
        )
    # relu(v) - relu(-v) = v, so pairs of units carry the logits through the ReLU. A random
    # rotation spreads each logit over all pairs, so that dropout removes none of them.
    rotation = nn.init.orthogonal_(torch.empty(pairs, classes))
    spread = torch.cat([rotation, -rotation]).to(probe.weight.device)
    hidden.weight[: 2 * pairs] = spread @ probe.weight
    hidden.bias[: 2 * pairs] = 0
    output.weight.zero_()
    output.weight[:, : 2 * pairs] = spread.T
    output.bias.copy_(probe.bias)
