"""Augmentation of whole uint8 batches (N, side, side, 3), on the device that holds them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

FLIPS: dict[str, Callable[[Tensor], Tensor]] = {
    "mirror": lambda pictures: pictures.flip(2),
    "upside_down": lambda pictures: pictures.flip(1),
    "transpose": lambda pictures: pictures.transpose(1, 2),
}
DRAWS = len(FLIPS) + 2  # random numbers a picture


def augment(pictures: Tensor, draws: Tensor, flips: Sequence[str], shift: float) -> Tensor:
    """Apply each of `flips` to half of the pictures, and shift all by up to `shift` of a side.

    `draws` (N, DRAWS) are uniform in [0, 1). The caller draws them, so that a picture's fate
    does not depend on which process trains on it.
    """
    for column, (name, flip) in enumerate(FLIPS.items()):
        if name in flips:
            pictures = torch.where(
                draws[:, column, None, None, None] < 0.5, flip(pictures), pictures
            )
    side = pictures.shape[1]
    if reach := round(shift * side):
        offsets = (draws[:, -2:] * (2 * reach + 1)).long() - reach
        positions = torch.arange(side, device=pictures.device) + offsets[:, :, None]
        # The edge is repeated: a reflection would show mirrored content where flips are unsafe.
        rows, columns = positions.clamp(0, side - 1).unbind(1)
        each = torch.arange(len(pictures), device=pictures.device)
        pictures = pictures[each[:, None, None], rows[:, :, None], columns[:, None, :]]
    return pictures
