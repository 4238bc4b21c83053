"""The bundle: one folder with all that prediction needs. Writing it takes no torch."""

import hashlib
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

from calitune.core import progress
from calitune.core.card import CARD, WEIGHTS, Card
from calitune.core.dataset import Preprocessing
from calitune.core.digests import SHORT_DIGITS, short_digests
from calitune.core.errors import CalituneError
from calitune.core.files import atomic, sha256
from calitune.core.records import Record, Settings, Versioned
from calitune.core.task import Array, Task, TaskName, task_named
from calitune.decisions.stored import Calibration
from calitune.familiarity.drift import Batch
from calitune.familiarity.mahalanobis import FeatureStatistics, Novelty
from calitune.familiarity.stored import Familiarity
from calitune.familiarity.thresholds import PoolFeatures, rows_needed
from calitune.migrations import bundles as migrations
from calitune.version import VERSION

if TYPE_CHECKING:  # prediction does without pandas
    from calitune.core.pool import Pool

Method = Literal["labelled", "unlabelled", "prevalence"]

INDEX = "bundle.json"
STATISTICS = "familiarity.safetensors"
LIBRARIES = ("torch", "timm", "pillow")


class Recalibration(Record):
    """One use of `calitune recalibrate`."""

    method: Method
    parent_sha256: str  # of the bundle.json that it started from
    data: str | None  # the name of the images' folder or file
    images: NonNegativeInt
    calitune: str  # the version


class Provenance(Record):
    regime: str
    backbone: str
    pretrained: bool
    licence: str | None = None  # of the pretrained weights, where their library states one
    training: Settings
    calibrated_val_nll: dict[str, float]  # by regime
    weights_sha256: str
    versions: dict[str, str]
    statistics_sha256: str | None = None
    quantised: bool = False  # only in an exported graph
    recalibrations: list[Recalibration] = Field(default=[])  # the oldest first


class Bundle(Versioned):
    FORMAT: ClassVar[int] = 4

    id: str = ""  # which metrics/summary.json has too; `identified` sets it
    classes: list[str] = Field(min_length=2)
    task_name: TaskName = "single"
    preprocessing: Preprocessing
    calibration: Calibration
    familiarity: Familiarity | None = None  # None turns off out-of-distribution detection
    provenance: Provenance
    # Short digests of the pictures that trained or calibrated it, sorted, with spaces between.
    seen: str = ""

    @property
    def task(self) -> Task:
        return task_named(self.task_name, self.classes)

    @property
    def is_finetuned(self) -> bool:
        return self.provenance.regime == "finetune"

    def identified(self) -> "Bundle":
        """With an id that digests all that decides. A changed bundle's begins with its parent's."""
        deciding = self.model_dump_json(exclude={"id", "provenance", "seen", "format"})
        digest = hashlib.sha256(f"{self.provenance.weights_sha256}{deciding}".encode()).hexdigest()
        trained = self.id.partition("+")[0]
        return self.replace(id=f"{trained}+{digest[:6]}" if trained else f"m{digest[:12]}")

    def having_seen(self, digests: Iterable[str]) -> "Bundle":
        return self.replace(seen=" ".join(sorted({*short_digests(digests), *self.seen.split()})))

    def has_seen(self) -> Callable[[str], bool]:
        """A test of whether a picture's digest is one of `seen`."""
        seen = set(self.seen.split())
        return lambda digest: digest[:SHORT_DIGITS] in seen

    def is_unfamiliar(self, novelty: Novelty[Array]) -> Array:
        """(N,) whether each image is referred as unlike the training images."""
        if self.familiarity is None:
            return novelty.distances > np.inf
        return self.familiarity.is_unfamiliar(novelty)

    def new_batch(self) -> Batch:
        """An empty batch, to which images are added for the test of drift."""
        return Batch(self.familiarity, self.calibration.decision.unfamiliar_share)

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        calibrated = len(self.calibration.frequencies)
        if len(self.classes) != calibrated:
            raise ValueError(f"it names {len(self.classes)} classes, and calibrates {calibrated}")
        if self.task_name != self.calibration.task_name:
            raise ValueError("its calibration is for another task")
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("it names a class twice")
        if (self.familiarity is None) != (self.provenance.statistics_sha256 is None):
            raise ValueError("it has one of familiarity and statistics_sha256 without the other")
        return self


