"""The backbone that `init` and `fit` take where the user names none."""

from collections.abc import Collection

from calitune.core.errors import CalituneError
from calitune.network.hub import fetch_weights
from calitune.network.params import DEFAULT_BACKBONE, RESNET_18
from calitune.pipeline.params import Params

SMALLEST_SIZE = 32  # pixels that the default backbone can take
MAX_AUTO_SIZE = 128  # pixels; it then takes less time than ResNet-18 at 224, and is more accurate


def choose_backbone(params: Params, given: Collection[str]) -> tuple[dict[str, object], list[str]]:
    """The parameters to set, if any, and a line for the user where it is not the default.

    `given` has the dotted keys that the user set.
    """
    model, size = params.model, params.data.image_size
    # Weights or a revision without a backbone are for the schema's default, ResNet-18.
    if "model.backbone" in given or model.weights != "pretrained" or model.revision:
        return {}, []
    try:
        if size != "auto" and size < SMALLEST_SIZE:
            raise CalituneError(f"{DEFAULT_BACKBONE} needs images of {SMALLEST_SIZE} px or more")
        fetch_weights(DEFAULT_BACKBONE)
    except CalituneError as error:
        return {"model.backbone": RESNET_18}, [f"model.backbone is {RESNET_18}, since {error}."]
    chosen: dict[str, object] = {"model.backbone": DEFAULT_BACKBONE}
    if "data.max_auto_size" not in given:
        chosen["data.max_auto_size"] = MAX_AUTO_SIZE
    return chosen, []
