"""The backbone and the image size that `init` and `fit` take where the user names none."""

import os
from collections.abc import Collection
from dataclasses import replace

import pandas as pd

from calitune.core.callers import as_typed, caller
from calitune.core.errors import CalituneError
from calitune.core.shape import SHORTEST, Shape
from calitune.core.work import GENEROUS, THRIFTY, TIMES_ON, USUAL_WORK, size_and_epochs
from calitune.network.hub import fetch_weights
from calitune.network.params import DEFAULT_BACKBONE, RESNET_18
from calitune.pipeline.params import Params
from calitune.planning.workload import Answers, guess_workload

Choice = tuple[dict[str, object], list[str]]  # parameters to set, and lines for the user


def choose_backbone(params: Params, given: Collection[str]) -> Choice:
    """There is a line only where it is not the default. `given` are the keys that the user set."""
    model, size = params.model, params.data.image_size
    # Weights or a revision without a backbone are for the schema's default, ResNet-18.
    if "model.backbone" in given or model.weights != "pretrained" or model.revision:
        return {}, []
    try:
        if size != "auto" and min(Shape.of(size)) < SHORTEST:
            raise CalituneError(f"{DEFAULT_BACKBONE} needs images of {SHORTEST} px or more")
        fetch_weights(DEFAULT_BACKBONE)
    except CalituneError as error:
        return {"model.backbone": RESNET_18}, [f"model.backbone is {RESNET_18}, since {error}."]
    return {"model.backbone": DEFAULT_BACKBONE}, []


def choose_size(
    params: Params,
    given: Collection[str],
    frame: pd.DataFrame | None = None,
    corrections: Answers = None,
) -> Choice:
    """The size that a fixed amount of work buys, so that a run depends on no clock or machine."""
    if "data.image_size" in given or not (load := guess_workload(params.data, frame, corrections)):
        return {}, []
    device = _device()
    limits = THRIFTY if device == "cpu" else GENEROUS
    if "data.max_auto_size" in given:
        limits = replace(limits, side=params.data.max_auto_size)
    # The held-out images choose nothing, not even by their number. Self-training may stay off.
    load = replace(load, others=0, unlabelled=0)
    size, _ = size_and_epochs(load, USUAL_WORK * TIMES_ON[device], limits)
    said = (
        f"data.image_size is {as_typed(size.plain())}, for about {load.images:,} images of "
        f"{load.own} on a {'CPU' if device == 'cpu' else 'GPU'}. A larger size is slower, and "
        f"often more accurate. To spend more or less time, {caller().how_to_plan}."
    )
    return {"data.image_size": size.plain()}, [said]


def _device() -> str:
    if os.environ.get("CALITUNE_DEVICE", "").lower() == "cpu":
        return "cpu"
    from calitune.network.device import choose_device  # torch takes seconds to import

    return choose_device().type
