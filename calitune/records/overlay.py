"""A heatmap laid over its picture."""

import numpy as np
from PIL import Image

SHOWN_SIDE = 224  # a smaller picture is enlarged to this
GLOW = (255, 40, 0)


def overlay(pixels: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """Red where it is hot. The picture is grey, so that no colour of its own passes for heat."""
    size = (max(len(pixels), SHOWN_SIDE),) * 2
    smooth = Image.Resampling.BICUBIC
    grey = Image.fromarray(np.array(pixels)).convert("L").resize(size, smooth).convert("RGB")
    opacity = Image.fromarray((heat * 0.7).astype(np.uint8)).resize(size, smooth)
    return np.asarray(Image.composite(Image.new("RGB", size, GLOW), grey, opacity))
