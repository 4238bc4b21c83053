"""A frozen backbone's features, kept between runs so that each image is extracted only once."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from calitune.core.cache import Cache
from calitune.core.digests import content_of
from calitune.core.fingerprints import code_digest
from calitune.core.outputs import Outputs
from calitune.core.progress import Stopwatch
from calitune.core.shape import Shape
from calitune.core.split import Pictures, Split
from calitune.network.classifier import Classifier
from calitune.network.inference import (
    batch_size,
    features_of,
    fuse_batchnorm,
    in_parts,
    logits_from,
    noise,
)

LIBRARIES = ("torch", "torchvision", "timm", "transformers")
QUICK_ON_CUDA = 128**2  # pixels, up to which a GPU extracts features faster than files are written
LARGEST_BATCH = 64  # since a single new image costs a whole batch


def frozen_features(
    model: Classifier,
    images: Pictures,
    folder: Path | None,
    label: str = "features",
    stopwatch: Stopwatch | None = None,
) -> np.ndarray:
    """As `features_of`, and the same to the last bit with a cache in `folder` or with none.

    A `stopwatch` gains the seconds that the cache saved, so that runs' costs can be compared.
    """
    features = np.empty((len(images), sum(model.widths)), np.float32)
    if folder is None or (model.device.type == "cuda" and model.size.area <= QUICK_ON_CUDA):
        for rows, values in _extracted(fuse_batchnorm(model), images, range(len(images)), label):
            features[rows] = values
        return features

    cache, extractor = Cache(folder), extractor_digest(model)
    names = [f"{content_of(image)} {extractor}" for image in images]
    missing = []
    for row, name in enumerate(names):
        if kept := cache.load(name):
            features[row] = np.frombuffer(kept, np.float32)
        else:
            missing.append(row)
    seconds_per_image = cache.load(extractor)  # only an extractor that passed the check has these
    if stopwatch and seconds_per_image:
        stopwatch.seconds += float(seconds_per_image) * (len(images) - len(missing))
    if missing:
        fast, step, extraction = fuse_batchnorm(model), _batch_size(model), Stopwatch()
        may_keep = seconds_per_image or _is_batch_invariant(fast, Shape.of(images[0].shape))
        with extraction.running():
            for rows, values in _extracted(fast, images, missing, label):
                features[rows] = values
                for row in rows if may_keep else ():
                    cache.save(names[row], features[row].tobytes())
        if may_keep and not seconds_per_image:
            with_repeats = step * math.ceil(len(missing) / step)
            cache.save(extractor, str(extraction.seconds / with_repeats).encode())
        cache.trim()
    return features


def apply_model(
    model: Classifier, split: Split, folder: Path | None = None
) -> tuple[Outputs, np.ndarray]:
    """The model's outputs on `split`, and the features behind them, from one pass."""
    features = frozen_features(model, split.images, folder, "logits")
    logits = logits_from(model, features)
    return Outputs(logits, split.targets, split.rows, model.card.task), features


def _extracted(
    model: Classifier, images: Pictures, rows: Sequence[int], label: str
) -> Iterator[tuple[Sequence[int], np.ndarray]]:
    """Some rows and their features. The last batch is padded, since its size picks the kernels."""
    step = _batch_size(model)
    padded = [images[row] for row in np.resize(rows, step * math.ceil(len(rows) / step))]
    for part, values in in_parts(model, model.embed, padded, step, label):
        yield rows[part], values[: len(rows[part])]


def _batch_size(model: Classifier) -> int:
    """The batch size for extraction: a power of two, so that a batch fills whole SIMD registers."""
    most = min(LARGEST_BATCH, batch_size(model.size, model.device))
    return 2 ** int(math.log2(most))


def _is_batch_invariant(model: Classifier, size: Shape) -> bool:
    """Whether an image's features are bit-identical at every position in a batch.

    If not, they cannot be cached. SiLU, for one, rounds differently past the last SIMD register.
    """
    features = features_of(model, noise(1, size).repeat(_batch_size(model), axis=0))
    return bool((features == features[0]).all())


def extractor_digest(model: Classifier) -> str:
    """A digest of the network, machine and code: all that affects features but the pixels."""
    device = model.device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    machine = hardware, dict(torch.cpu.get_capabilities()), torch.get_num_threads()
    card = model.card
    network = card.backbone, card.taps, card.top_tap, card.pooling, weights_digest(model.backbone)
    code = code_digest(("network",), LIBRARIES)
    return hashlib.sha256(repr((network, machine, code)).encode()).hexdigest()


def weights_digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.cpu().flatten().numpy().data)
    return digest.hexdigest()
