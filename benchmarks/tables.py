"""The data sets that benchmarks run on, each as a path,label,split table."""

import shutil
from os.path import commonpath
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import write_rows
from calitune.dataset.public import write_digits


def just_its_images(table: Path, folder: Path) -> Path:
    """Copy the table and only its images, since DVC hashes a whole folder and the peer does not."""
    rows = pd.read_csv(table, dtype=str, keep_default_na=False)
    files = [(table.parent / path).resolve() for path in rows["path"]]
    top = commonpath(file.parent for file in files)
    rows["path"] = [Path("images", file.relative_to(top)).as_posix() for file in files]
    for file, name in zip(files, rows["path"], strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / name)
    rows.to_csv(folder / "table.csv", index=False)
    return folder / "table.csv"


def digits(folder: Path) -> Path:
    write_digits(folder)
    splits = ["train"] * 4 + ["val", "test"]
    files = [file.relative_to(folder) for file in sorted(folder.glob("*/*.png"))]
    rows = [(f.as_posix(), f.parent.name, splits[i % len(splits)]) for i, f in enumerate(files)]
    write_rows(folder / "table.csv", rows)
    return folder / "table.csv"


def simulated(file: Path, count: int, classes: int) -> Path:
    """An .npz file of 32 px pictures: each class has a pattern, which noise partly hides."""
    random, labels = np.random.default_rng(count), np.arange(count) % classes
    patterns = np.random.default_rng(0).integers(96, size=(classes, 4, 4, 3), dtype=np.uint8)
    noise = random.integers(160, size=(count, 16, 16, 3), dtype=np.uint8)
    coarse = patterns.repeat(4, 1).repeat(4, 2)[labels] + noise
    np.savez(file, images=coarse.repeat(2, 1).repeat(2, 2), labels=labels)
    return file
