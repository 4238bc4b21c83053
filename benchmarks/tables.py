"""The data sets that benchmarks run on, each as a path,label,split table."""

import shutil
from pathlib import Path

from benchmarks.harness import read_rows, write_rows
from calitune.dataset.public import write_digits


def just_its_images(table: Path, folder: Path) -> Path:
    """Copy the table and only its images, since DVC hashes a whole folder and the peer does not."""
    rows = []
    for number, row in enumerate(read_rows(table)):
        source = table.parent / row["path"]
        name = Path(str(number % 10), f"{number}{source.suffix}")
        (folder / name.parent).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)
        rows.append((name.as_posix(), row["label"], row["split"]))
    write_rows(folder / "table.csv", rows)
    return folder / "table.csv"


def digits(folder: Path) -> Path:
    write_digits(folder)
    splits = ["train"] * 4 + ["val", "test"]
    files = [file.relative_to(folder) for file in sorted(folder.glob("*/*.png"))]
    rows = [(f.as_posix(), f.parent.name, splits[i % len(splits)]) for i, f in enumerate(files)]
    write_rows(folder / "table.csv", rows)
    return folder / "table.csv"
