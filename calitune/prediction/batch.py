"""What `calitune predict` makes of many predictions: a table, pictures, and a few closing lines."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import pandas as pd
from PIL import Image

from calitune.bundle import Bundle
from calitune.core import progress
from calitune.core.errors import abridge, printable
from calitune.core.tables import write_table
from calitune.prediction.drift import add_predictions
from calitune.prediction.predictor import Prediction

COLUMNS = ["path", "label", "confidence", "refer"]
DETAILS = ["reason", "set"]
ROWS_PER_PART = 1000


def columns_for(
    classes: Sequence[str], before: Sequence[str] = (), after: Sequence[str] = ()
) -> list[str]:
    """The titles of COLUMNS with these others around them, and then of each class's probability."""
    columns = [*before, *COLUMNS, *after]
    is_taken = {name.casefold() for name in classes} & set(columns)
    return columns + [f"p_{name}" if is_taken else name for name in classes]


def write_csv(
    path: Path, classes: list[str], predictions: Iterable[Prediction], details: bool = False
) -> None:
    """Write one row per readable image, a part at a time."""
    columns = columns_for(classes, after=DETAILS if details else ())

    def cells(each: Prediction) -> list[object]:
        more = [each.reason or "", "|".join(each.set)] if details else []
        first = [each.path, each.label, each.confidence, each.refer]
        return [*first, *more, *each.probabilities.values()]

    def parts() -> Iterator[pd.DataFrame]:
        rows = (cells(each) for each in predictions if each.error is None)
        yield pd.DataFrame(columns=columns)
        while part := list(islice(rows, ROWS_PER_PART)):
            yield pd.DataFrame(part, columns=columns, dtype=object)

    write_table(path, parts())


def saving_heatmaps(folder: Path, predictions: Iterable[Prediction]) -> Iterator[Prediction]:
    """Yield the predictions, saving each heatmap under its row number in the CSV, from 1."""
    row = 0
    for each in predictions:
        if each.heatmap is not None:
            row += 1
            name = Path(each.path).name if "#" in each.path else Path(each.path).stem
            plain = re.sub(r"[^\w-]+", "_", name)[:50]
            Image.fromarray(each.heatmap).save(folder / f"{row:05d}-{plain}.png")
        yield each


@dataclass
class Tally:
    bundle: Bundle
    predicted: int = 0
    unreadable: int = 0
    reasons: Counter[str | None] = field(default_factory=Counter)
    notes: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def __post_init__(self) -> None:
        self._batch = self.bundle.new_batch()

    def counting(self, predictions: Iterable[Prediction]) -> Iterator[Prediction]:
        """Yield the predictions, counting them. An unreadable image is reported at once."""
        for each in predictions:
            if each.error is not None:
                self.unreadable += 1
                progress.say(printable(f"unreadable: {each.path}: {each.error}"))
            else:
                self.predicted += 1
                self.reasons[each.reason] += 1
                add_predictions(self._batch, [each])
            if each.unlike:
                self.notes[f"referred as unfamiliar, {each.unlike}"].append(each.path)
            if each.converted:
                self.notes[f"converted, {each.converted}"].append(each.path)
            yield each

    def referrals(self) -> str:
        unsure, unfamiliar = self.reasons["unsure"], self.reasons["unfamiliar"]
        referred, calibration = unsure + unfamiliar, self.bundle.calibration
        text = (
            f"{referred:,} referred ({referred / max(self.predicted, 1):.1%}): "
            f"{unsure:,} unsure, {unfamiliar:,} unfamiliar."
        )
        if calibration.thresholds.referral is None:
            text += " No confidence is known to reach the target accuracy, so all are referred."
        if self.bundle.familiarity is None:
            text += " This bundle does not measure how familiar an image is."
        return text

    def drift(self) -> str | None:
        return self._batch.warning()

    def warnings(self) -> str:
        lines = [
            f"{note} ({len(names):,}): {abridge(names, 3)}" for note, names in self.notes.items()
        ]
        drift = self.drift()
        return "\n".join(filter(None, [abridge(lines, 20, "\n"), drift and f"warning: {drift}"]))
