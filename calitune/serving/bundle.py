"""The bundle: one folder with all that prediction needs. Writing it takes no torch."""

import shutil
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

from calitune.calibration.fitted import Calibration
from calitune.core.errors import CalituneError
from calitune.core.files import atomic, check_format, read_json, sha256, write_json
from calitune.dataset.store import Preprocessing
from calitune.network.card import CARD, WEIGHTS, Card

FORMAT = 1
INDEX = "bundle.json"


def write_bundle(
    folder: Path,
    model: Path,
    regime: str,
    preprocessing: Preprocessing,
    fits: dict[str, Calibration],
) -> None:
    """Pack the saved `model` of `regime`. `fits` has each regime's calibration."""
    card = Card.load(model)
    index = {
        "format": FORMAT,
        "classes": card.classes,
        "preprocessing": asdict(preprocessing),
        "calibration": fits[regime].to_dict(),
        "provenance": {
            "regime": regime,
            "backbone": card.backbone.name,
            "pretrained": card.pretrained,
            "training": card.training,
            "calibrated_val_nll": {name: fit.val_nll for name, fit in fits.items()},
            "weights_sha256": sha256(model / WEIGHTS),
            "versions": {name: version(name) for name in ("calitune", "torch", "timm", "pillow")},
        },
    }
    with atomic(folder) as scratch:
        write_json(scratch / INDEX, index, exact=True)
        for name in (CARD, WEIGHTS):
            shutil.copyfile(model / name, scratch / name)


@dataclass(frozen=True)
class Bundle:
    classes: list[str]
    preprocessing: Preprocessing
    calibration: Calibration

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        if not (folder / INDEX).is_file():
            raise CalituneError(f"{folder} is no bundle: it has no {INDEX}. Try models/bundle.")
        index = read_json(folder / INDEX)
        try:
            check_format(index["format"], FORMAT, f"the bundle {folder}")
            if sha256(folder / WEIGHTS) != index["provenance"]["weights_sha256"]:
                raise CalituneError(f"{folder / WEIGHTS} is damaged, or from another bundle.")
            return cls(
                index["classes"],
                Preprocessing(**index["preprocessing"]),
                Calibration.from_dict(index["calibration"]),
            )
        except (KeyError, TypeError) as error:
            raise CalituneError(f"{folder / INDEX} is damaged: {error!r}.") from None
