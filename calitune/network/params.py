"""The `model` section of params.yaml."""

from typing import Literal

from pydantic import Field

from calitune.core.params import OptionalText, Section


class ModelParams(Section):
    backbone: str = Field(
        default="timm:resnet18.a1_in1k",
        pattern=r"^(timm|torchvision|hf):.+",
        description="timm:NAME, torchvision:NAME or hf:NAME",
    )
    weights: str = Field(
        default="pretrained", min_length=1, description="pretrained, random or a path"
    )
    revision: OptionalText = None
    features: Literal["auto", "last", "all"] = "auto"

    @property
    def is_local(self) -> bool:
        return self.weights not in ("pretrained", "random")
