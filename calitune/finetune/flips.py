"""`finetune.flips: auto`: the test of which flips keep the label of every class."""

from pathlib import Path

import numpy as np
import torch

from calitune.core import progress
from calitune.core.pool import Pool
from calitune.core.task import strata
from calitune.finetune.augment import FLIPS
from calitune.network.feature_cache import frozen_features
from calitune.network.inference import logits_from
from calitune.probe.embedding import unit_length
from calitune.probe.logistic import standardisation
from calitune.probe.probe import Trained, with_head_for

IMAGES, FEWEST_PER_CLASS, MOST_IMAGES = 150, 10, 600  # of the test, shared evenly by the classes
HEAD_IMAGES = 1000  # more that the heads learn from
# Of the true classes' probability, a flip may lose this much in all, or less if the loss is
# significant. Each class must keep a part of its own.
LOST, LOST_IF_CLEAR, KEPT_BY_EACH = 0.05, 0.015, 0.7
OPPOSITE, SIGNIFICANT = -0.04, -3  # a mean cosine, and its standard score


def safe_flips(probe: Trained, pool: Pool, cache: Path | None = None) -> list[str]:
    """The flips that the probe's features show to be safe. `cache` keeps the features."""
    rows = _sample(pool)
    # Cross-validated even where the run is not, so that every image of a rare class can be tested.
    used = np.union1d(rows, pool.split.sample_indices(HEAD_IMAGES))
    folded, places = Pool(pool.split.take(used), []).audited(), used.searchsorted(rows)
    sample, task = pool.split.take(rows), probe.val.task
    truth, pictures = task.one_hot(sample.targets), torch.from_numpy(sample.batch())
    _, spread = standardisation(probe.features[rows], probe.model.widths)
    heads = [with_head_for(probe.model, probe.features[used], folded.only(f)) for f in folded.folds]

    def out_of_fold(features: np.ndarray) -> np.ndarray:
        """(N, K) probabilities, each from a head that did not learn from that image."""
        found = np.zeros(truth.shape)
        for fold, model in zip(folded.folds, heads, strict=True):
            if (own := np.isin(places, fold.validation)).any():
                found[own] = task.probabilities(logits_from(model, features[own]))
        return found

    before, safe = out_of_fold(probe.features[rows]), list[str]()
    for name, flip in FLIPS.items():
        # With a transposition, either of the other two flips yields both.
        if name == "transpose" and (len(safe) < 2 or pictures.shape[1] != pictures.shape[2]):
            continue
        features = frozen_features(probe.model, flip(pictures).numpy(), cache, name)
        changes = (features - probe.features[rows]) / spread
        if survives(before, out_of_fold(features), truth) and not swaps_classes(changes, truth):
            safe.append(name)
    progress.say(f"Flips that keep the labels of every class: {', '.join(safe) or 'none'}.")
    return safe


def survives(before: np.ndarray, after: np.ndarray, truth: np.ndarray) -> bool:
    """Whether the true classes keep their probability when flipped, together and each alone.

    Each argument is (N, K). Among many classes, one must lose on several images to fail.
    """
    before, after = (np.where(truth == 1, each, 0) for each in (before, after))
    losses = before - after
    is_significant = losses.sum(0) > np.sqrt(np.log10(truth.shape[1])) * np.linalg.norm(
        losses, axis=0
    )
    is_ruined = (after.sum(0) < KEPT_BY_EACH * before.sum(0)) & is_significant
    in_all = losses.sum() / max(before.sum(), 1e-12)
    is_clear = losses.sum() > 2 * np.linalg.norm(losses.sum(1))
    return bool(in_all <= (LOST_IF_CLEAR if is_clear else LOST) and not is_ruined.any())


def swaps_classes(changes: np.ndarray, truth: np.ndarray) -> bool:
    """Whether a flip changes two classes' features in opposite ways, as with b and d.

    A backbone that was pretrained with flips barely tells such classes apart, so their scores may
    not fall. `changes` are (N, D). The test is of the cosines between the two classes' changes,
    whose signs are random where a class has no handedness.
    """
    directions, members = unit_length(changes), (truth == 1).astype(np.float32)
    cosines = directions @ directions.T
    np.fill_diagonal(cosines, 0)
    totals, pairs = members.T @ cosines @ members, np.outer(members.sum(0), members.sum(0))
    scores = totals / np.sqrt(members.T @ cosines**2 @ members + 1e-12)
    return bool(((totals < OPPOSITE * pairs) & (scores < SIGNIFICANT)).any())


def _sample(pool: Pool) -> np.ndarray:
    """The same number of rows from each class, as far as it has them."""
    classes = strata(pool.split.targets)
    order = np.random.default_rng(0).permutation(len(classes))
    present = np.unique(classes)
    count = min(max(IMAGES // len(present), FEWEST_PER_CLASS), MOST_IMAGES // len(present) + 1)
    return np.sort(np.concatenate([order[classes[order] == each][:count] for each in present]))
