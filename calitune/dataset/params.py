"""The `data` section of params.yaml."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from calitune.core.params import (
    Auto,
    OptionalText,
    Proportion,
    Section,
    Seed,
    Switch,
    Text,
    or_auto,
)
from calitune.core.shape import LONGEST
from calitune.core.work import SMALLEST_SIDE

MAX_IMAGE_SIZE = 1024
MAX_FOLDS = 20
_OTHER = "(any|group)"  # the levels of data.layout besides the class and the split


def _one_or_three(bands: list[int]) -> list[int]:
    if len(bands) not in (1, 3):
        raise ValueError
    return bands


def _low_then_high(window: list[float]) -> list[float]:
    if len(window) != 2 or window[0] >= window[1]:
        raise ValueError
    return window


def _keyword_or_pattern(text: str | None) -> str:
    if text is None or text.lower() == "none":
        return "none"
    try:
        if text == "auto" or re.compile(text).groups:
            return text
    except re.error:
        pass
    raise ValueError


def _height_and_width(sides: list[int]) -> list[int]:
    if len(sides) != 2 or sides[0] * sides[1] > MAX_IMAGE_SIZE**2:
        raise ValueError
    return sides


HeightAndWidth = Annotated[
    list[Annotated[int, Field(ge=16, le=LONGEST)]], AfterValidator(_height_and_width)
]
Names = list[Text]
Band = Annotated[int, Field(ge=1, strict=True)]
Bands = Annotated[list[Band], AfterValidator(_one_or_three)]
WindowSetting = Annotated[list[float], AfterValidator(_low_then_high)]


class DataParams(Section):
    source: Text = "data/example"
    unlabelled: OptionalText = "data/unlabelled"
    table: Text | Annotated[Names, Field(min_length=1)] | None = Field(
        default=None, description="null, a table's path, or a list such as [train.csv, test.csv]"
    )
    layout: str = Field(
        default="auto",
        pattern=rf"^(auto|({_OTHER}/)*(split/({_OTHER}/)*class|class((/{_OTHER})*/split)?)(/{_OTHER})*)$",
        description="auto, or what each level of folders is: class, split/class, group/class, ...",
    )
    exclude: Names = Field(default=[], description="a list of patterns: [masks, '*_old.png']")
    path_column: Text = "path"
    label_column: Text = "label"
    label_columns: Annotated[Names, Field(min_length=2)] | None = Field(
        default=None, description="null, or a list of two or more columns of 0 and 1"
    )
    label_separator: OptionalText = None
    unknown_labels: Literal["left_out", "absent", "present"] = "left_out"
    task: Literal["auto", "single", "multi"] = "auto"
    split_column: OptionalText = "split"
    group_column: OptionalText = None
    group_by: Annotated[Text | None, AfterValidator(_keyword_or_pattern)] = or_auto(
        "none, a regular expression with the subject in parentheses, such as '(case[0-9]+)'"
    )
    subgroup_columns: Names = Field(default=[], description="a list of columns: [site, sex]")
    class_names: Names | None = Field(default=None, description="a list of names, or null")
    image_size: Annotated[int, Field(ge=16, le=MAX_IMAGE_SIZE)] | HeightAndWidth | Auto = or_auto(
        f"a whole number from 16 to {MAX_IMAGE_SIZE}, [height, width] of at most that square's area"
    )
    keep_shape: Switch = True
    max_auto_size: Annotated[int, Field(ge=SMALLEST_SIDE, le=MAX_IMAGE_SIZE)] = 224
    fit: Literal["squash", "pad", "crop"] = "squash"
    bands: Bands | None = Field(
        default=None, description="null, or one or three band numbers from 1, such as [4, 3, 2]"
    )
    window: Literal["auto", "bits"] | WindowSetting = or_auto(
        "[low, high] with low below high, bits"
    )
    val_fraction: Proportion = 0.15
    test_fraction: Proportion = 0.2
    split_seed: Seed = 0
    split_by: Literal["picture", "content", "name"] = "picture"
    held_out: Literal["stable", "exact", "val"] = "stable"
    folds: Literal[0] | Annotated[int, Field(ge=2, le=MAX_FOLDS)] | Auto = or_auto(
        f"0, a whole number from 2 to {MAX_FOLDS}"
    )
    skip_unreadable: Switch = False

    @property
    def label_titles(self) -> list[str]:
        return self.label_columns or [self.label_column]

    @property
    def table_names(self) -> list[str]:
        names = [self.table] if isinstance(self.table, str) else self.table or []
        return list(dict.fromkeys(name.replace("\\", "/") for name in names))

    @property
    def splits_by_content(self) -> bool:
        """False under `held_out: exact`, since independent draws cannot give exact proportions."""
        return self.split_by != "name" and self.held_out != "exact"