def write_bundle(
    folder: Path,
    model: Path,
    regime: str,
    calibrations: Mapping[str, Calibration],
    preprocessing: Preprocessing,
    pool: "Pool",
    features: np.ndarray,
    fold_features: Sequence[np.ndarray] = (),
    self_trained: Iterable[str] = (),
) -> Bundle:
    """Pack the saved `model` of `regime`. Its `features` of the pool fit the familiarity test.

    `self_trained` are the digests of the unlabelled pictures that it learnt from.
    """
    card, calibration = Card.load(model / CARD), calibrations[regime]
    provenance = Provenance(
        regime=regime,
        backbone=card.backbone.name,
        pretrained=card.pretrained,
        licence=card.backbone.licence,
        training=card.training,
        calibrated_val_nll={name: each.val_nll for name, each in calibrations.items()},
        weights_sha256=sha256(model / WEIGHTS),
        versions={"calitune": VERSION} | {name: version(name) for name in LIBRARIES},
    )
    plain = Bundle(
        classes=card.classes,
        task_name=card.task_name,
        preprocessing=preprocessing,
        calibration=calibration,
        provenance=provenance,
    ).having_seen([*pool.split.rows.get("content", []), *self_trained])
    bundle, statistics = with_familiarity(plain, pool, features, card.widths, fold_features)
    save_bundle(folder, bundle := bundle.identified(), model, statistics)
    return bundle


def with_familiarity(
    bundle: Bundle,
    pool: "Pool",
    features: np.ndarray,
    widths: Sequence[int],
    fold_features: Sequence[np.ndarray] = (),
) -> tuple[Bundle, FeatureStatistics[np.ndarray] | None]:
    """The bundle with out-of-distribution thresholds, and its statistics. See `PoolFeatures`."""
    proportion = bundle.calibration.decision.unfamiliar_share
    known = PoolFeatures(pool, features, widths, bundle.is_finetuned, fold_features)
    if fitted := known.fit(proportion):
        familiarity, statistics = fitted
        digest = hashlib.sha256(statistics.to_bytes()).hexdigest()
        provenance = bundle.provenance.replace(statistics_sha256=digest)
        return bundle.replace(familiarity=familiarity, provenance=provenance), statistics
    if proportion:
        progress.say(
            f"No image will be referred as unfamiliar: a decision.unfamiliar_share of "
            f"{proportion:g} needs at least {rows_needed(proportion):,} varied images that are "
            "not held out."
        )
    return without_familiarity(bundle), None


def without_familiarity(bundle: Bundle) -> Bundle:
    provenance = bundle.provenance.replace(statistics_sha256=None)
    return bundle.replace(familiarity=None, provenance=provenance)


def save_bundle(
    folder: Path, bundle: Bundle, model: Path, statistics: FeatureStatistics[np.ndarray] | None
) -> None:
    """Write the bundle's folder atomically, copying the weights and their card from `model`."""
    with atomic(folder) as scratch:
        bundle.save(scratch / INDEX)
        for name in (CARD, WEIGHTS):
            shutil.copyfile(model / name, scratch / name)
        if statistics:
            (scratch / STATISTICS).write_bytes(statistics.to_bytes())


def open_bundle(folder: Path) -> Bundle:
    """Read bundle.json, and check the other files against its digests and classes."""
    if folder.suffix.lower() == ".onnx" and folder.is_file():
        raise CalituneError(f"{folder} is an exported graph, and this needs the bundle's folder.")
    if not (folder / INDEX).is_file():
        raise CalituneError(f"{folder} is no bundle: it has no {INDEX}. Try models/bundle.")
    bundle = Bundle.load(folder / INDEX, migrations.bundle)
    provenance = bundle.provenance
    digests = {WEIGHTS: provenance.weights_sha256, STATISTICS: provenance.statistics_sha256}
    for name in (CARD, *filter(digests.get, digests)):
        if not (folder / name).is_file():
            raise CalituneError(f"{folder} is damaged: it has no {name}.")
        if name in digests and sha256(folder / name) != digests[name]:
            raise CalituneError(f"{folder / name} is damaged, or from another bundle.")
    if read_card(folder).task != bundle.task:
        raise CalituneError(f"{folder / INDEX} is damaged: its classes are not those of {CARD}.")
    return bundle


def read_card(folder: Path) -> Card:
    return Card.load(folder / CARD, migrations.card)


def read_statistics(folder: Path, bundle: Bundle) -> FeatureStatistics[np.ndarray] | None:
    if bundle.familiarity is None:
        return None
    return FeatureStatistics.from_bytes((folder / STATISTICS).read_bytes())


def unfamiliar_in_validation(
    folder: Path, pool: "Pool", features: np.ndarray, fold_features: Sequence[np.ndarray] = ()
) -> np.ndarray | None:
    """Whether each validation row is unfamiliar, judged out of fold. None without thresholds."""
    bundle = open_bundle(folder)
    if bundle.familiarity is None:
        return None
    widths = read_card(folder).widths
    known = PoolFeatures(pool, features, widths, bundle.is_finetuned, fold_features)
    folded = known.for_thresholds(bundle.calibration.decision.unfamiliar_share)
    unfamiliar = np.zeros(len(features), bool)
    unfamiliar[folded.validation] = bundle.is_unfamiliar(known.out_of_fold_novelty(folded))
    return unfamiliar[pool.validation]
