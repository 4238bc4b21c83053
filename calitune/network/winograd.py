"""A faster CPU convolution for inference: Winograd's F(4×4, 3×3) (Lavin and Gray, 2016).

A convolution multiplies two polynomials. Evaluating both at six points, multiplying the values
and interpolating gives a 4×4 tile of outputs from 36 products, where the plain way takes 144.
The stock kernel already runs near the processor's peak, so only fewer products can beat it.
"""

import torch
from torch import Tensor, nn

from calitune.network.small_maps import SmallMapConv2d

TILE = 4
POINTS = (0, 1, -1, 0.5, -2)  # and infinity; small values keep rounding errors small
SPAN = TILE + 2  # inputs along a tile's side


def _evaluation(coefficients: int) -> Tensor:
    """The matrix from a polynomial's coefficients to its values at the points, in two axes."""
    rows = [[point**power for power in range(coefficients)] for point in POINTS]
    one_axis = torch.tensor([*rows, [0] * (coefficients - 1) + [1]], dtype=torch.float64)
    return torch.kron(one_axis, one_axis)


def suits(conv: nn.Conv2d, x: Tensor) -> bool:
    """Of the wide, plain 3×3 convolutions, those whose maps hold a whole tile."""
    wide = isinstance(conv, SmallMapConv2d)
    return wide and conv.stride == (1, 1) and x.is_cpu and x.shape[2] >= TILE


class WinogradConv2d(nn.Module):
    """Stands in for `conv`. Its kernel is transformed once, so it cannot train."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        weight = conv.weight.detach()
        taps = weight.permute(2, 3, 1, 0).reshape(9, -1)
        self.kernel = (_evaluation(3).to(weight) @ taps).view(SPAN**2, conv.in_channels, -1)
        self.to_points = _evaluation(SPAN).inverse().T.to(weight)
        self.to_pixels = _evaluation(TILE).T.to(weight)
        self.bias = conv.bias

    def forward(self, x: Tensor) -> Tensor:
        count, channels, height, width = x.shape
        margins = (0, 0, 1, 1 + -width % TILE, 1, 1 + -height % TILE)  # up to whole tiles
        padded = nn.functional.pad(x.permute(0, 2, 3, 1), margins)
        tiles = padded.unfold(1, SPAN, TILE).unfold(2, SPAN, TILE)  # (N, rows, columns, C, 6, 6)
        rows, columns = tiles.shape[1:3]
        values = self.to_points @ tiles.permute(4, 5, 0, 1, 2, 3).reshape(SPAN**2, -1)
        products = values.view(SPAN**2, -1, channels) @ self.kernel
        y = (self.to_pixels @ products.flatten(1)).view(TILE, TILE, count, rows, columns, -1)
        y = y.permute(2, 3, 0, 4, 1, 5).reshape(count, rows * TILE, columns * TILE, -1)
        y = y[:, :height, :width]
        return (y if self.bias is None else y + self.bias).permute(0, 3, 1, 2)
