"""The bundle: one folder with all that prediction needs. Writing it takes no torch."""

import hashlib
import shutil
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import numpy as np

from calitune.calibration.familiarity import fit_familiarity, rows_needed
from calitune.core import progress
from calitune.core.errors import CalituneError
from calitune.core.files import atomic, sha256
from calitune.core.version import VERSION
from calitune.records.bundle import Bundle, Provenance
from calitune.records.calibration import Calibration
from calitune.records.card import CARD, WEIGHTS, Card
from calitune.records.dataset import Preprocessing
from calitune.records.familiarity import FeatureStatistics
from calitune.records.pool import Pool

INDEX = "bundle.json"
STATISTICS = "familiarity.safetensors"
LIBRARIES = ("torch", "timm", "pillow")


def write_bundle(
    folder: Path,
    model: Path,
    regime: str,
    calibrations: Mapping[str, Calibration],
    preprocessing: Preprocessing,
    pool: Pool,
    features: np.ndarray,
) -> Bundle:
    """Pack the saved `model` of `regime`, whose `features` of the pool show what is ordinary."""
    card, calibration = Card.load(model / CARD), calibrations[regime]
    share = calibration.targets.unfamiliar_share
    fitted = fit_familiarity(
        pool, features, getattr(card, "widths", []) or [features.shape[1]], share
    )
    if share and not fitted:
        progress.say(
            f"No image will be referred as unfamiliar: a decision.unfamiliar_share of {share:g} "
            f"needs at least {rows_needed(share):,} varied images that are not held out."
        )
    statistics = fitted[1].to_bytes() if fitted else None
    provenance = Provenance(
        regime=regime,
        backbone=card.backbone.name,
        pretrained=card.pretrained,
        training=card.training,
        calibrated_val_nll={name: each.val_nll for name, each in calibrations.items()},
        weights_sha256=sha256(model / WEIGHTS),
        statistics_sha256=hashlib.sha256(statistics).hexdigest() if statistics else None,
        versions={"calitune": VERSION} | {name: version(name) for name in LIBRARIES},
    )
    bundle = Bundle(
        classes=card.classes,
        preprocessing=preprocessing,
        calibration=calibration,
        familiarity=fitted[0] if fitted else None,
        provenance=provenance,
    )
    save_bundle(folder, bundle, model, statistics)
    return bundle


def save_bundle(folder: Path, bundle: Bundle, model: Path, statistics: bytes | None) -> None:
    """`model` is the folder that has the weights and their card."""
    with atomic(folder) as scratch:
        bundle.save(scratch / INDEX)
        for name in (CARD, WEIGHTS):
            shutil.copyfile(model / name, scratch / name)
        if statistics:
            (scratch / STATISTICS).write_bytes(statistics)


def open_bundle(folder: Path) -> Bundle:
    """The bundle's description, once its files are known to belong together."""
    if not (folder / INDEX).is_file():
        raise CalituneError(f"{folder} is no bundle: it has no {INDEX}. Try models/bundle.")
    bundle = Bundle.load(folder / INDEX)
    provenance = bundle.provenance
    digests = {WEIGHTS: provenance.weights_sha256, STATISTICS: provenance.statistics_sha256}
    for name in (CARD, *filter(digests.get, digests)):
        if not (folder / name).is_file():
            raise CalituneError(f"{folder} is damaged: it has no {name}.")
        if name in digests and sha256(folder / name) != digests[name]:
            raise CalituneError(f"{folder / name} is damaged, or from another bundle.")
    if Card.load(folder / CARD).classes != bundle.classes:
        raise CalituneError(f"{folder / INDEX} is damaged: its classes are not those of {CARD}.")
    return bundle


def read_statistics(folder: Path, bundle: Bundle) -> FeatureStatistics[np.ndarray] | None:
    if bundle.familiarity is None:
        return None
    return FeatureStatistics.from_bytes((folder / STATISTICS).read_bytes())


def unfamiliar_in(folder: Path, features: np.ndarray) -> np.ndarray | None:
    """(N,) whether the bundle refers each row of its model's features. None if it never does."""
    bundle = open_bundle(folder)
    statistics = read_statistics(folder, bundle)
    if statistics is None or bundle.familiarity is None:
        return None
    return statistics.distances(features) > bundle.familiarity.threshold
