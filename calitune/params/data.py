"""The `data` section of params.yaml."""

from typing import Annotated, Literal

from pydantic import Field

from calitune.params.section import Auto, OptionalText, Section, Seed, Share, Switch, Text, or_auto

MAX_IMAGE_SIZE = 1024


class DataParams(Section):
    source: Text = "data/example"
    table: OptionalText = None
    path_column: Text = "path"
    label_column: Text = "label"
    split_column: OptionalText = "split"
    group_column: OptionalText = None
    image_size: Annotated[int, Field(ge=16, le=MAX_IMAGE_SIZE)] | Auto = or_auto(
        f"a whole number from 16 to {MAX_IMAGE_SIZE}"
    )
    fit: Literal["squash", "pad", "crop"] = "squash"
    val_fraction: Share = 0.15
    test_fraction: Share = 0.2
    split_seed: Seed = 0
    skip_unreadable: Switch = False
