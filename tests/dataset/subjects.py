"""Related images: seeded scenes and views of them, and groups for entries that have no file."""

from dataclasses import replace
from functools import cache
from hashlib import sha256

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from calitune.dataset.params import DataParams
from calitune.dataset.pixels.images import FileProperties
from calitune.dataset.related.groups import find_groups


def keyed(entries, digests=None):
    """The entries with their keys. Those with one value in `digests` have the same pixels."""
    entries = [replace(e, content=e.content or e.id, key=e.content or e.id) for e in entries]
    files = {
        e.id: FileProperties(3, None, None, digest=(digests or {}).get(e.id, e.content))
        for e in entries
    }
    return find_groups(entries, [], files, DataParams(group_by="none")).entries


@cache
def scene(seed, side=32):
    """A grey texture with coarse and fine detail, which no other seed's resembles."""
    noise = np.random.default_rng(seed).normal(size=(2, side, side))
    layers = [gaussian_filter(n, side / parts) for n, parts in zip(noise, (10, 32), strict=True)]
    return np.uint8((128 + 28 * sum(each / each.std() for each in layers)).clip(0, 255))


def patch(subject, number):
    """Another part of a subject: it has the subject's colour, and none of its pattern."""
    tint = np.random.default_rng([1, subject]).uniform(0.4, 1, 3)
    return np.uint8(scene((subject, number))[..., None] * tint)


def shot(subject, number):
    """The subject again, at another exposure and with a sensor's noise."""
    random = np.random.default_rng([subject, number])
    pixels = scene(subject) * random.uniform(0.5, 1.1) + random.normal(0, 2, (32, 32))
    return np.uint8(pixels.clip(0, 255))


def stranger(subject, number):
    """A picture that says nothing about its subject."""
    return scene((subject, number))


def digest_of_file(path):
    """The digest of an 8-bit picture that is no JPEG. Projects store it, so it may never change."""
    with Image.open(path) as picture:
        values = np.atleast_3d(picture)
    return "p" + sha256(f"|u1 {values.shape}".encode() + values.tobytes()).hexdigest()[:32]
