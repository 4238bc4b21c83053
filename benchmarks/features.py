"""A pretrained backbone's features of public data sets, extracted once and kept in a folder.

Each data set has four parts. Methods are tried out on `design`, and `test` gives the last figure.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from calitune.core.dataset import DatasetInfo, Preprocessing
from calitune.core.shape import Shape
from calitune.dataset.pixels.images import load_image

SIZES = {"flowers": 128}  # the others are seen at 64 px


@dataclass(frozen=True)
class Features:
    table: pd.DataFrame  # path, label, split
    values: np.ndarray  # a row for each of the table's
    widths: list[int]  # of the backbone's stages

    def part(self, split: str) -> np.ndarray:
        return self.values[self.table["split"] == split]


def cached_features(data: Path, name: str, backbone: str, cache: Path) -> Features:
    table, file = table_of(data, name), cache / f"{name}-{backbone.partition(':')[2]}.npz"
    if not file.exists():
        cache.mkdir(parents=True, exist_ok=True)
        values, widths = _extract(data / name, table, backbone)
        np.savez(file, values=values, widths=widths)
    with np.load(file) as arrays:
        return Features(table, arrays["values"], arrays["widths"].tolist())


def _extract(folder: Path, table: pd.DataFrame, backbone: str) -> tuple[np.ndarray, list[int]]:
    # Imported here, so that a run on kept features loads no torch.
    from calitune.network.classifier import Classifier
    from calitune.network.inference import features_of, fuse_batchnorm
    from calitune.network.params import ModelParams

    preprocessing = Preprocessing(size=Shape.of(SIZES.get(folder.name, 64)), fit="squash")
    info = DatasetInfo(classes=sorted(set(table["label"])), preprocessing=preprocessing)
    model = Classifier.create(ModelParams(backbone=backbone), info, seed=0).place()
    pictures = [load_image(folder / path, preprocessing).pixels for path in table["path"]]
    return features_of(fuse_batchnorm(model), pictures), model.widths


def table_of(data: Path, name: str) -> pd.DataFrame:
    folder = data / name
    if name == "cinic10":
        table = _class_folders(folder, folder)
        return table.assign(split=np.resize(["design", "test"], len(table)))
    if name == "dermamnist":
        design, test = (_class_folders(folder, folder / "images" / x) for x in ("val", "test"))
        return pd.concat([_some(design, 200, "design"), _some(test, 500, "test")])
    small = pd.read_csv(folder / "small.csv")
    if name == "flowers":  # it has no image to spare
        spared = _some(small[small["split"] == "train"], 250, "design")
        return pd.concat([small.drop(spared.index), spared])
    large = pd.read_csv(folder / {"eurosat": "full.csv", "cifar10": "large.csv"}[name])
    others = large[(large["split"] == "train") & ~large["path"].isin(small["path"])]
    return pd.concat([small, _some(others, 1500, "design")])


def _class_folders(root: Path, folder: Path) -> pd.DataFrame:
    rows = [(str(file.relative_to(root)), file.parent.name) for file in folder.glob("*/*")]
    return pd.DataFrame(sorted(rows), columns=["path", "label"])


def _some(table: pd.DataFrame, count: int, split: str) -> pd.DataFrame:
    return table.sample(count, random_state=0).assign(split=split)
