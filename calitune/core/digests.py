"""The digests by which an image is known. Prediction uses them, so they need no pandas."""

import hashlib
from collections.abc import Iterable

import numpy as np

CONTENT_DIGITS, SHORT_DIGITS = 32, 13  # hexadecimal


def content_of(image: bytes | np.ndarray) -> str:
    """A digest of a file's bytes, or of an array's shape and values."""
    if isinstance(image, np.ndarray):
        values = image.astype(image.dtype.newbyteorder("<"), copy=False)
        image = f"{values.dtype.str} {values.shape}".encode() + values.tobytes()
    return hashlib.sha256(image).hexdigest()[:CONTENT_DIGITS]


def short_digests(contents: Iterable[str]) -> list[str]:
    """So short that they take little room, and yet 100,000 new pictures match none of 100,000."""
    return [content[:SHORT_DIGITS] for content in contents]
