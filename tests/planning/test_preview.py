"""`inspect` and `lr-range` show the learning rates with which the stage then trains."""

import numpy as np
import pandas as pd
import pytest

from calitune.core import paths
from calitune.core.workspace import Workspace
from calitune.network.classifier import Classifier
from calitune.network.params import RESNET_18
from calitune.pipeline.params import parse_params
from calitune.planning.inspector import first_step
from calitune.planning.lr_range import project_ranges
from stages import finetune, prepare, probe


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folds", "contrast", "is_short"), [(3, 200, True), (3, 0, False), (0, 200, False)]
)
def test_the_tools_show_the_recipe_that_trains(tmp_path, folds, contrast, is_short):
    labels = np.arange(70) % 2
    noise = np.random.default_rng(0).integers(0, 50, (70, 32, 32))
    pixels = np.uint8(noise + contrast * labels[:, None, None])
    splits = ["train"] * 48 + ["val"] * 16 + ["test"] * 6
    frame = pd.DataFrame({"path": list(pixels), "label": labels.astype(str), "split": splits})
    workspace = Workspace(tmp_path, False, frame, corrections=None)
    data = {"image_size": 32, "folds": folds, "group_by": "none"}
    params = parse_params({"data": data, "model": {"backbone": RESNET_18}})

    prepare.main(params, workspace)
    shown, ranges = first_step(params, workspace)[0].recipe, project_ranges(params, workspace)
    probe.main(params, workspace)
    finetune.main(params, workspace)

    trained = Classifier.load(workspace / paths.model("finetune")).card.training
    assert (trained["label_smoothing"] == 0) == is_short
    assert shown.model_dump() | {"flips": trained["flips"]} == trained
    assert ranges[-1].planned == pytest.approx(trained["base_lr"])
