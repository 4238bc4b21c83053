"""The typed schema of params.yaml. A field's description says what it accepts, for errors."""

from collections.abc import Sequence
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from ruamel.yaml import YAML, YAMLError

from calitune.core.errors import CalituneError

MAX_IMAGE_SIZE = 1024

Auto = Literal["auto"]
Seed = Annotated[int, Field(ge=0, lt=2**32, description="a whole number from 0 to 4294967295")]
Text = Annotated[str, Field(min_length=1, description="text")]
OptionalText = Annotated[Text | None, Field(description="text, or null")]
Share = Annotated[float, Field(gt=0, lt=1, description="a number above 0 and below 1")]
ShareOrZero = Annotated[float, Field(ge=0, lt=1, description="a number from 0 to below 1")]
Switch = Annotated[bool, Field(description="true or false")]


def _or_auto(description: str) -> Any:
    return Field(default="auto", description=f"{description}, or auto")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: Any) -> Any:
        field = cls.model_fields[info.field_name]
        if isinstance(value, bool) and field.annotation is not bool:
            raise ValueError("true and false are not 1 and 0")
        choices = [word for word in get_args(field.annotation) if isinstance(word, str)]
        keywords = {"auto", "pretrained", "random", *choices}
        if isinstance(value, str) and field.default in keywords and value.lower() in keywords:
            return value.lower()
        return value


class DataParams(Section):
    source: Text = "data/example"
    table: OptionalText = None
    path_column: Text = "path"
    label_column: Text = "label"
    split_column: OptionalText = "split"
    group_column: OptionalText = None
    image_size: Annotated[int, Field(ge=16, le=MAX_IMAGE_SIZE)] | Auto = _or_auto(
        f"a whole number from 16 to {MAX_IMAGE_SIZE}"
    )
    fit: Literal["squash", "pad", "crop"] = "squash"
    val_fraction: Share = 0.15
    test_fraction: Share = 0.2
    split_seed: Seed = 0
    skip_unreadable: Switch = False


class ModelParams(Section):
    backbone: str = Field(
        default="timm:resnet18.a1_in1k",
        pattern=r"^(timm|torchvision|hf):.+",
        description="timm:NAME, torchvision:NAME or hf:NAME",
    )
    weights: str = Field(
        default="pretrained", min_length=1, description="pretrained, random or a path"
    )

    @property
    def is_local(self) -> bool:
        return self.weights not in ("pretrained", "random")


class FinetuneParams(Section):
    epochs: Annotated[int, Field(ge=0)] | Auto = _or_auto("a whole number from 0")
    base_lr: Annotated[float, Field(gt=0)] | Auto = _or_auto("a number above 0")
    decay: Annotated[float, Field(gt=0, le=1)] | Auto = _or_auto("a number above 0 and up to 1")
    lr_scheme: Literal["auto", "stage", "layer", "table"] = "auto"
    bn_policy: Literal["auto", "train", "frozen_stats", "frozen", "groupnorm"] = "auto"
    freeze_stages: int = Field(default=0, ge=0, le=5, description="a whole number from 0 to 5")
    unfreeze: Literal["all", "progressive"] = "all"
    optimizer: Literal["adamw", "sgd"] = "adamw"
    weight_decay: Annotated[float, Field(ge=0)] | Auto = _or_auto("a number from 0")
    warmup: ShareOrZero = 0.1
    batch_size: Annotated[int, Field(ge=1)] | Auto = _or_auto("a whole number from 1")
    clip_gradients: Switch = True
    label_smoothing: ShareOrZero = 0.1
    head: Literal["linear", "mlp"] = "linear"
    head_init: Literal["probe", "random"] = "probe"
    head_width: int = Field(
        default=512, ge=1, le=16384, description="a whole number from 1 to 16384"
    )
    head_dropout: ShareOrZero = 0.2
    flips: Literal["auto", "none", "mirror", "all"] = "auto"
    shift: Annotated[float, Field(ge=0, le=0.5)] | Auto = _or_auto("a number from 0 to 0.5")
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    deterministic: Switch = True


class CalibrationParams(Section):
    bins: int = Field(default=15, ge=1, le=1000, description="a whole number from 1 to 1000")
    resamples: int = Field(
        default=1000, ge=100, le=100_000, description="a whole number, 100 to 100000"
    )


class DecisionParams(Section):
    target_accuracy: Share = 0.95
    coverage: Share = 0.9
    target_sensitivity: Share = 0.95
    positive_class: OptionalText = None


class Params(Section):
    seed: Seed = 0
    data: DataParams = DataParams()
    model: ModelParams = ModelParams()
    finetune: FinetuneParams = FinetuneParams()
    calibration: CalibrationParams = CalibrationParams()
    decision: DecisionParams = DecisionParams()


def load_params(path: Path, overrides: Sequence[str] = ()) -> Params:
    try:
        # DVC's own parser, so that both read `1e-05` and `no` alike.
        values = YAML(typ="safe", pure=True).load(path.read_bytes())
    except FileNotFoundError:
        raise CalituneError(f"there is no {path} here: run this in a project's folder.") from None
    except YAMLError as error:
        raise CalituneError(f"{path} is not valid YAML: {error}") from None
    return parse_params(apply_overrides(values, overrides))


def apply_overrides(values: Any, overrides: Sequence[str]) -> Any:
    """Set each `section.key=value` in `values`. The schema judges the keys afterwards."""
    for override in overrides:
        key, equals, text = override.partition("=")
        *sections, name = key.split(".")
        try:
            target = reduce(
                lambda parent, section: parent.setdefault(section, {}), sections, values
            )
            target[name] = YAML(typ="safe", pure=True).load(text)
        except (YAMLError, TypeError, AttributeError):
            equals = ""
        if not equals:
            raise CalituneError(f"-S takes KEY=VALUE, such as finetune.epochs=3, not {override}.")
    return values


def parse_params(values: Any) -> Params:
    try:
        return Params.model_validate(values)
    except ValidationError as error:
        faults = dict.fromkeys(_explain(fault["loc"], fault["input"]) for fault in error.errors())
        raise CalituneError("bad parameters:\n  " + "\n  ".join(faults)) from None


def _explain(location: tuple[int | str, ...], value: Any) -> str:
    section: Any = Params
    key = ""
    for name in map(str, location):
        key = f"{key}.{name}".lstrip(".")
        if name not in section.model_fields:
            close = get_close_matches(name.lower(), section.model_fields, n=1)
            guess = f" Did you mean {close[0]}?" if close else ""
            known = ", ".join(section.model_fields)
            return f"{key} is not a parameter.{guess} The keys there are: {known}."
        field = section.model_fields[name]
        if not isinstance(field.default, Section):
            accepts = field.description or "one of " + ", ".join(get_args(field.annotation))
            return f"{key} is {value!r}; it accepts {accepts}."
        section = field.annotation
    return f"{key or 'the file'} must hold the keys {', '.join(section.model_fields)}."
