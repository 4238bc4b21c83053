"""Comparing runs on the images that both have validated, each known by its picture's digest."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from calitune.core.digests import short_digests
from calitune.core.outputs import Outputs
from calitune.core.split import Split
from calitune.core.tables import from_spreadsheet
from calitune.core.task import JOINER, Task
from calitune.decisions.stored import Calibration
from calitune.evaluation.comparison import compare
from calitune.evaluation.intervals import FEWEST_UNITS
from calitune.evaluation.shipped import DecidedRows
from calitune.evaluation.stored import Comparison
from calitune.proportions import ALPHA, numbered

Verdict = Literal["better", "worse", "cannot tell", "the same", "a trade-off", "not comparable"]

SAME_NLL = 2e-6  # the rounding of metrics/images.csv
KEY = ["picture", "label"]  # an image whose label was changed is another one to judge
COLUMNS = [*KEY, "split", "group", "nll", "right", "referred", "missed"]


def judged_images(
    calibration: Calibration, val: Outputs, unfamiliar: np.ndarray | None = None
) -> pd.DataFrame:
    """A row for each validation image, with COLUMNS. `missed` has the classes that escape."""
    rows, classes = DecidedRows.of(calibration, val, unfamiliar), np.array(val.classes)
    cells = [
        short_digests(val.rows["content"]),
        val.task.as_text(val.targets),
        "val",
        numbered(val.groups, len(val)),
        rows.calibrated.nll().round(6),
        rows.hits.astype(int),
        rows.referred.astype(int),
        [JOINER.join(classes[row]) for row in rows.escaped],
    ]
    return pd.DataFrame(dict(zip(COLUMNS, cells, strict=True)))


def every_image(judged: pd.DataFrame, splits: Mapping[str, Split], task: Task) -> pd.DataFrame:
    """metrics/images.csv: the `judged` images, and the digest and label of each of the others.

    It has no file's name. It is sorted by digest, so that added images are added lines.
    """
    listed = [
        pd.DataFrame(
            {
                "picture": short_digests(split.rows["content"]),
                "label": task.as_text(split.targets),
                "split": name,
            }
        )
        for name, split in splits.items()
    ]
    others = pd.concat(listed)
    others = others[~others["picture"].isin(judged["picture"])]
    table = pd.concat([judged.astype(object), others]).reindex(columns=COLUMNS).fillna("")
    return table.sort_values(KEY, kind="stable")


def read_images(path: Path) -> pd.DataFrame:
    numbers = {name: [""] for name in ("group", "nll", "right", "referred")}
    texts = {name: from_spreadsheet for name in COLUMNS if name not in numbers}
    return pd.read_csv(path, converters=texts, na_values=numbers, keep_default_na=False)


def shared(runs: Sequence[pd.DataFrame]) -> list[pd.DataFrame] | None:
    """Each run's rows for the images that all have judged, in one order; None if too few."""
    tables = [run.drop_duplicates(KEY).set_index(KEY).sort_index() for run in runs]
    common = tables[0].index
    for table in tables[1:]:
        common = common.intersection(table.index)
    if len(common) < min(FEWEST_UNITS, max(map(len, tables))):
        return None
    return [table.loc[common].reset_index() for table in tables]


def judge(new: pd.DataFrame, old: pd.DataFrame, runs: int = 1) -> tuple[Verdict, Comparison]:
    """The verdict on two `shared` tables, and the paired test of their NLLs.

    Several `runs` share the error rate of one test (Bonferroni). Where the NLLs are equal, there is
    one model, and the side that refers and misses less is better.
    """
    groups = min((each["group"].to_numpy() for each in (old, new)), key=lambda g: len(set(g)))
    after, before = (each["nll"].to_numpy(float) for each in (new, old))
    is_one_model = np.allclose(after, before, rtol=0, atol=SAME_NLL)
    after = before if is_one_model else after
    comparison = compare(after, before, groups, higher_is_better=False, alpha=ALPHA / runs)
    if not is_one_model:
        return comparison.verdict, comparison
    changes = np.subtract(_costs(new), _costs(old))
    if changes.max() > 0:
        return "a trade-off" if changes.min() < 0 else "worse", comparison
    if changes.any():
        return "better", comparison
    return "the same" if (new["right"] == old["right"]).all() else "a trade-off", comparison


def _costs(table: pd.DataFrame) -> tuple[float, float, float]:
    """The proportions referred, missed in the worst class, and wrongly decided."""
    wrong = (table["right"] == 0) & (table["referred"] == 0)
    return table["referred"].mean(), most_missed(table), wrong.mean()


def most_missed(table: pd.DataFrame) -> float:
    """The highest proportion of a class's images that are wrong and not referred."""
    members, missed = (
        table[name].str.split(JOINER, regex=False).explode().value_counts()
        for name in ("label", "missed")
    )
    return float((missed / members).drop("", errors="ignore").fillna(0).max(skipna=True) or 0)
