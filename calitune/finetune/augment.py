"""Flips and shifts of whole batches."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

FLIPS: dict[str, Callable[[Tensor], Tensor]] = {
    "mirror": lambda pictures: pictures.flip(2),
    "upside_down": lambda pictures: pictures.flip(1),
    "transpose": lambda pictures: pictures.transpose(1, 2),
}
DRAWS = len(FLIPS) + 2  # random numbers per picture


def augment(pictures: Tensor, draws: Tensor, flips: Sequence[str], shift: float) -> Tensor:
    """Apply each of `flips` to half of the pictures, and shift all by up to `shift` of a side.

    `pictures` are (N, H, W, 3) uint8, on any device. `draws` (N, DRAWS) are uniform in
    [0, 1). The caller draws them, so that they do not depend on which process trains on a picture.
    """
    for column, (name, flip) in enumerate(FLIPS.items()):
        if name in flips and flip(pictures).shape == pictures.shape:  # only a square transposes
            pictures = torch.where(
                draws[:, column, None, None, None] < 0.5, flip(pictures), pictures
            )
    if any(reaches := [round(shift * side) for side in pictures.shape[1:3]]):

        def positions(side: int, reach: int, drawn: Tensor) -> Tensor:
            offsets = (drawn * (2 * reach + 1)).long() - reach
            # The edge is repeated: a reflection would show mirrored content where flips are unsafe.
            return (torch.arange(side, device=pictures.device) + offsets[:, None]).clamp(
                0, side - 1
            )

        rows, columns = map(positions, pictures.shape[1:3], reaches, draws[:, -2:].T)
        each = torch.arange(len(pictures), device=pictures.device)
        pictures = pictures[each[:, None, None], rows[:, :, None], columns[:, None, :]]
    return pictures
