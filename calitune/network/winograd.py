"""A faster CPU convolution for inference, by Winograd's method (Lavin and Gray, 2016).

A convolution multiplies two polynomials. Evaluating both at six points, multiplying the values
and interpolating gives a 4×4 tile of outputs from 36 products, where the plain way takes 144.
The stock kernel already runs near the processor's peak, so only fewer products can beat it.
"""

from functools import cached_property

import torch
from torch import Tensor, nn

from calitune.network.small_maps import SmallMapConv2d

POINTS = (0, 1, -1, 0.5, -2)  # and infinity; small values keep rounding errors small
LARGEST_TILE = 4
LARGEST_SIDE = 16  # on larger maps, the transforms cost what the products save
POINTWISE = ([0, 0], [1, 1], [1, 1])  # padding, stride and dilation


def suits(conv: nn.Conv2d, x: Tensor) -> bool:
    wide_3x3 = isinstance(conv, SmallMapConv2d) and conv.stride == (1, 1)
    small = 2 <= x.shape[2] == x.shape[3] <= LARGEST_SIDE
    return wide_3x3 and small and x.is_cpu and torch.backends.mkldnn.is_available()


class WinogradConv2d(nn.Module):
    """Stands in for `conv` on batches of `count` maps of one `side`. It cannot train."""

    def __init__(self, conv: nn.Conv2d, count: int, side: int) -> None:
        super().__init__()
        self.conv, self.count = conv, count
        tile = min(side, LARGEST_TILE)
        self.span, self.tiles = tile + 2, -(-side // tile)

        # For a whole row of pixels at once, which spares padding it and cutting it into tiles.
        to_points = torch.zeros(self.tiles, self.span, self.tiles * tile + 2)
        for index, rows in enumerate(to_points):
            rows.narrow(1, index * tile, self.span).copy_(self._values(self.span).inverse().T)
        self.to_points = to_points.flatten(0, 1)[:, 1 : side + 1].contiguous()
        self.to_pixels = torch.block_diag(*[self._values(tile).T.float()] * self.tiles)[:side]

    @cached_property
    def kernel(self) -> Tensor:
        """Made at the first whole batch, so that a few images do not wait for it."""
        taps, channels = self._values(3).float(), self.conv.in_channels
        values = torch.einsum("ai,bj,ocij->aboc", taps, taps, self.conv.weight.detach())
        # The products at all points are one grouped 1×1 convolution. With this operator and its
        # partner, which torch.compile uses too, oneDNN lays its weights out once, not every call.
        shape = [1, self.span**2 * channels, self.count * self.tiles**2, 1]
        return torch.ops.mkldnn._reorder_convolution_weight(
            values.reshape(-1, channels, 1, 1), *POINTWISE, self.span**2, shape
        )

    def _values(self, coefficients: int) -> Tensor:
        """The matrix from a polynomial's coefficients to its values at the points."""
        rows = [[point**i for i in range(coefficients)] for point in POINTS[: self.span - 1]]
        return torch.tensor([*rows, [0] * (coefficients - 1) + [1]], dtype=torch.float64)

    def forward(self, x: Tensor) -> Tensor:
        count, span, tiles, bias = self.count, self.span, self.tiles, self.conv.bias
        if len(x) != count:  # oneDNN might want another layout, and changing it is very slow
            return self.conv(x)
        values = _along_both_axes(self.to_points, x.permute(0, 2, 3, 1))
        values = values.view(count, tiles, span, tiles, span, -1).transpose(2, 3)
        by_tile = values.reshape(1, count * tiles**2, 1, -1).permute(0, 3, 1, 2)
        products = torch.ops.mkldnn._convolution_pointwise(
            by_tile, self.kernel, None, *POINTWISE, span**2, "none", [], ""
        )
        products = products.permute(0, 2, 3, 1).reshape(count, tiles, tiles, span, span, -1)
        products = products.transpose(2, 3).reshape(count, tiles * span, tiles * span, -1)
        y = _along_both_axes(self.to_pixels, products)
        return (y if bias is None else y.add_(bias)).permute(0, 3, 1, 2)


def _along_both_axes(matrix: Tensor, maps: Tensor) -> Tensor:
    """`matrix` (new, old) applied to the height and the width of `maps` (N, old, old, C)."""
    count, side, _, channels = maps.shape
    rows = torch.bmm(matrix.expand(count, -1, -1), maps.flatten(2)).view(-1, side, channels)
    both = torch.bmm(matrix.expand(len(rows), -1, -1), rows)
    return both.view(count, len(matrix), len(matrix), channels)
