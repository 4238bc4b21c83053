"""The `finetune` section of params.yaml."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue

from calitune.core.params import Auto, ProportionOrZero, Section, Switch, or_auto


class FinetuneParams(Section):
    epochs: Annotated[int, Field(ge=0)] | Auto = or_auto("a whole number from 0")
    base_lr: Annotated[float, Field(gt=0)] | Auto = or_auto("a number above 0")
    decay: Annotated[float, Field(gt=0, le=1)] | Auto = or_auto("a number above 0 and up to 1")
    lr_scheme: Literal["auto", "stage", "layer", "table"] = "auto"
    bn_policy: Literal["auto", "train", "frozen_stats", "frozen", "groupnorm"] = "auto"
    freeze_stages: int = Field(default=0, ge=0, le=5, description="a whole number from 0 to 5")
    unfreeze: Literal["all", "progressive"] = "all"
    optimizer: Literal["adamw", "sgd"] = "adamw"
    weight_decay: Annotated[float, Field(ge=0)] | Auto = or_auto("a number from 0")
    warmup: ProportionOrZero = 0.1
    batch_size: Annotated[int, Field(ge=1)] | Auto = or_auto("a whole number from 1")
    clip_gradients: Switch = True
    label_smoothing: ProportionOrZero | Auto = or_auto("a number from 0 to below 1")
    head: Literal["linear", "mlp"] = "linear"
    head_init: Literal["probe", "random"] = "probe"
    head_width: int = Field(
        default=512, ge=1, le=16384, description="a whole number from 1 to 16384"
    )
    head_dropout: ProportionOrZero = 0.2
    flips: Literal["auto", "none", "mirror", "all"] = "auto"
    shift: Annotated[float, Field(ge=0, le=0.5)] | Auto = or_auto("a number from 0 to 0.5")
    augment: list[str | dict[str, JsonValue]] = Field(
        default=[],
        description="a list of torchvision.transforms.v2 transforms, such as "
        "[TrivialAugmentWide, {ColorJitter: {brightness: 0.2}}]",
    )
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    deterministic: Switch = True
