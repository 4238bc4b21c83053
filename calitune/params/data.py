"""The `data` section of params.yaml."""

from typing import Annotated, Literal

from pydantic import Field

from calitune.params.section import Auto, OptionalText, Section, Seed, Share, Switch, Text, or_auto

MAX_IMAGE_SIZE = 1024
MAX_FOLDS = 20

Names = list[Text]


class DataParams(Section):
    source: Text = "data/example"
    table: OptionalText = None
    path_column: Text = "path"
    label_column: Text = "label"
    split_column: OptionalText = "split"
    group_column: OptionalText = None
    subgroup_columns: Names = Field(default=[], description="a list of columns: [site, sex]")
    class_names: Names | None = Field(default=None, description="a list of names, or null")
    image_size: Annotated[int, Field(ge=16, le=MAX_IMAGE_SIZE)] | Auto = or_auto(
        f"a whole number from 16 to {MAX_IMAGE_SIZE}"
    )
    fit: Literal["squash", "pad", "crop"] = "squash"
    val_fraction: Share = 0.15
    test_fraction: Share = 0.2
    split_seed: Seed = 0
    held_out: Literal["stable", "exact", "val"] = "stable"
    folds: Literal[0] | Annotated[int, Field(ge=2, le=MAX_FOLDS)] | Auto = or_auto(
        f"0, a whole number from 2 to {MAX_FOLDS}"
    )
    skip_unreadable: Switch = False
