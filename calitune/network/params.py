"""The `model` section of params.yaml."""

from typing import Literal

from pydantic import Field

from calitune.core.params import Auto, OptionalText, Section, or_auto

DEFAULT_BACKBONE = "timm:convnext_tiny.fb_in22k"  # which `init` and `fit` write into the parameters
RESNET_18 = "timm:resnet18.a1_in1k"  # the fallback, and the default where params.yaml names none
NEEDS_BATCHNORM = (
    "Apart from `frozen`, the policies act on BatchNorm alone, which this backbone does not have "
    f"and {RESNET_18} has."
)


class ModelParams(Section):
    backbone: str = Field(
        default=RESNET_18,
        pattern=r"^(timm|torchvision|hf):.+",
        description="timm:NAME, torchvision:NAME or hf:NAME",
    )
    weights: str = Field(
        default="pretrained", min_length=1, description="pretrained, random or a path"
    )
    revision: OptionalText = None
    features: Literal["auto", "last", "all"] = "auto"
    pooling: Literal["auto", "mean", "mean_max"] = "auto"
    self_training: bool | Auto = or_auto("true, false")

    @property
    def is_local(self) -> bool:
        return self.weights not in ("pretrained", "random")
